"""Chooses whom to blame when every rank is in a collective, and the collectives differ.

The first test that separates the ranks decides: one raised, one ran out of data, one's call is under a
condition on the rank, one is in the minority, one broke its own habit. Otherwise all are named.
"""

from collections.abc import Iterator

from ... import libraries
from ...libraries import c10d, users
from ...model.base import Frame
from ...model.processes import Error, Process
from ..divergence.fixes import AGREE_ON_ERRORS, UNDER_A_RANK_TEST
from ..job import JobIndex
from ..proof.waits.members import called
from ..wording.names import at, place, process_name, short, thread_name
from . import uneven
from .base import Candidate, Tier, blame
from .calls import RanksAtCall, under_rank_conditions
from .context import RuleContext
from .faults import OF_A_HELPER, exception_finding, kind_of

RECENT_S = 60
_WHY_IS_UNKNOWN = (
    f"{c10d.SAME_CALLS_FIX} The evidence does not say why they differ: print the step on every rank before each of "
    "these calls, and compare."
)


def swallowed_exception(context: RuleContext) -> Iterator[Candidate]:
    """Find ranks that raised and caught an exception just before they diverged from ranks that did not."""
    job = context.job
    raised = [(process, error) for process in context.suspects if (error := _recent_error(job, process))]
    if not raised or all(_recent_error(job, process) for process in job.ranks.values()):
        return
    process, error = raised[0]
    fate = "it is still in the handler" if error.kind == "handling" else "it was caught, and the rank carried on"
    when = "" if error.steps is None else f" after step {error.steps}"
    culprits, then = (
        [each for each, own in raised if own.type == error.type],
        ", and fell out of step with the other ranks",
    )
    raisers = sum(any(own.type == error.type for own in each.errors) for each in job.ranks.values())
    alone = "no other rank was seen to raise it" if raisers == len(culprits) else None
    evidence = [f"{process_name(job, process)} raised it{when}; {fate}", alone]
    found = exception_finding(job, culprits, error, then, evidence, AGREE_ON_ERRORS)
    if found.cause == "resource-exhausted":
        found.fix += " To skip such a batch, have all ranks agree first: all_reduce a flag before the next collective."
    yield Candidate(Tier.DISAGREEMENT, found, kind_of(error))


def _recent_error(job: JobIndex, process: Process) -> Error | None:
    if not process.errors:
        return None
    progress = process.progress
    since = job.now.time - (job.evidence.quiet_s or 0) - RECENT_S
    # A rank that skips one batch pairs up with the others' next one, and the gap shows only at the end of the pass.
    training = [loader for loader in progress.loaders if loader.training] if progress else []
    window = training[-1].served if training and uneven.is_over(training[-1]) else 1
    for error in reversed(process.errors):
        steps_ago = progress.steps - error.steps if progress and error.steps is not None else 0
        fresh = steps_ago <= window and (steps_ago > 0 or error.time >= since or error.kind == "handling")
        if fresh and error.kind not in OF_A_HELPER and (users(error.stack) or error.quotes):
            return error
    return None


def different_calls(context: RuleContext) -> Iterator[Candidate]:
    """Yield a finding for mismatched collectives, unless a rank awaits a GPU kernel, which can stop it on any line."""
    if not context.calls_mismatch or context.on_kernel:
        return
    job, calls = context.job, context.calls
    guarded = under_rank_conditions(job, calls)
    culprits, reason = _outliers(context) or _odd_ones(calls, guarded)
    first, blamed = culprits[0], set(culprits)
    rest = [each for each in calls if each not in blamed] or calls[1:]
    others = f"while {_waits_in(rest[-1])}" if rest else "and no rank makes the matching call"
    locations = [line for each in culprits[:2] for line in place(job, each.stack, depth=2 if len(culprits) == 1 else 1)]
    processes = [process for each in culprits for process in each.processes]
    evidence, fix = [reason, _sizes(first, rest)], _fix(culprits, rest, bool(guarded))
    found = blame(job, "collective-mismatch", f"{_waits_in(first)}, {others}", processes, locations, evidence, fix)
    yield Candidate(Tier.DISAGREEMENT, found)


