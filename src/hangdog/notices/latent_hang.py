"""Tells of a branch or a handler that can skip a collective, or add one, on some ranks only."""

import ast
import functools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple, get_args

from ..collect.probe_client.training import FIRST_ASKED_AT
from ..collect.source.branch_counts import ways_at
from ..collect.source.outline import BranchNode
from ..collect.source.reader import SourceReader
from ..collect.source.syntax import RANK, Function, Loop, calls_in, dotted, last_line, last_name, statements_in
from ..libraries import needs_all_ranks
from ..model.branches import Input, Side
from ..model.notices import Notice
from ..model.report import Location
from ..model.samples import RankSample
from ..model.training import TrainingCode
from .job_source import SourceFile, read_files
from .local_tests import MAY_COMMUNICATE, is_scheduled, local_input

MOST_NOTICES = 3
DEEPEST_CALL = 3
BACKWARD = "the backward pass"

_COLLECTIVE = re.compile(
    r"(^|\.)(dist|distributed|fabric|strategy)\.(all_\w+|barrier|broadcast\w*|reduce\w*|gather\w*)$"
    r"|(^|\.)accelerator\.(wait_for_everyone|gather\w*|reduce)$"
)
_IS_DISTRIBUTED = re.compile(r"world_size|is_initialized|is_available|is_dist|args\.distributed")
_CALLED_AT_EACH_STEP = re.compile(r"training_step|compute_loss|on_\w*(batch|step)_(start|begin|end)")
_FAULT = re.compile(r"\b((Base)?Exception|(?!Import|ModuleNotFound)\w+Error)\b")
# Any other call in a handler may raise again, or end the process.
_CARRIES_ON = re.compile(
    r"print\w*|debug|info|warn(ing)?|error|exception|write|str|repr|format\w*|lower|append|sleep|get_rank"
    r"|empty_cache|collect|zero_grad|getLogger"
)
_AGREE = "All_reduce the result of the test with MAX, so that all ranks go the same way."
_TRIGGER_AND_FIX = {
    "data": ("tests `{}`, which is each rank's own. The first time that it comes out differently on one rank", _AGREE),
    "clock": (
        "reads each rank's own clock. When the time runs out between two ranks' readings",
        "Count steps instead, or test the time on one rank and broadcast the answer.",
    ),
    "files": (
        "looks at the files on each rank. When one appears or goes between two ranks' looks",
        "Look on one rank, and broadcast the answer.",
    ),
    "rank": (
        "is true on one rank only. The first time that it is due",
        "Make the call on every rank, and keep only the printing or saving under the condition.",
    ),
    "unknown": (
        "swallows an exception. The first time that one rank raises it alone",
        "Let it end the job, or all_reduce a flag before the collective so that all ranks skip it together.",
    ),
}

_Node = ast.If | ast.While | ast.ExceptHandler


class LatentHang(NamedTuple):
    cause: Input  # its basis is `unknown` for an exception
    collective: str
    locations: tuple[Location, ...]  # the branch, and then the collective
    has_fired: bool  # rank 0 has gone both ways here, and the job has lived


def find(ranks: Sequence[RankSample], reader: SourceReader) -> Iterator[Notice]:
    first, training = ranks[0], ranks[0].training
    is_under_way = first.steps - first.resumed_at >= FIRST_ASKED_AT or training.has_finished
    if (first.world_size or 1) == 1 or not is_under_way or any(each.training.joins for each in ranks):
        return
    shared = [each for each in training.weights if len(each.replicas or each.shards) > 1]
    backward_waits = bool(shared) and not any(each.is_local or each.is_bypassed for each in shared)
    hazards = [each for each in _hazards(reader, training.code, backward_waits) if not each.has_fired]
    for hazard in hazards[:MOST_NOTICES]:
        branch, call = (f"{each.file.rpartition('/')[2]}:{each.line}" for each in hazard.locations)
        trigger, fix = _TRIGGER_AND_FIX[hazard.cause.basis]
        summary = (
            f"{branch} {trigger.format(hazard.cause.name)}, only some ranks will reach {hazard.collective} at {call}, "
            "and the job can hang."
        )
        yield Notice("latent-hang", summary, fix, first.steps, locations=list(hazard.locations), key=branch)


def guards_on_the_loss(reader: SourceReader, code: TrainingCode) -> tuple[Location, ...]:
    """Return the branches and handlers by which one rank can skip the backward pass of a batch."""
    hazards = _hazards(reader, code, True)
    return tuple(each.locations[0] for each in hazards if each.collective == BACKWARD)


