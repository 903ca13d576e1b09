"""Asks the job to heal its loaders or to save its state. The work is done inside it, by `remedy`."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from ...collect.probe_client.probes import Message, Probes
from ...collect.secrets import scrub
from ...deadline import within
from ...diagnose import stuck_threads
from ...model.evidence import Evidence
from ...model.processes import Process
from ...model.report import Action
from ...model.threads import Fetch

ANSWER_S = 5.0
EXAMINE_S = 20.0
WRITE_S = 20.0  # and as long as the state takes at the slowest rate that we wait for
SLOWEST_BYTES_PER_S = 50e6
FILE_S = 10.0
POLL_S = 0.05
MOST_WRITERS = 3
UNCONFIRMED = "it has weights outside DDP, and no rank on its node at the same step shows that they are alike"

_SILENT = {"refused": "it does not answer"}


def heal(probes: Probes, evidence: Evidence) -> list[Action]:
    """An action for each process that waits on a loader. `done`: its workers are replaced, or are about to be.

    Only those that can never move, or that have been left suspended until the stall limit, are killed in a fetch.
    """
    readers = {p.pid: p for p in _local(probes, evidence) if _fetches(p) or _has_workers(p)}
    stuck = stuck_threads(evidence) if readers else set()
    requests = {pid: _heal_request(process, evidence, stuck) for pid, process in readers.items()}
    actions = []
    for pid, told in _await(probes, requests, ANSWER_S).items():
        if told and (told is not _SILENT or _fetches(readers[pid])):
            text = told.get("refused") or told.get("text") or told["working"]
            actions.append(Action("heal", "refused" not in told, scrub(f"{_name(readers[pid])}: {text}")))
    return actions


def _fetches(process: Process) -> list[tuple[int, Fetch]]:
    return [(thread.tid, each) for thread in process.threads for each in thread.subjects if isinstance(each, Fetch)]


def _has_workers(process: Process) -> bool:
    """Whether it has a loader with workers. One that is being healed shows no `Fetch`."""
    return bool(process.progress and any(loader.workers for loader in process.progress.loaders))


def _heal_request(process: Process, evidence: Evidence, stuck: set[tuple[str, int]]) -> Message:
    node = process.node
    children = [p.main for p in evidence.snapshots[-1].processes if (p.node, p.parent) == (node, process.pid)]
    return {
        "ask": "heal",
        "waits": [(fetch.workers, fetch.batch, (node, tid) in stuck) for tid, fetch in _fetches(process)],
        "never_moving": [main.tid for main in children if main and (node, main.tid) in stuck],
        "suspended": [main.tid for main in children if main and main.state == "T" and evidence.overdue],
    }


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
    reports = _await_rescue(probes, {pid: {"do": "examine"} for pid in trainers}, EXAMINE_S, cancelled)
    refusals = {pid: report["refused"] for pid, report in reports.items() if "refused" in report}
    sound = {pid: report for pid, report in reports.items() if pid not in refusals}
    if _are_shards(list(sound.values())):
        return False, "the ranks hold different weights, so none has the whole model, and shards are not rescued"
    refusals |= dict.fromkeys(_unconfirmed(sound, len(trainers)), UNCONFIRMED)
    for pid in [pid for pid in _best_first(sound, trainers) if pid not in refusals][:MOST_WRITERS]:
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
    """Whether the processes differ in their models, or at one step in the weights that no DDP keeps alike."""
    layouts, steps = {each["layout"] for each in reports}, {each["step"] for each in reports}
    return len(layouts) > 1 or len({(each["step"], each["local"]) for each in reports}) > len(steps)


def _unconfirmed(sound: Mapping[int, Message], trainers: int) -> Iterator[int]:
    """The processes that may hold a shard, for all that their peers show."""
    for pid, report in sound.items():
        if report["local"] is not None and max(report["world_size"], trainers) > 1 and not _peers(pid, sound):
            yield pid


def _peers(pid: int, sound: Mapping[int, Message]) -> list[Message]:
    return [report for other, report in sound.items() if other != pid and report["step"] == sound[pid]["step"]]


def _best_first(sound: Mapping[int, Message], trainers: Mapping[int, Process]) -> list[int]:
    """The order in which to ask the ranks. A step that only some took, they may have taken alone.

    So the one before it is preferred. A rank further behind has stopped training, as under `join()`, and comes last.
    """
    top = max((report["step"] for report in sound.values()), default=0)

    def order(pid: int) -> tuple[int, ...]:
        behind = top - sound[pid]["step"]
        return behind != 1, behind, trainers[pid].rank or 0

    return sorted(sound, key=order)


def _doubts(pid: int, sound: Mapping[int, Message]) -> Iterator[str]:
    own, peers = sound[pid], _peers(pid, sound)
    if any(peer["weights"] != own["weights"] for peer in peers):
        yield "the ranks' weights have drifted apart, and these are one rank's"
    if own["local"] is not None and own["world_size"] > len(peers) + 1:
        yield f"weights outside DDP were compared on only {len(peers) + 1} of {own['world_size']} ranks"


def _write(
    probes: Probes, pid: int, report: Message, path: Path, doubts: list[str], cancelled: Callable[[], bool]
) -> Message:
    """What the rank says of its writing. The renaming is ours, so that one which we gave up on cannot do it later."""
    partial = path.with_name(f"{path.name}.{pid}.partial")
    request = {"do": "write", "path": str(partial), "doubts": doubts}
    try:
        told = _await_rescue(probes, {pid: request}, WRITE_S + report["bytes"] / SLOWEST_BYTES_PER_S, cancelled)[pid]
        if "refused" not in told:
            within(FILE_S, os.replace, partial, path)
        return told
    finally:
        with contextlib.suppress(OSError):
            within(FILE_S, partial.unlink)


def _await(
    probes: Probes, requests: Mapping[int, Message], seconds: float, cancelled: Callable[[], bool] = lambda: False
) -> dict[int, Message]:
    """Each process's last answer. The first request starts the work, and the same one again asks how it is going."""
    ticket, deadline = os.urandom(8), time.monotonic() + seconds
    waiting = {pid: {**request, "ticket": ticket} for pid, request in requests.items()}
    results: dict[int, Message] = dict.fromkeys(requests, _SILENT)
    while waiting and time.monotonic() < deadline and not cancelled():
        answers = probes.ask(waiting, ANSWER_S)
        for pid in list(waiting):
            if (answer := answers.get(pid)) is not None:
                results[pid] = (
                    {"refused": f"the request failed with {answer['failed']}"} if "failed" in answer else answer
                )
            elif pid not in answers:  # one that is merely silent may be too busy with the work to answer
                results[pid] = _SILENT
            if "working" not in results[pid]:
                del waiting[pid]
        time.sleep(POLL_S if waiting else 0)
    return results


def _await_rescue(
    probes: Probes, requests: Mapping[int, Message], seconds: float, cancelled: Callable[[], bool]
) -> dict[int, Message]:
    """Each process's result, or a refusal if it has none in time."""
    answers = _await(probes, {pid: {**each, "ask": "rescue"} for pid, each in requests.items()}, seconds, cancelled)
    if cancelled():
        return {pid: {"refused": "the rescue was called off"} for pid in requests}
    late = f"it did not finish within {seconds:.0f} s"
    return {pid: {"refused": late + told["working"]} if "working" in told else told for pid, told in answers.items()}


def _local(probes: Probes, evidence: Evidence) -> Iterator[Process]:
    """The living processes that report to us. A process on another node may have the same pid, but not the rank."""
    for process in evidence.snapshots[-1].processes if evidence.snapshots else ():
        page = probes.pages.get(process.pid)
        if page and not process.exit and page.notes.get("rank") == (process.rank if process.joined else None):
            yield process


def _name(process: Process) -> str:
    return f"process {process.pid}" if process.rank is None else f"rank {process.rank}"
