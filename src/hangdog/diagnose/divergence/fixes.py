"""Chooses the fix for a divergence, in the terms of the libraries that the job is seen to use."""

from collections.abc import Iterable, Iterator

from ... import libraries
from ...libraries import c10d, torch_core
from ...model.base import Stack
from ...model.branches import Basis
from ...model.processes import Process
from .suspects import Suspect, Suspicion

SAME_BATCHES = (
    "give every rank the same number of batches: cut each rank's data to the shortest, or all_reduce a flag before "
    "each step and stop when any rank has run out."
)
AGREE_ON_ERRORS = (
    "mend the exception, or let it end the job. To carry on after it, have all ranks agree first: all_reduce a flag "
    "before the next collective, and skip together."
)
UNDER_A_RANK_TEST = "make the call on every rank, and keep only the printing or saving under the condition."
_KEEP_THE_GRAPH = (
    "compute the result from the input on both ways, also when that is empty. A tensor that is made anew is outside "
    "the autograd graph, so that rank's backward pass lacks the collectives that the others wait in."
)
_AGREE = "all_reduce the result of the test (with MAX) before acting on it"
_MOVE = "move the collective to where this test cannot skip it"
_BY_BASIS: dict[Basis, str] = {
    "clock": "test the time on one rank and broadcast the answer, or count steps instead.",
    "files": "look on one rank and broadcast the answer, since ranks can see different files.",
    "random": "draw on one rank and broadcast the result, or draw from a generator that all ranks seed and use alike.",
    "keys": "make every rank go through the same keys in the same order: agree on their union first, sort it, and "
    "give a neutral value for those that a rank lacks.",
    "metric": "reduce the value across the ranks before testing it, or decide on one rank and broadcast the decision.",
}


def fix_at(suspect: Suspect, ranks: Iterable[Process]) -> str | None:
    """Return advice for ranks that took different paths at the `if` or loop `suspect`, or None if there is none."""
    fix = _for_its_reason(suspect, ranks)
    return f"if that is where they diverged, {fix}" if fix and suspect.grade > Suspicion.SEEN_ELSEWHERE else fix


def _for_its_reason(suspect: Suspect, ranks: Iterable[Process]) -> str | None:
    branch, stacks = suspect.branch, [call.stack for call in suspect.decided]
    if branch.kind == "except":
        return AGREE_ON_ERRORS
    if basis := next((each for each in suspect.bases if each in _BY_BASIS), None):
        return _BY_BASIS[basis]
    if branch.kind == "for" and "rank" not in suspect.bases:
        return None
    is_by_design = not (suspect.took_rare_path and stacks) and not branch.is_loop and branch.exit != "break"
    if suspect.bases == ["rank"] and is_by_design:
        return _for_a_rank_test(suspect, stacks)
    in_a_model = branch.function == "forward" and not branch.is_loop and branch.exit != "break"
    if in_a_model and (fix := c10d.skipped_module_fix([*stacks, *stacks_of(ranks)])):
        return fix
    if in_a_model and not stacks and any(torch_core.BACKWARD.on(call.stack) for call, _ in suspect.sides):
        return _KEEP_THE_GRAPH
    if suspect.is_uniform:
        return (
            "what this test reads should be the same on every rank. Print it on each, and find where one falls behind."
        )
    return _for_a_local_test(suspect, stacks)


def _for_a_rank_test(suspect: Suspect, stacks: list[Stack]) -> str:
    branch, sides = suspect.branch, {side for _, side in suspect.sides}
    if suspect.in_both_arms:
        return "make both arms issue the same collectives, on the same groups, in the same order."
    if branch.exit and "inside" not in sides:
        return f"let every rank reach the collective: move it above the `{branch.exit}`, or skip only the local work."
    takers = set(map(id, suspect.outliers or suspect.trace.takers))
    led_to = (call.stack for call, _ in suspect.sides if id(call.processes[0]) in takers)
    if fix := next(filter(None, map(libraries.lone_call_fix, stacks or led_to)), None):
        return fix
    if not stacks:
        return (
            "run this on every rank, or broadcast its result; keep only printing and writing under a test on the rank."
        )
    return UNDER_A_RANK_TEST


def _for_a_local_test(suspect: Suspect, stacks: list[Stack]) -> str:
    branch = suspect.branch
    if branch.is_loop or branch.exit == "break":
        return "keep every rank in the loop until all can leave it: all_reduce the decision to stop at each turn."
    if any(torch_core.BACKWARD.on(stack) for stack in stacks):
        return f"skip a backward pass on all ranks or on none: {_AGREE}."
    if "rank" in suspect.bases and (fix := next(filter(None, map(libraries.lone_call_fix, stacks)), None)):
        return fix
    if "rank" in suspect.bases:
        return f"make every rank go the same way here: do not test the rank, or {_MOVE}."
    return f"make every rank go the same way here: {_AGREE}, or {_MOVE}."


def stacks_of(ranks: Iterable[Process]) -> Iterator[Stack]:
    """Yield the stacks of these ranks, their collectives and their loader loops, to show which libraries they use."""
    for process in ranks:
        yield process.last_stack
        for membership in process.memberships:
            yield from (operation.stack for operation in membership.pending)
            yield from (site.stack for site in (membership.history.sites if membership.history else ()))
        yield from (loader.iterated for loader in (process.progress.loaders if process.progress else ()))


def for_uneven_data(ranks: Iterable[Process]) -> str:
    stacks = list(stacks_of(ranks))
    return libraries.fix_for("uneven-data", stacks) or c10d.uneven_data_fix(stacks) or SAME_BATCHES
