"""Describes a failure of a loader's workers, and tells the supervisor what was done about it."""

from __future__ import annotations

import signal
import time
from collections.abc import Iterable
from typing import Any

from ...probe import hooks, page, stacks

NOTES_KEPT = 32


class Fault(Exception):
    """One failure of a DataLoader's workers, dead or stuck, with the reply that the supervisor gets about it."""

    def __init__(self, text: str, worker_ids: list[int], dead: Iterable[int] = (), lost: Iterable[int] = ()) -> None:
        super().__init__(text)
        self.worker_ids = worker_ids  # of the workers that are to blame
        self.dead = list(dead)  # pids
        self.lost = set(lost)  # pids of living workers that will not finish their fetch, and may be killed in it
        self.began = time.monotonic()
        self.answer = {"working": f"{text}. Its workers will be replaced once those that are at work have finished."}

    @classmethod
    def of_deaths(cls, workers: list[Any], worker_ids: list[int]) -> Fault:
        endings = [
            f"worker {worker_id} (pid {workers[worker_id].pid}) {_ending(workers[worker_id].exitcode)}"
            for worker_id in worker_ids
        ]
        return cls(
            f"DataLoader {' and '.join(endings)}", worker_ids, dead=[workers[worker_id].pid for worker_id in worker_ids]
        )

    def refusal(self, reason: str) -> str:
        return f"{self}, and is not healed: {reason}."


def record(done: bool, text: str, dead: list[int]) -> None:
    """Record for the supervisor that a DataLoader's failed workers were replaced (`done`), or why they were not."""
    note = {"kind": "heal", "done": done, "text": stacks.text(text), "time": time.time(), "stack": stacks.here()}
    hooks.quietly(page.append, "remedies", {**note, "dead": dead}, NOTES_KEPT)


def _ending(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    names = {each.value: each.name for each in signal.Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')}"