@functools.lru_cache(maxsize=2)
def _hazards(reader: SourceReader, code: TrainingCode, backward_waits: bool) -> list[LatentHang]:
    return hazards_in(read_files(reader, code), backward_waits)


def hazards_in(files: list[SourceFile], backward_waits: bool) -> list[LatentHang]:
    """Return the hazards in the job's files. `backward_waits`: the backward pass is known to need all ranks."""
    search = _Search(files, backward_waits)
    return [found for file in files for point in file.outline.points.values() if (found := search.at(file, point))]


class _Search:
    def __init__(self, files: list[SourceFile], backward_waits: bool) -> None:
        self._files, self._backward_waits = files, backward_waits
        self._functions: dict[str, list[tuple[SourceFile, Function]]] = defaultdict(list)
        for file in files:
            for name, functions in file.dependence.functions.items():
                self._functions[name] += [(file, each) for each in functions]
        # The names of the functions that the training calls again and again.
        self._repeated = {name for name in self._functions if _CALLED_AT_EACH_STEP.fullmatch(name)}
        looped = (each for file in files for line, each in file.statements.items() if file.is_in_training_loop(line))
        names = self._repeated | {last_name(call) for call in calls_in(looped)}
        while names:
            self._repeated |= names
            bodies = (statements_in(each.body) for name in names for _, each in self._functions.get(name, ()))
            names = {last_name(call) for body in bodies for call in calls_in(body)} - self._repeated

    def at(self, file: SourceFile, point: BranchNode) -> LatentHang | None:
        node, function, ways = file.statements.get(point.line), point.branch.function, ways_at(point, file.runs)
        if not isinstance(node, _Node):
            return None
        trains = any(point.span[0] <= line <= point.span[1] for line in file.training)
        is_reached = ways or (trains and all(map(is_scheduled, file.tests_before(point.line, point))))
        if not (is_reached and (function in self._repeated or file.is_in_training_loop(point.line))):
            return None
        cause = (
            _of_handler(file, point, node) if isinstance(node, ast.ExceptHandler) else _of_test(file, point, node.test)
        )
        found = cause and self._decided(file, point, node)
        if cause and cause.basis == "files" and point.branch.exit == "continue":
            return None  # It skips work that an earlier run has done.
        if not (cause and found) or (cause.basis == "rank" and not self._is_unpaired(file, point, *found)):
            return None
        places = Location(file.path, point.line, function), Location(file.path, found[0], function, note=found[1])
        return LatentHang(cause, found[1], places, bool(ways and ways.entered and ways.passed))

    def _decided(self, file: SourceFile, point: BranchNode, node: _Node) -> tuple[int, str] | None:
        """Return the line and the name of a collective on one path from a branch, if the other has nothing like it."""
        paths = _paths(file, point, node)
        for own, other in (paths, paths[::-1]):
            if not any(self._may_communicate(file, each, DEEPEST_CALL) for each in other):
                for each in sorted(own, key=lambda each: not file.trains_at(each)):
                    if name := self._sure_collective(file, each, point, DEEPEST_CALL):
                        return each.lineno, name
        return None

    def _may_communicate(self, file: SourceFile, statement: ast.stmt | ast.ExceptHandler, depth: int) -> bool:
        calls = list(calls_in([statement]))
        if file.trains_at(statement) or any(
            needs_all_ranks(n) or MAY_COMMUNICATE.search(n) for n in map(dotted, calls)
        ):
            return True
        callees = (pair for call in calls for pair in self._callees(call) if depth)
        return any(self._may_communicate(its, each, depth - 1) for its, f in callees for each in statements_in(f.body))

    def _sure_collective(self, file: SourceFile, statement: ast.stmt, point: BranchNode | None, depth: int) -> str:
        """Return the name of a collective on all ranks that a statement is sure to lead to, or ""."""
        if statement.lineno in file.backward and self._backward_waits:
            return BACKWARD
        tests = file.tests_before(statement.lineno, point)
        has_run = point and file.runs.get(statement.lineno)  # A callee may have run it for another caller.
        if not (has_run or all(is_scheduled(each) or _IS_DISTRIBUTED.search(ast.unparse(each)) for each in tests)):
            return ""
        for call in calls_in([statement]):
            if _COLLECTIVE.search(dotted(call)):
                return "" if "group" in ast.unparse(call) or "_pg" in ast.unparse(call) else f"`{last_name(call)}`"
            for its, function in callees if depth and len(callees := self._callees(call)) == 1 else ():
                names = (self._sure_collective(its, each, None, depth - 1) for each in statements_in(function.body))
                if name := next(filter(None, names), ""):
                    return name
        return ""

    def _callees(self, call: ast.Call) -> list[tuple[SourceFile, Function]]:
        """Return the job's functions that a call may mean. A method with a short name could be any library's."""
        name = last_name(call)
        return self._functions.get(name, []) if "_" in name or dotted(call) in (name, f"self.{name}") else []

    def _is_unpaired(self, file: SourceFile, point: BranchNode, line: int, collective: str) -> bool:
        """Return whether a collective under a test on the rank has yet to run, and no other such test pairs it."""
        if not file.runs or file.runs.get(line) or point.branch.side(line) != "inside" or "broadcast" in collective:
            return False
        return not any(
            any(self._may_communicate(its, each, DEEPEST_CALL) for each in its.governed(other))
            and any(each.basis == "rank" for each in its.outline.describe(other)[0].inputs)
            for its in self._files
            for other in its.outline.points.values()
            if other is not point and other.branch.kind == "if"
        )


