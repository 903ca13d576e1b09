"""Describes the branches in the job's source at which ranks can diverge, and which way one rank went at each."""

from typing import Literal

import msgspec

Span = tuple[int, int]  # first and last line
Side = Literal["inside", "otherwise", "beyond"]
# The last two are the same on every rank: a count of steps or a setting, and a value that a collective has given.
Basis = Literal["rank", "clock", "files", "random", "keys", "metric", "data", "unknown", "fixed", "agreed"]

SOME = -1  # in place of a count that is not known, and is not 0


class Input(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Names a value that the condition of an `if` or loop reads, and its origin, such as the rank or the clock."""

    basis: Basis
    name: str = ""  # as the source spells it


class Branch(msgspec.Struct, omit_defaults=True, gc=False):
    """Describes an `if`, loop or exception handler in the job's source, and the lines that it can run or skip.

    `except` stands for any way to swallow an exception, and `if` also for `a if b else c` and a decorator.
    """

    kind: Literal["if", "for", "while", "except"]
    function: str
    inside: Span  # its body; for `except`, the handler
    otherwise: Span | None = None  # its `else`; for `except`, what the exception cuts short
    beyond: Span | None = None  # what its early exit skips
    exit: str = ""  # return, continue, break, raise or exit
    exit_line: int = 0
    inputs: tuple[Input, ...] = ()
    # What it decides: only output, some state, or a call that is known to need other ranks.
    effect: Literal["output", "state", "collective"] = "state"
    balanced: bool = False  # both its arms make such a call
    gives_none: bool = False  # on one way its function returns None, and on others a value
    over_data: bool = False  # it is a `while` that draws from an iterator, or the handler of that iterator's end
    binds: tuple[str, ...] = ()  # some names and attributes that its arms assign, where it is no loop
    handlers: tuple[Span, ...] = ()  # the functions that only its body hands to other code, which calls them later

    def side(self, line: int) -> Side | None:
        """Return whether a line is in this statement's body, its `else`, what its early exit skips, or (None) none."""
        for first, last in (self.inside, *self.handlers):
            if first <= line <= last:
                return "inside"
        if self.otherwise and self.otherwise[0] <= line <= self.otherwise[1]:
            return "otherwise"
        return "beyond" if self.beyond and self.beyond[0] <= line <= self.beyond[1] else None

    @property
    def guards_main(self) -> bool:
        """Return whether this is `if __name__ == "__main__"`, which every rank enters."""
        return [each.name for each in self.inputs] == ["__name__"]

    @property
    def is_loop(self) -> bool:
        return self.kind in ("for", "while")


class Ways(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Counts how often one process entered and skipped the `if` on `line`. -1 is at least once; None, unknown."""

    line: int
    entered: int | None
    passed: int | None
