"""Asks the job's processes to heal their DataLoaders. The work is done inside them, by `remedy.heal`."""

import os
import time
from collections.abc import Iterator, Mapping

from ...collect.probe_client.probes import Message, Probes
from ...collect.secrets import scrub
from ...diagnose import stuck_threads
from ...model.evidence import Evidence
from ...model.processes import Process
from ...model.report import Action
from ...model.threads import Fetch
from ...probe import wire

ANSWER_S = 5.0
POLL_S = 0.05

_SILENT = {"refused": "it does not answer"}


def heal(probes: Probes, evidence: Evidence) -> list[Action]:
    """Ask each process that waits on a DataLoader to replace its workers, and return what each did or why not.

    An action is `done` if the workers are replaced, or are about to be. Only workers that can never move, or that have
    been left suspended until the stall limit, are killed in a fetch.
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
    """Return whether the process has a DataLoader with worker processes, whether or not it now waits for a batch."""
    return bool(process.progress and any(loader.workers for loader in process.progress.loaders))


def _heal_request(process: Process, evidence: Evidence, stuck: set[tuple[str, int]]) -> wire.Request:
    node = process.node
    children = [p.main for p in evidence.snapshots[-1].processes if (p.node, p.parent) == (node, process.pid)]
    return {
        "ask": "heal",
        "waits": [(fetch.workers, fetch.batch, (node, tid) in stuck) for tid, fetch in _fetches(process)],
        "never_moving": [main.tid for main in children if main and (node, main.tid) in stuck],
        "suspended": [main.tid for main in children if main and main.state == "T" and evidence.overdue],
    }


def _await(probes: Probes, requests: Mapping[int, wire.Request], seconds: float) -> dict[int, Message]:
    """Send each pid its request, repeat that until the work is done or `seconds` pass, and return the last answers."""
    ticket, deadline = os.urandom(8), time.monotonic() + seconds
    waiting: dict[int, wire.Request] = {pid: {**request, "ticket": ticket} for pid, request in requests.items()}
    results: dict[int, Message] = dict.fromkeys(requests, _SILENT)
    while waiting and time.monotonic() < deadline:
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


def _local(probes: Probes, evidence: Evidence) -> Iterator[Process]:
    """Yield the snapshot's living processes that are on this node, matched by both pid and rank, as pids repeat."""
    for process in evidence.snapshots[-1].processes if evidence.snapshots else ():
        page = probes.pages.get(process.pid)
        if page and not process.exit and page.notes.get("rank") == (process.rank if process.joined else None):
            yield process


def _name(process: Process) -> str:
    return f"process {process.pid}" if process.rank is None else f"rank {process.rank}"