def _outliers(context: RuleContext) -> tuple[list[RanksAtCall], str | None] | None:
    """Return the collectives of the ranks that took the unusual arm of the `if` that split them, and why, or None."""
    suspect = context.comparison.at
    outliers = set(map(id, suspect.outliers if suspect else ()))
    calls = [each for each in context.calls if id(each.processes[0]) in outliers]
    if not (suspect and calls):
        return None
    return (
        calls,
        None if context.comparison.difference else f"only {calls[0].who} went that way at {short(suspect.frame)}",
    )


def _odd_ones(calls: list[RanksAtCall], guarded: dict[RanksAtCall, Frame]) -> tuple[list[RanksAtCall], str]:
    """Return the calls to blame among mismatched collectives, and the reason."""
    for first, condition in guarded.items():
        return list(guarded), f"the call on {first.who} is under a condition on the rank, at {short(condition)}"
    fewest = [each for each in calls if each.count == calls[0].count]
    if len(fewest) < len(calls):
        return fewest, f"{fewest[0].who} {'is' if fewest[0].count == 1 else 'are'} in the minority"
    novel = [each for each in calls if each.wait.operation and each.wait.operation.novel]
    if 0 < len(novel) < len(calls):
        return novel, f"{novel[0].who} had never made this call at this point before"
    return calls, "nothing shows which of them is wrong"


def _waits_in(call: RanksAtCall) -> str:
    return f"{call.who} {'waits' if call.count == 1 else 'wait'} in {call.what}{at(call.stack)}"


def _sizes(first: RanksAtCall, rest: list[RanksAtCall]) -> str | None:
    mine, theirs = first.wait.operation, rest[-1].wait.operation if rest else None
    if mine and theirs and mine.name == theirs.name and mine.sizes != theirs.sizes:
        is_barrier = mine.name == "all_reduce" and mine.elements is None and mine.sizes == "1 elements"
        told = f"its input is {mine.sizes} on {first.who}, and {theirs.sizes} on {rest[-1].who}"
        return f"{told}. NCCL logs a `barrier()` as an all_reduce of one element" if is_barrier else told
    return None


def _fix(culprits: list[RanksAtCall], rest: list[RanksAtCall], guarded: bool) -> str:
    """Return advice for mismatched collectives, judged by the calls alone. `guarded` means under `if rank == ...`."""
    first = culprits[0]
    if guarded:
        return libraries.lone_call_fix(first.stack) or UNDER_A_RANK_TEST
    if all(each.wait.kind == "p2p" for each in (first, *rest)):
        return c10d.P2P_FIX
    if _sizes(first, rest) and first.stack == rest[-1].stack:
        return f"if the ranks are in step, {c10d.SAME_SIZES_FIX} If not, find which skipped a call."
    if any(_stepped_without(first, each) for each in rest):
        return f"{first.who} took a step without the gradients' all_reduce. If it ran backward, {c10d.UNUSED_FIX}"
    return next(filter(None, (libraries.fix_if_alone(each.stack) for each in culprits)), _WHY_IS_UNKNOWN)


def _stepped_without(ahead: RanksAtCall, behind: RanksAtCall) -> bool:
    """Return whether the ranks `ahead` finished the step in whose DDP all_reduce the ranks `behind` still wait."""
    mine, theirs = ahead.processes[0].progress, behind.processes[0].progress
    under_ddp = behind.in_backward and not ahead.in_backward and c10d.is_plain_ddp([behind.stack])
    return bool(under_ddp and mine and theirs and mine.steps > theirs.steps)


def rival_threads(context: RuleContext) -> Iterator[Candidate]:
    """Find ranks with two threads in collectives at once, where no Flight Recorder shows which groups they use."""
    if not context.in_one_call or (context.calls[0].wait.operation and context.calls[0].wait.operation.seq):
        return
    job, call = context.job, context.calls[0]
    side = (each for process in call.processes for each in job.active(process)[1:])
    if rival := next((each for each in side if called(each.thread.stack)), None):
        summary = f"two threads are in collectives at once on {call.who}, so ranks can issue them in different orders"
        evidence = [f"the main thread is in {call.what}, and {thread_name(job, rival)} in another"]
        fix = "if they share a group, give the background thread its own, or wait for it before the next collective."
        locations = place(job, call.stack, depth=2)
        yield Candidate(
            Tier.DISAGREEMENT, blame(job, "collective-mismatch", summary, call.processes, locations, evidence, fix)
        )
