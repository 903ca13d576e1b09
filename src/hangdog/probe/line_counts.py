"""Which lines of the job's own code have run, and how often. It costs a running job nothing.

From 3.11, Python keeps a counter behind most instructions, to decide when to specialise them. One that has left its
first value shows that the line ran. An instruction that cannot be specialised, like most that touch a tensor or a
module, is tried again at growing intervals, so its counter also tells how often it ran.

The holes: a bare `return`, `continue` or `pass` has no counter; 3.13 specialises most calls, which then count no more;
and 3.11 starts to count in a function only at its eighth call or turn of a loop. Tracing would close them, for 29% of a
short step. The layout is private and changes, so it is learnt from one sample and tried on another, and a Python that
fails that test gives nothing.
"""

from __future__ import annotations

import gc
import sys
import time

from . import page, stacks, wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator
    from types import CodeType, FrameType
    from typing import Any

BUDGET_S = 0.1
MOST_LINES = 6000
DEEPEST_WRAPPER = 4
LONGEST_CYCLE = 20_000  # of a counter's values

_NO_HISTORY = b"UU"  # the first bits of a jump's cache, which alternate

_counts: dict[bytes, int] = {}  # how often an instruction that cannot be specialised has run, by its counter
_kept: list[CodeType] = []
_packages: set[str] = set()  # the folders of installed packages that are the job's own code


def keep_running_code() -> None:
    """Keep the running code objects alive: Python frees a script's at its end, with their counts of lines run."""
    running = [frame.f_code for frame in stacks.walk(sys._getframe())]
    _packages.update(stacks.own_packages([code.co_filename for code in running]))
    _kept[:] = [code for code in running if is_the_jobs(code.co_filename)]


def note_at_exit() -> None:
    """Record how often each line of the user's code ran, if this process failed or is a rank that others may await."""
    failed, entry = [], getattr(sys, "last_traceback", None)
    while entry:
        failed.append(entry.tb_frame.f_code)
        entry = entry.tb_next
    _packages.update(stacks.own_packages([code.co_filename for code in reversed(failed)]))
    if (failed or "rank" in page.notes) and (found := by_line(failed)):
        page.note(runs=found)


def of_threads(innermost: Iterable[FrameType]) -> dict[str, dict[int, int]]:
    return by_line([frame.f_code for each in innermost for frame in stacks.walk(each)])


def is_the_jobs(file: object) -> bool:
    if type(file) is not str or not file.endswith(".py"):
        return False
    if stacks.is_installed(file):
        return f"{file}/".startswith(tuple(_packages))
    return not stacks.is_standard(file)


def by_line(running: list[CodeType]) -> dict[str, dict[int, int]]:
    """Return how often each line of the user's code ran, by file and line number. `wire` explains negative counts."""
    tables = getattr(sys.modules.get("dis"), "__dict__", {})  # torch has imported it
    found: dict[str, dict[int, int]] = {}
    if not _is_readable(tables):
        return found
    deadline, room = time.thread_time() + BUDGET_S, MOST_LINES
    for code in _jobs_code(running):
        if lines := _read(code, tables):
            found.setdefault(stacks.text(code.co_filename), {}).update(lines)
            room -= len(lines)
        if room < 0 or time.thread_time() > deadline:
            break
    return found


class _Opaque:
    """Stands in for a tensor or a module: Python can specialise neither its subtraction nor its attributes."""

    def __getattr__(self, name: str) -> None:
        pass

    def __sub__(self, other: object) -> None:
        pass


def _is_readable(tables: dict[str, Any]) -> bool:
    """Learn what this Python's counters mean, and return whether they then give true run counts for a sample."""
    if "_all_opname" not in tables or not hasattr(_is_readable.__code__, "_co_code_adaptive"):
        return False
    if not _counts:
        plain, cyclic = (_counter_values(tables["opmap"][name]) for name in ("BINARY_OP", "LOAD_ATTR"))
        if len(cyclic) == wire.SHORT_PERIOD + 1:  # From 3.14, that of an attribute goes round and round.
            _counts.update({value: -wire.SHORT_PERIOD - times for value, times in cyclic.items()})
        _counts.update(plain)
    sample, counts = _sample(), []
    for _ in range(2):
        for _ in range(20):
            sample(_Opaque())
        counts.append(_read(sample.__code__, tables))
    return counts[1].get(3, 0) - counts[0].get(3, 0) == 20 and counts[1].get(4) == 0


def _sample() -> Any:
    scope: dict[str, Any] = {}
    source = "def sample(one):\n if one:\n  return one - one, one.name\n return one - one"
    exec(compile(source, "<sample>", "exec"), scope)  # to run the text itself would make Python forget a Ctrl-C
    return scope["sample"]


