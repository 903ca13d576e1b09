"""Adds to the counts at a branch what else is known of the ranks: their exceptions, and where they exited.

Code that runs once often has no counts at all, and a handler also counts the exception that it only passes on.
"""

from collections.abc import Mapping, Sequence
from itertools import islice

from ...libraries import users
from ...model.base import Frame, Stack
from ...model.branches import SOME, Branch, Side, Ways
from ...model.processes import Error, Process

Seen = list[tuple[Process, Ways]]


def at_handler(frame: Frame, branch: Branch, seen: Seen, processes: Sequence[Process]) -> Seen:
    """Return the ways at an `except`, without each process's fatal exception, and with one that it alone logged."""

    def came_here(stack: Stack) -> bool:
        return any(each.file == frame.file and branch.side(each.line) == "otherwise" for each in stack)

    def is_its_own(error: Error) -> bool:
        return any(all(each.gist != error.gist for each in other.errors) for other in processes)

    found = {id(process): (process, ways) for process, ways in seen}
    for process in processes:
        _, ways = found.get(id(process), (process, Ways(frame.line, None, None)))
        if any(each.kind == "logged" and came_here(each.stack[-1:]) and is_its_own(each) for each in process.errors):
            found[id(process)] = process, Ways(frame.line, ways.entered or 1, ways.passed or SOME)
        elif ways.entered in (1, SOME) and any(e.kind == "uncaught" and came_here(e.stack) for e in process.errors):
            found[id(process)] = process, Ways(frame.line, None, ways.passed)
    return list(found.values())


def exits_by_branch(branches: Mapping[Frame, Branch], processes: Sequence[Process]) -> dict[Frame, list[Process]]:
    """Return the ranks that called `sys.exit`, by the innermost `if` or `except` around it, if others are not in it."""
    found: dict[Frame, list[Process]] = {}
    stacks = [(each, (each.exit.called_at if each.exit else ()) or each.last_stack) for each in processes]
    innermost_first = sorted(branches, key=lambda each: -each.line)
    for called_at in {each.exit.called_at for each in processes if each.exit}:
        around = (
            (at, arm)
            for line in users(called_at)
            for at in innermost_first
            if at.function == line.function and (arm := _arm(at, branches[at], line))
        )
        for at, arm in islice(around, 1):
            if any(stack and all(_arm(at, branches[at], line) != arm for line in stack) for _, stack in stacks):
                found.setdefault(at, []).extend(each for each, stack in stacks if stack == called_at)
    return found


def _arm(at: Frame, branch: Branch, line: Frame) -> Side | None:
    """Return the arm of an `if` or `except` in which a line lies."""
    if line.file != at.file or branch.is_loop or branch.guards_main:
        return None
    side = branch.side(line.line)
    return side if side == "inside" or (side == "otherwise" and branch.kind == "if") else None
