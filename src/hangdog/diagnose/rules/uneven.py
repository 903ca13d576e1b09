"""Finds ranks that ran different numbers of batches."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import dropwhile

from msgspec.structs import replace

from ...libraries import users
from ...model.base import Stack
from ...model.events import Milestone, Step
from ...model.processes import Loader, Process
from ...model.ranks import name_ranks
from ...model.report import Finding
from ..divergence.fixes import SAME_BATCHES, for_uneven_data
from ..job import JobIndex
from ..wording.names import at, distinct, place, ranks_name
from .base import Candidate, Tier, blame, from_events
from .calls import under_rank_conditions
from .context import RuleContext

STOP_TOGETHER_FIX = "make every rank stop at the same step: broadcast the decision to stop, and end with a barrier."
_EVALUATION_FIX = (
    "give every rank the same number of validation batches, or gather once after the loop instead of in it."
)
_STOP_FIX = "make every rank leave the loop at the same batch: all_reduce the decision to stop, or broadcast it."


def is_over(loader: Loader) -> bool:
    return loader.state != "active"


def _same_loaders(processes: Sequence[Process]) -> list[list[tuple[Process, Loader]]]:
    """Group the ranks' loaders by the lines that made and iterate them, the training loaders first."""
    alike: dict[object, dict[int, tuple[Process, Loader]]] = defaultdict(dict)
    for process in processes:
        for loader in process.progress.loaders if process.progress else ():
            alike[loader.created, loader.iterated][id(process)] = (process, loader)
    shared = [list(each.values()) for each in alike.values() if len(each) > 1]
    return sorted(shared, key=lambda pairs: not any(loader.training for _, loader in pairs))


def ended_early(context: RuleContext) -> Iterator[Candidate]:
    """Find ranks that ran out of batches before the others, judged by their DataLoaders, log lines or stacks."""
    waiting = [root.process for root in context.waiting if context.calls_mismatch]
    if found := by_loaders(context.job, waiting) or _by_log(context) or _by_stacks(context):
        yield Candidate(Tier.DISAGREEMENT, found)


def by_loaders(job: JobIndex, processes: Sequence[Process]) -> Finding | None:
    """Return the finding against those of these ranks whose loader ran out before the others', or None."""
    for pairs in _same_loaders(processes):
        if (short := _ran_out(pairs)) and not _have_left_together(job, pairs):
            return _describe(job, short, pairs)
    return None


def _have_left_together(job: JobIndex, pairs: list[tuple[Process, Loader]]) -> bool:
    """Return whether all ranks left a loop at the same batch. Its iterator stays active while a variable holds it."""
    is_level = len({(each.total, each.length) for _, each in pairs}) == 1
    return is_level and all(is_over(each) or _is_outside(job, process.last_stack, each) for process, each in pairs)


def _is_outside(job: JobIndex, stack: Stack, loader: Loader) -> bool:
    """Return whether a stack is past the loop over a loader, or in the function that began it and in no loop."""
    began = {(each.file, each.function) for each in loader.iterated[:1]}
    is_read = any((each.file, each.function) in began and job.source(each).text for each in users(stack))
    outward = dropwhile(lambda each: each not in users(stack), stack)
    in_no_loop = is_read and all(each in users(stack) and not job.source(each).loops for each in outward)
    return in_no_loop or _is_past_a_loop(job, stack, loader.iterated)


def _ran_out(pairs: list[tuple[Process, Loader]]) -> list[tuple[Process, Loader]]:
    """Return the ranks whose pass over a loader ended early. A rank that is merely a batch behind is not one."""
    loaders = [loader for _, loader in pairs]
    training = any(loader.training for loader in loaders)
    furthest = max(loaders, key=lambda each: (each.length or 0, each.served_before or 0, not is_over(each), each.total))
    return [(p, each) for p, each in pairs if _fell_short(each, furthest, training) and _is_running_normally(p)]


def _fell_short(mine: Loader, theirs: Loader, training: bool) -> bool:
    if not training and (is_over(theirs) or theirs.passes > mine.passes):
        return False  # validation shards often differ, which does no harm once everyone is through them
    if mine.length and theirs.length and mine.length < theirs.length and mine.total >= mine.length:
        return True
    if mine.passes == theirs.passes + 1:
        return (mine.served_before or 0) < theirs.served
    if mine.passes != theirs.passes:
        return False
    broke_out = mine.state == "left" and not is_over(theirs) and mine.served == theirs.served != theirs.length
    ended_sooner = is_over(mine) and mine.served < theirs.served
    return broke_out or ended_sooner or (training and (mine.served_before or 0) < (theirs.served_before or 0))


def _is_running_normally(process: Process) -> bool:
    return not any(error.kind in ("uncaught", "handling") for error in process.errors)


