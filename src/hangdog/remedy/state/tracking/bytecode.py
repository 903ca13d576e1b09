"""Reads a function's bytecode for two facts about each instruction: which `for` loops are under way there, and which
variables may still be read."""

from __future__ import annotations

import bisect
import dis
import functools
import re
from collections.abc import Iterator
from types import CodeType

_NO_NEXT = re.compile(r"RETURN_(VALUE|CONST)|RAISE_VARARGS|RERAISE|JUMP_(ABSOLUTE|FORWARD|BACKWARD.*)")
_OF_VARIABLE = re.compile(r"(LOAD|STORE|DELETE)_(FAST|NAME).*")
_JUMPS = {*dis.hasjrel, *dis.hasjabs}

Iterators = tuple[tuple[int, int], ...]  # for each loop, the index of its FOR_ITER and its place on the value stack


class Flow:
    """Holds the control flow of one code object. Instructions are named by their index."""

    def __init__(self, code: CodeType) -> None:
        self.instructions = list(dis.get_instructions(code))
        self._offsets = [each.offset for each in self.instructions]
        starts, line = dict(dis.findlinestarts(code)), 0
        self.lines = [line := starts.get(offset, line) or 0 for offset in self._offsets]
        self._handlers = getattr(dis.Bytecode(code), "exception_entries", ())
        self._next: dict[int, list[int]] = {}
        self.iterators: dict[int, Iterators] = {}  # lacks the instructions that cannot be reached
        self._follow()
        self._bits: dict[str, int] = {}
        self._live = self._liveness()
        self._shared = set(_read_by_functions(code)) if code.co_name == "<module>" else set()

    def index_at(self, offset: int) -> int:
        """Return the instruction at a frame's `f_lasti`, which may point into its inline cache or at its prefix."""
        index = max(0, bisect.bisect_right(self._offsets, offset) - 1)
        while self.instructions[index].opname == "EXTENDED_ARG":
            index += 1
        return index

    def dead_at(self, index: int) -> frozenset[str]:
        """Return the variables that are assigned before they are next read. At a loop's header, its body comes next."""
        live = self._live.get(index + 1 if self.instructions[index].opname == "FOR_ITER" else index, -1)
        return frozenset(name for name, bit in self._bits.items() if not live & bit) - self._shared

    def _follow(self) -> None:
        # What precedes these in a generator is not reflected in `stack_effect`.
        entries = (n + 1 for n, each in enumerate(self.instructions) if each.opname in ("RESUME", "GEN_START"))
        due: list[tuple[int, int, Iterators]] = [(next(entries, 0), 0, ())]
        while due:
            index, depth, loops = due.pop()
            if index not in self.iterators:
                loops = tuple(loop for loop in loops if loop[1] < depth)
                own = ((index, depth - 1),) if self.instructions[index].opname == "FOR_ITER" else ()
                self.iterators[index] = loops + own
                edges = list(self._edges(index, depth, loops, own))
                self._next[index] = [edge[0] for edge in edges]
                due += edges

    def _edges(self, index: int, depth: int, loops: Iterators, own: Iterators) -> Iterator[tuple[int, int, Iterators]]:
        each = self.instructions[index]
        for handler in self._handlers:
            if handler.start <= each.offset < handler.end:
                kept = tuple(loop for loop in loops if loop[1] < handler.depth)
                yield self.index_at(handler.target), handler.depth + (2 if handler.lasti else 1), kept
        if each.opcode in _JUMPS:
            yield self.index_at(each.argval), depth + dis.stack_effect(each.opcode, each.arg, jump=True), loops
        if not _NO_NEXT.fullmatch(each.opname) and index + 1 < len(self.instructions):
            yield index + 1, depth + dis.stack_effect(each.opcode, each.arg, jump=False), loops + own

    def _liveness(self) -> dict[int, int]:
        """Return for each instruction the variables that may be read from there on, as a set of bits."""
        effects = {index: self._reads_and_writes(self.instructions[index]) for index in sorted(self._next)[::-1]}
        live, before = dict.fromkeys(effects, 0), None
        while live != before:
            before = dict(live)
            for index, (reads, writes) in effects.items():
                for following in self._next[index]:
                    reads |= live[following] & ~writes
                live[index] = reads
        return live

    def _reads_and_writes(self, instruction: dis.Instruction) -> tuple[int, int]:
        reads = writes = 0
        if _OF_VARIABLE.fullmatch(instruction.opname):
            names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
            for action, name in zip(re.findall("LOAD|STORE|DELETE", instruction.opname), names):
                bit = self._bits.setdefault(name, 1 << len(self._bits))
                reads, writes = (reads, writes | bit) if action == "STORE" else (reads | bit & ~writes, writes)
        return reads, writes


@functools.cache
def flow_of(code: CodeType) -> Flow:
    return Flow(code)


def _read_by_functions(code: CodeType) -> Iterator[str]:
    """Yield the global names that the functions within this code read."""
    for inner in (each for each in code.co_consts if isinstance(each, CodeType)):
        yield from (each.argval for each in dis.get_instructions(inner) if each.opname == "LOAD_GLOBAL")
        yield from _read_by_functions(inner)
