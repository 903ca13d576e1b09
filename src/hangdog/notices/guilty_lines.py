"""Finds the lines of the job's source that may have made its ranks diverge. It is asked only once they have."""

import ast
import functools
import re

from ..collect.source.reader import SourceReader
from ..collect.source.syntax import last_line, own_nodes
from ..model.base import Stack
from ..model.report import Location
from ..model.training import TrainingCode
from .job_source import read_files
from .words import MOST_LOCATIONS

_SETS_WEIGHTS = re.compile(r"load_state_dict|init\.|reset_param|\.(copy|fill|zero|normal|uniform)_\(")
_UPDATES = re.compile(r"\.step\(|backward|clip_|\blr\b|learning_rate|\.grad\b")


def of_first_weights(reader: SourceReader, code: TrainingCode) -> tuple[Location, ...]:
    return _branches(reader, code, _SETS_WEIGHTS)


def of_updates(reader: SourceReader, code: TrainingCode) -> tuple[Location, ...]:
    return _branches(reader, code, _UPDATES)


@functools.lru_cache(maxsize=2)
def _branches(reader: SourceReader, code: TrainingCode, calls: re.Pattern[str]) -> tuple[Location, ...]:
    """Return the branches that ranks can take differently, and that decide on one of these calls."""
    found = []
    for file in read_files(reader, code):
        for point in file.outline.points.values():
            decided = (call for each in file.governed(point) for call in file.calls_at(each.lineno))
            if point.branch.is_loop or not any(map(calls.search, decided)):
                continue
            bases = {each.basis for each in file.outline.describe(point)[0].inputs}
            if point.branch.kind == "except" or bases - {"unknown", "fixed", "agreed"}:
                place = Location(
                    file.path, point.line, point.branch.function, note="ranks can take different paths here"
                )
                found.append((not bases, bool(point.branch.exit), place))
    return tuple(place for *_, place in sorted(found, key=lambda each: each[:2])[:MOST_LOCATIONS])


@functools.lru_cache(maxsize=1)
def forward_calls(reader: SourceReader, code: TrainingCode) -> tuple[Location, ...]:
    """Return the lines that compute the loss, first those that reach into a wrapper."""
    found = []
    for file in read_files(reader, code):
        functions = [each for own in file.dependence.functions.values() for each in own]
        for line in file.backward & file.statements.keys():
            around = [each for each in functions if each.lineno <= line <= last_line(each)]
            names: list[ast.expr] = [each for each in own_nodes(file.statements[line]) if isinstance(each, ast.Name)]
            for each in file.dependence.read(names, max(around, key=lambda its: its.lineno, default=None)).lines:
                calls = " ".join(file.calls_at(each))
                if re.search(r"\.module\b|unwrap|raw_|without_ddp", calls):
                    found.append(Location(file.path, each, note="this goes round the wrapper"))
    return tuple(dict.fromkeys(found))[:MOST_LOCATIONS]


@functools.lru_cache(maxsize=64)
def are_alternatives(reader: SourceReader, one: Stack, other: Stack) -> bool:
    """Return whether two calls may be meant to meet: they are on different sides of a branch, or cannot be compared."""
    for ours, theirs in zip(one[::-1], other[::-1], strict=False):
        if (
            ours != theirs
            and ours.file == theirs.file
            and (files := read_files(reader, TrainingCode(steps=((ours,),))))
        ):
            branches = (each.branch for each in files[0].outline.points.values())
            return any(len({each.side(ours.line), each.side(theirs.line)} - {None}) == 2 for each in branches)
    return True
