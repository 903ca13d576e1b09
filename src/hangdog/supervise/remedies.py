"""Asks the job to heal its loaders or to save its state. The work is done inside it, by `remedy`."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from ..collect.probes import Message, Probes
from ..collect.secrets import scrub
from ..deadline import within
from ..model.evidence import Evidence
from ..model.processes import Process
from ..model.report import Action
from ..model.threads import Fetch

ANSWER_S = 5.0
EXAMINE_S = 20.0
WRITE_S = 20.0  # and as long as the state takes at the slowest rate that we wait for
SLOWEST_BYTES_PER_S = 50e6
FILE_S = 10.0
POLL_S = 0.05
MOST_WRITERS = 3


def heal(probes: Probes, evidence: Evidence) -> list[Action]:
    """One action for each process that waits on a loader. `done` means that healing has begun."""
    requests: dict[int, Message] = {}
    names = {}
    for process in _local(probes, evidence):
        fetches = [subject for thread in process.threads for subject in thread.subjects if isinstance(subject, Fetch)]
        if fetches:
            requests[process.pid] = {"ask": "heal", "loaders": [(fetch.workers, fetch.batch) for fetch in fetches]}
            names[process.pid] = _name(process)
    answers = probes.ask(requests, ANSWER_S)
    outcomes = {pid: _outcome(answers.get(pid)) for pid in requests}
    return [
        Action("heal", "refused" not in told, scrub(f"{names[pid]}: {told.get('refused') or told['text']}"))
        for pid, told in outcomes.items()
    ]


def rescue(probes: Probes, evidence: Evidence, path: Path, cancelled: Callable[[], bool] = lambda: False) -> Action:
    """Have one rank on this node write its state to `path`, which is left as it was if none can."""
    try:
        done, text = _rescue(probes, evidence, path.absolute(), cancelled)
    except Exception as error:  # nothing here may keep the job from being ended
        done, text = False, f"{type(error).__name__}: {error}"
    return Action("rescue", done, scrub(text if done else f"Nothing was saved: {text}."))


def best_nodes(evidence: Evidence) -> list[str]:
    """The nodes to ask for a rescue, in order."""
    processes = evidence.snapshots[-1].processes if evidence.snapshots else ()
    trainers = {n: p for n, p in enumerate(processes) if p.progress and p.progress.steps and not p.exit}
    steps = {n: {"step": p.progress.steps} for n, p in trainers.items() if p.progress}
    return list(dict.fromkeys(trainers[n].node for n in _best_first(steps, trainers)))[:MOST_WRITERS]


def _rescue(probes: Probes, evidence: Evidence, path: Path, cancelled: Callable[[], bool]) -> tuple[bool, str]:
    trainers = {p.pid: p for p in _local(probes, evidence) if p.progress and p.progress.steps}
    if not trainers:
        return False, "no living process on this node has finished an optimizer step"
    reports = _await(probes, {pid: {"do": "examine"} for pid in trainers}, EXAMINE_S, cancelled)
    refusals = {pid: report["refused"] for pid, report in reports.items() if "refused" in report}
    sound = {pid: report for pid, report in reports.items() if pid not in refusals}
    if _are_shards(list(sound.values())):
        return False, "the ranks hold different weights, so none has the whole model"
    for pid in _best_first(sound, trainers)[:MOST_WRITERS]:
        told = _write(probes, pid, sound[pid], path, list(_doubts(pid, sound)), cancelled)
        if "refused" not in told:
            saved = f"Saved step {told['step']} ({', '.join(told['parts'])}) from {_name(trainers[pid])} to {path}."
            return True, f"{saved} Approximate: {'; '.join(told['approximate'])}."
        refusals[pid] = told["refused"]
    by_reason: dict[str, list[str]] = {}
    for pid, reason in refusals.items():
        by_reason.setdefault(reason, []).append(_name(trainers[pid]))
    return False, "; ".join(f"{', '.join(names)}: {reason}" for reason, names in by_reason.items())


def _are_shards(reports: list[Message]) -> bool:
    """Without DDP to vouch for them, processes are replicas only if they agree wherever they can be compared."""
    unvouched = [report for report in reports if not report["ddp"]]
    layouts, steps = {r["layout"] for r in unvouched}, {r["step"] for r in unvouched}
    return len(layouts) > 1 or len({(r["step"], r["sample"]) for r in unvouched}) > len(steps)


def _best_first(sound: Mapping[int, Message], trainers: Mapping[int, Process]) -> list[int]:
    """A step that only some ranks took may be one that they took alone, so the step before it is preferred.

    A rank further behind than that has stopped training, as under `join()`, and comes last.
    """
    top = max((report["step"] for report in sound.values()), default=0)

    def order(pid: int) -> tuple[int, ...]:
        behind = top - sound[pid]["step"]
        return behind != 1, behind, trainers[pid].rank or 0

    return sorted(sound, key=order)


def _doubts(pid: int, sound: Mapping[int, Message]) -> Iterator[str]:
    own = sound[pid]
    peers = [report["sample"] for other, report in sound.items() if other != pid and report["step"] == own["step"]]
    if any(sample != own["sample"] for sample in peers):
        yield "the ranks' weights have drifted apart, and these are one rank's"
    elif not peers and not own["ddp"] and (own["world_size"] > 1 or len(sound) > 1):
        yield "no other rank could confirm that this one holds the whole model"


def _write(
    probes: Probes, pid: int, report: Message, path: Path, doubts: list[str], cancelled: Callable[[], bool]
) -> Message:
    """The renaming is ours, so that a rank which we have given up on cannot replace the file later."""
    partial = path.with_name(f"{path.name}.{pid}.partial")
    request = {"do": "write", "path": str(partial), "doubts": doubts}
    try:
        told = _await(probes, {pid: request}, WRITE_S + report["bytes"] / SLOWEST_BYTES_PER_S, cancelled)[pid]
        if "refused" not in told:
            within(FILE_S, os.replace, partial, path)
        return told
    finally:
        with contextlib.suppress(OSError):
            within(FILE_S, partial.unlink)


def _await(
    probes: Probes, requests: Mapping[int, Message], seconds: float, cancelled: Callable[[], bool]
) -> dict[int, Message]:
    """The first request starts the work, and the same one again asks how it is going."""
    ticket, deadline = os.urandom(8), time.monotonic() + seconds
    waiting = {pid: {**request, "ask": "rescue", "ticket": ticket} for pid, request in requests.items()}
    results: dict[int, Message] = {}
    begun = set()
    while waiting and time.monotonic() < deadline and not cancelled():
        answers = probes.ask(waiting, ANSWER_S)
        for pid in list(waiting):
            answer = answers.get(pid)
            if answer and answer.get("working"):
                begun.add(pid)
            elif answer or pid not in answers or pid not in begun:  # one at work may be too busy to answer
                results[pid] = _outcome(answer)
                del waiting[pid]
        time.sleep(POLL_S if waiting else 0)
    why = "the rescue was called off" if cancelled() else f"it did not finish within {seconds:.0f} s"
    return results | {pid: {"refused": why} for pid in waiting}


def _outcome(answer: Message | None) -> Message:
    if answer is None:
        return {"refused": "it does not answer"}
    return {"refused": f"the request failed with {answer['failed']}"} if "failed" in answer else answer


def _local(probes: Probes, evidence: Evidence) -> Iterator[Process]:
    """The living processes that report to us. A process on another node may have the same pid, but not the rank."""
    for process in evidence.snapshots[-1].processes if evidence.snapshots else ():
        page = probes.pages.get(process.pid)
        if page and not process.exit and page.notes.get("rank") == (process.rank if process.joined else None):
            yield process


def _name(process: Process) -> str:
    return f"process {process.pid}" if process.rank is None else f"rank {process.rank}"
