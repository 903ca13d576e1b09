"""What the job printed last, where that explains why it stopped or why one rank fell out of step."""

from collections.abc import Iterator

from ...libraries import message_of
from ...libraries.base import Meaning
from ...model.events import Absent, Milestone, Prompt, Step
from ...model.processes import Error
from ...model.ranks import name_ranks
from ...model.report import Finding
from ..names import place
from . import uneven
from .base import WHILE_IT_HANGS, Candidate, Tier, quoting
from .failures import SAME_WAY_OUT
from .faults import accounts_for, death_finding, exception_finding, kind_of
from .live_ends import prompt_words
from .scene import Scene


def prompt(scene: Scene) -> Iterator[Candidate]:
    """A question that no step follows."""
    for asked in scene.events(Prompt)[-1:]:
        summary, fix = prompt_words(
            "the job" if asked.rank is None else f"rank {asked.rank}", asked.stack, asked.debugger
        )
        found = quoting("awaiting-input", summary, [asked], ["no step follows its prompt"], fix, [asked.rank])
        found.locations = place(scene.job, asked.stack)
        yield Candidate(Tier.FAILURE, found)


def named_absent(scene: Scene) -> Iterator[Candidate]:
    if told := scene.events(Absent):
        ranks = {rank for each in told for rank in each.ranks}
        summary = f"{name_ranks(ranks)} did not come to a call that the others made"
        evidence = [f"torch itself names {name_ranks(ranks)}"]
        yield Candidate(Tier.POSITION, quoting("unknown", summary, told, evidence, WHILE_IT_HANGS, ranks))


def end_of_work(scene: Scene) -> Iterator[Candidate]:
    """Some ranks said that they had finished, or had no more data, and the others then waited for them."""
    suspects = {process.rank for process in scene.suspects} if scene.job.evidence.events else set()
    said = [event for event in scene.events(Milestone) if event.rank in suspects]
    short: list[Milestone | Step] = [each for each in said if each.kind == "data-ended"]
    short += [step for step in _short_counts(scene.job.steps) if step.rank in suspects]
    ranks = {each.rank for each in short or said if each.rank is not None}
    if 0 < len(ranks) < len(scene.job.ranks):
        yield Candidate(Tier.DISAGREEMENT, _ended_first(ranks, [*short, *said], ran_out=bool(short)))


def _short_counts(steps: list[Step]) -> list[Step]:
    """The ranks' last counters that have reached a total below another rank's."""
    last = {step.rank: step for step in steps if step.rank is not None and step.unit != "epoch"}.values()
    longest = max((step.total or 0 for step in last), default=0)
    return [step for step in last if step.count == step.total and step.count < longest]


def _ended_first(ranks: set[int], told: list[Milestone | Step], ran_out: bool) -> Finding:
    summary = f"{name_ranks(ranks)} {'came to the end of its data' if ran_out else 'finished'}"
    summary += " while the other ranks went on to another collective"
    evidence = [f"{name_ranks(ranks)} said so, and the others then waited"]
    if ran_out:
        return quoting("uneven-data", summary, told, evidence, uneven.FIX, ranks)
    return quoting("rank-exited", summary, told, evidence, SAME_WAY_OUT, ranks)


def lost_helper(scene: Scene) -> Iterator[Candidate]:
    """A worker or a thread failed, and no step came after it. Only where no waits are known that could lead to it."""
    job, then = scene.job, ", and the job went no further"
    last_step = max((step.time for step in job.steps), default=float("-inf"))

    def stopped_it(error: Error) -> bool:
        fatal = error.kind == "feeder" or message_of(error, Meaning.EXHAUSTED) is not None
        return bool(scene.stopped) or job.evidence.overdue or (fatal and error.time > last_step)

    for process in job.now.processes if job.evidence.is_partial else ():
        if process.multiprocessing and process.exit and (scene.stopped or process.exit.time > last_step):
            found = death_finding(job, [process], then, fix="mend what ended the worker.")
            yield Candidate(Tier.DISAGREEMENT, found, explains=accounts_for(job, process))
            return
        for error in filter(stopped_it, (each for each in process.errors if each.kind in ("feeder", "thread"))):
            evidence = ["whoever waits for what it was to deliver is never told"]
            fix = "mend the exception, and pass such failures on to whoever waits."
            found = exception_finding(job, [process], error, then, evidence, fix)
            yield Candidate(Tier.DISAGREEMENT, found, kind_of(error))
            return
