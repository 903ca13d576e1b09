"""Judges how the trainings of an attempt have ended, from the notes of their processes and not the job's exit status.

A command exits with 0 when its trainer has crashed behind `| tee`, or has stopped at its own time limit.
"""

from collections.abc import Iterable
from typing import NamedTuple

from ...collect.probe_client.probes import Page, Probes


class TrainingEndings(NamedTuple):
    """Which of the job's training loops ran to their last step, by number, and whether a training process crashed."""

    finished: frozenset[int] = frozenset()
    unfinished: frozenset[int] = frozenset()
    has_crashed: bool = False


def judge(trainers: Iterable[Page], probes: Probes) -> TrainingEndings:
    """Return which training loops these processes finished, and if one crashed. Each rank's last process counts."""
    is_finished, latest = {}, {}
    for page in trainers:
        rank = page.notes.get("rank")
        latest[rank] = page
        for number, has_run_out in page.notes.get("trainings", {}).items():
            # A child of multiprocessing runs its exit hooks before its exception shows, so its exit code counts too.
            is_finished[number, rank] = (
                has_run_out and page.notes.get("ending") == "clean" and not page.notes.get("code")
            )
    unfinished = frozenset(number for (number, _), done in is_finished.items() if not done)
    finished = frozenset(number for number, _ in is_finished) - unfinished
    return TrainingEndings(finished, unfinished, any(_has_crashed(page, probes) for page in latest.values()))


def _has_crashed(page: Page, probes: Probes) -> bool:
    """Return whether a trainer failed with no Python parent to deal with that, as the driver of a sweep would."""
    parent = next((each for each in probes.departed if each.pid == page.notes.get("parent")), None)
    parent_raised = bool(parent and any(error["kind"] == "uncaught" for error in parent.notes.get("errors", ())))
    if page.notes.get("ending") == "failed":
        return parent_raised or "rank" in page.notes or not probes.has_seen(page.notes.get("parent", 0))
    # A pool or a cluster manager kills its workers when their work is done, but a shell does not.
    was_killed = bool(page.gone_at) and not page.notes.get("ending")
    return was_killed and (parent_raised or bool(page.notes.get("started_by_shell")))