def _of_test(file: SourceFile, point: BranchNode, test: ast.expr) -> Input | None:
    if found := local_input(file, test, point.scope):
        return found
    parts = test.values if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) else [test]
    rest = [each for each in parts if not is_scheduled(each)]
    # `rank == 0` and `is_main` are sure to be false on some rank, and `rank >= 0` is not.
    if len(rest) != 1 or not re.fullmatch(r"[\w.]+(\(\))?( == 0)?", ast.unparse(rest[0])):
        return None
    return Input("rank") if RANK.search(last_name(getattr(rest[0], "left", rest[0]))) else None


def _of_handler(file: SourceFile, point: BranchNode, handler: ast.ExceptHandler) -> Input | None:
    """Return the cause for a handler that is sure to swallow a fault, and None for any other."""
    inside, body = list(statements_in(handler.body)), statements_in(file.dependence.body_of(point.scope))
    if handler.type and not _FAULT.search(ast.unparse(handler.type)):
        return None
    # What it stores may be raised, or agreed on, later.
    is_deferred = any(isinstance(each, ast.Assign | ast.AugAssign) for each in inside) and any(
        isinstance(each, ast.Raise) or any(MAY_COMMUNICATE.search(dotted(call)) for call in calls_in([each]))
        for each in body
        if each.lineno > last_line(handler)
    )
    carries_on = all(_CARRIES_ON.fullmatch(last_name(call)) for call in calls_in(inside))
    return Input("unknown") if carries_on and not is_deferred else None


def _paths(file: SourceFile, point: BranchNode, node: _Node) -> tuple[list[ast.stmt], list[ast.stmt]]:
    """Return the statements that only a rank which enters a branch runs, and those that only the others run.

    Both are empty if the rank that enters it ends, as its launcher then ends the others, or if it tries again.
    """
    branch, body = point.branch, list(statements_in(file.dependence.body_of(point.scope)))
    inside, otherwise, beyond = (
        [each for each in body if branch.side(each.lineno) == side and each is not node] for side in get_args(Side)
    )
    ends = [arm[-1] if arm else None for arm in (node.body, getattr(node, "orelse", None))]
    leaves = [isinstance(each, ast.Return | ast.Continue | ast.Break) for each in ends]
    loops = [each for each in body if isinstance(each, Loop) and each.lineno < point.line <= last_line(each)]
    tries_again = bool(loops) and isinstance(loops[-1], ast.While) and branch.exit == "continue"
    if isinstance(node, ast.ExceptHandler):
        leaves[0] = branch.exit in ("return", "continue", "break")
        tries_again |= bool(loops) and any(isinstance(each, ast.Break | ast.Return) for each in otherwise)
        if any(_COLLECTIVE.search(dotted(call)) for call in calls_in(otherwise[:2])):
            del otherwise[:2]  # Nothing comes before it that could fail.
    elif branch.function == "training_step" and isinstance(ends[0], ast.Return):
        tries_again |= not isinstance(ends[0].value, ast.Constant | None)  # It gives another loss.
    if tries_again or branch.exit == "exit" or (isinstance(ends[0], ast.Raise) and not branch.beyond):
        return [], []
    if branch.kind == "while" or leaves[0] == leaves[1]:
        return inside, otherwise
    return (inside, otherwise + beyond) if leaves[0] else (inside + beyond, otherwise)
