"""A failure of a loader's workers, and the note that the supervisor gets of what was done about it."""

from __future__ import annotations

import signal
import time
from collections.abc import Iterable
from typing import Any

from ...probe import hooks, page, stacks

NOTES_KEPT = 32


class Fault(Exception):
    def __init__(self, text: str, places: list[int], dead: Iterable[int] = (), lost: Iterable[int] = ()) -> None:
        super().__init__(text)
        self.places = places  # in the pool, of the workers that are to blame
        self.dead = list(dead)  # pids
        self.lost = set(lost)  # pids of living workers that will not finish their fetch, and may be killed in it
        self.began = time.monotonic()
        self.answer = {"working": f"{text}. Its workers will be replaced once those that are at work have finished."}

    @classmethod
    def of_deaths(cls, workers: list[Any], places: list[int]) -> Fault:
        endings = [f"worker {place} (pid {workers[place].pid}) {_ending(workers[place].exitcode)}" for place in places]
        return cls(f"DataLoader {' and '.join(endings)}", places, dead=[workers[place].pid for place in places])

    def refusal(self, reason: str) -> str:
        return f"{self}, and is not healed: {reason}."


def record(done: bool, text: str, dead: list[int]) -> None:
    note = {"kind": "heal", "done": done, "text": stacks.text(text), "time": time.time(), "stack": stacks.here()}
    hooks.quietly(page.append, "remedies", {**note, "dead": dead}, NOTES_KEPT)


def _ending(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    names = {each.value: each.name for each in signal.Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')}"