def _counter_values(opcode: int) -> dict[bytes, int]:
    """Return how often an instruction has run when its counter first has each of its values."""
    sample, opaque = _sample(), _Opaque()
    code = sample.__code__
    values: dict[bytes, int] = {}
    at = 2 * code.co_code[::2].index(opcode) + 2
    fresh = code._co_code_adaptive[at : at + 2]
    for _ in range(LONGEST_CYCLE):
        sample(opaque)
        if (value := code._co_code_adaptive[at : at + 2]) in values:
            break
        if value != fresh:
            values[value] = len(values) + 1
    return values


def _jobs_code(running: list[CodeType]) -> Iterator[CodeType]:
    """Yield the code object of each function in the user's own files, those that are running first."""
    seen: set[int] = set()
    for source in (running, _kept, _in_modules()):
        for root in source:
            waiting = [root] if is_the_jobs(root.co_filename) else []
            while waiting:
                code = waiting.pop()
                if id(code) not in seen and (code.co_name == "<module>" or not code.co_name.startswith("<")):
                    seen.add(id(code))
                    waiting += [each for each in code.co_consts if type(each) is type(code)]
                    yield code


def _in_modules() -> Iterator[CodeType]:
    for module in list(sys.modules.values()):
        names = module.__dict__ if type(module) is type(sys) else {}
        if is_the_jobs(names.get("__file__")):
            yield from _behind(list(names.values()), names.get("__name__"), DEEPEST_WRAPPER)


def _behind(values: Iterable[object], module: object, depth: int) -> Iterator[CodeType]:
    """Return the code of these functions, of what they wrap, and of the methods of the module's own classes."""
    value: Any
    for value in values if depth else ():
        kind, inner = type(value), []
        if kind is type(_behind):
            yield value.__code__
            inner = gc.get_referents(*value.__closure__ or ())
        elif kind is staticmethod or kind is classmethod or kind is property:
            inner = gc.get_referents(value)
        elif issubclass(kind, type):
            names = type.__dict__["__dict__"].__get__(value)
            inner = list(names.values()) if names.get("__module__") is module else []
        yield from _behind(inner, module, depth - 1)


def _read(code: Any, tables: dict[str, Any]) -> dict[int, int]:
    """Return how often each line of a function ran, by line number, from Python's bytecode specialisation counters."""
    live, fresh, plain = code._co_code_adaptive, code.replace()._co_code_adaptive, code.co_code
    lines: dict[int, int] = {}
    if live == fresh:
        return lines
    jumps, forked = {*tables["hasjrel"]}, set()
    for start, end, line in code.co_lines():
        for at in range(start, end if line else start, 2):
            if plain[at] in jumps:
                forked.add(line)
            elif plain[at] and plain[at + 2 : at + 3] == b"\0" and lines.get(line, 0) <= 0:  # 0 is an inline cache
                times = _times_run(live[at : at + 4], fresh[at : at + 4], tables["_all_opname"])
                times = wire.UNCOUNTED if times and line in forked else times
                lines[line] = times if times > 0 else min(times, lines.get(line, 0))
    return {**dict(_entered_lately(code, live, fresh, tables)), **lines} if _NO_HISTORY in fresh else lines


def _entered_lately(code: Any, live: bytes, fresh: bytes, tables: dict[str, Any]) -> Iterator[tuple[int, int]]:
    """Yield each line that a test has led into in its last 16 runs, with 1 or "at least once" for how often.

    From 3.13, a conditional jump shifts a bit into its cache at each run: 0 if it went on to the next instruction.
    """
    plain, names = code.co_code, tables["opname"]
    line_at = {at: line for start, end, line in code.co_lines() for at in range(start, end, 2)}
    for at in range(0, len(plain), 2):
        if names[plain[at]].startswith("POP_JUMP_IF") and fresh[at + 2 : at + 4] == _NO_HISTORY:
            bits = f"{int.from_bytes(live[at + 2 : at + 4], sys.byteorder):016b}"
            shifted = next(count for count in range(17) if bits.startswith(("01" * 8)[count:]))
            line = line_at[at + (6 if names[plain[at + 4]] == "NOT_TAKEN" else 4)]
            if (times := bits[16 - shifted :].count("0")) and line and line != line_at[at]:
                yield line, 1 if times == 1 else wire.UNCOUNTED


def _times_run(live: bytes, fresh: bytes, names: list[str]) -> int:
    """Return how often one instruction ran, from its present bytes and those of a copy that never ran."""
    generic = names[live[0]].endswith("_ADAPTIVE") if sys.version_info < (3, 12) else live[0] == fresh[0]
    if live[2:] == fresh[2:]:
        return wire.UNCOUNTED if sys.version_info < (3, 12) and not generic else 0
    return _counts.get(live[2:], wire.UNCOUNTED) if generic else wire.UNCOUNTED