def _describe(job: JobIndex, short: list[tuple[Process, Loader]], pairs: list[tuple[Process, Loader]]) -> Finding:
    culprits = [process for process, _ in short]
    blamed = set(map(id, culprits))
    rest = [pair for pair in pairs if id(pair[0]) not in blamed]
    (process, loader), (other, ahead) = short[0], max(rest, key=lambda pair: pair[1].total)
    who, others = ranks_name(culprits), ranks_name(each for each, _ in rest)
    training = loader.training or ahead.training
    left = loader.state == "left" and loader.served != loader.length
    count = _batches_run(loader, ahead, left)
    at_its_end = count == loader.length or (loader.state == "exhausted" and count == loader.served)
    ran_out = at_its_end and any(count < max(x.length or 0, x.served, x.served_before or 0) for _, x in rest)
    broke = not at_its_end and (left or bool(loader.length))
    how = (
        "came to the end of its data" if ran_out else "left the loop before its end" if broke else "had a shorter pass"
    )
    summary = f"{who} left the {'training' if training else 'validation'} loop after {count} batches; "
    summary += f"{others} {_state(ahead, count, several=len(rest) > 1 or bool(other.twins))}"
    lengths = f"the loader has {loader.length} batches on rank {process.rank} and {ahead.length} on rank {other.rank}"
    evidence = [
        lengths if loader.length and ahead.length and loader.length != ahead.length else None,
        f"rank {process.rank} {how}",
    ]
    locations = place(job, process.last_stack) + place(job, other.last_stack)
    made = place(job, loader.created, "the loader")
    if ran_out and len(distinct(locations)) == 1:  # The loop is a framework's, so its caller says little.
        locations = made + locations
    locations += place(job, loader.iterated, "the loop") + made
    fix = _STOP_FIX if broke else for_uneven_data([other, process]) if training else _EVALUATION_FIX
    return blame(job, "uneven-data", summary, culprits, locations, evidence, fix)


def _batches_run(loader: Loader, ahead: Loader, broke: bool) -> int:
    """Return how many batches `loader` served in the epoch in which it fell short of another rank's, `ahead`."""
    count = loader.served - 1 if broke and loader.served == ahead.served else loader.served
    in_next_pass = loader.passes > ahead.passes or not (is_over(loader) or loader.served == loader.length)
    was_short_before = (loader.served_before or 0) < (ahead.served_before or 0)
    return loader.served_before or count if in_next_pass or was_short_before else count


def _state(ahead: Loader, count: int, several: bool) -> str:
    if ahead.served == count and ahead.length:
        return f"{'have' if several else 'has'} {ahead.length} to run"
    return f"ran {ahead.served}" if is_over(ahead) else f"{'are' if several else 'is'} in batch {ahead.served}"


def _by_log(context: RuleContext) -> Finding | None:
    """Return the finding against ranks that printed that they had finished, or had no more data, and are awaited."""
    suspects = {process.rank for process in context.suspects} if context.job.evidence.events else set()
    said = [each for each in context.events(Milestone) if each.rank in suspects]
    if context.ending.timed_out and len(context.silent) == 1:  # The ranks that waited did not say so.
        unsigned = (each for each in context.events(Milestone) if each.kind == "stopping" and each.rank is None)
        said += [replace(each, rank=context.silent[0]) for each in unsigned]
    short: list[Milestone | Step] = [each for each in said if each.kind == "data-ended"]
    short += [step for step in _short_counts(context.job.steps) if step.rank in suspects]
    ranks = {each.rank for each in short or said if each.rank is not None}
    if not ranks or ranks >= context.job.ranks.keys():
        return None
    did = "came to the end of its data" if short else "finished" if said[-1].kind == "finished" else "stopped early"
    summary = f"{name_ranks(ranks)} {did} while the other ranks went on to another collective"
    evidence = [f"the log says so, and the others then waited for {name_ranks(ranks)}"]
    if short:
        return from_events("uneven-data", summary, [*short, *said], evidence, SAME_BATCHES, ranks)
    return from_events("rank-exited", summary, said, evidence, STOP_TOGETHER_FIX, ranks)


def _short_counts(steps: list[Step]) -> list[Step]:
    """Return the last printed step counters, such as `90/90`, of ranks that finished a smaller total than others."""
    last = {step.rank: step for step in steps if step.rank is not None and step.unit != "epoch"}.values()
    longest = max((step.total or 0 for step in last), default=0)
    return [step for step in last if step.count == step.total and step.count < longest]


def _by_stacks(context: RuleContext) -> Finding | None:
    """Return the finding against ranks that are past a loop in which others still train, if no DataLoader is known."""
    job, calls = context.job, context.calls if context.calls_mismatch else []
    looping = next((each for each in reversed(calls) if each.in_backward), None)
    if not looping or any(p.progress and p.progress.loaders for p in looping.processes):
        return None
    early = [each for each in calls if _is_past_a_loop(job, each.stack, looping.stack)]
    if not early or under_rank_conditions(job, calls):
        return None
    suspect = context.comparison.at
    if suspect and suspect.separates(first=True) and not (suspect.branch.is_loop or suspect.branch.exit):
        return None  # An extra call put them out of step, and only that let one get ahead.
    first, culprits = early[0], [process for each in early for process in each.processes]
    summary = f"{first.who} left the training loop while {looping.who} still had a batch to train on"
    evidence = [f"{first.who} is past the loop{at(first.stack)}, and {looping.who} inside it{at(looping.stack)}"]
    fix = f"unless it left by a `break`, {for_uneven_data(looping.processes[:1])}"
    return blame(job, "uneven-data", summary, culprits, place(job, first.stack), evidence, fix)


def _is_past_a_loop(job: JobIndex, gone_on: Stack, inside: Stack) -> bool:
    """Return whether, in the function where two stacks differ, the first is past a loop that the second is in."""
    for past, within in zip(reversed(users(gone_on)), reversed(users(inside)), strict=False):
        if past != within:
            same_function = (past.file, past.function) == (within.file, within.function)
            return same_function and any(last < past.line for _, last in job.source(within).loops)
    return False
