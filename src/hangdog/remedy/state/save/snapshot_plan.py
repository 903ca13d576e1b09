"""Chooses at which steps a training takes a snapshot, and which of those go to the run's folder. It does no I/O.

Each interval is a power of two, so a new plan mostly keeps the steps of the last one.
"""

from __future__ import annotations

import math
from typing import NamedTuple

SNAPSHOT_SHARE, COPY_SHARE = 0.01, 0.1  # of the time, at most
LEAST_S, LEAST_COPY_S, LEAST_ASKED_COPY_S = 30.0, 60.0, 1.0
MEMORY_BYTES_PER_S, DISK_BYTES_PER_S = 1e9, 2e8  # until a snapshot and a copy have been timed


class Costs(NamedTuple):
    """Holds the seconds that one snapshot holds up a step, and that one copy takes in the background."""

    pause_s: float
    copy_s: float

    @property
    def snapshot_every_s(self) -> float:
        return max(LEAST_S, self.pause_s / SNAPSHOT_SHARE)

    def copy_every_s(self, is_urgent: bool) -> float:
        """`is_urgent` means that the user has asked for snapshots of a job on several nodes."""
        return max(LEAST_ASKED_COPY_S if is_urgent else LEAST_COPY_S, self.copy_s / COPY_SHARE)


class Plan(NamedTuple):
    """Holds the steps between snapshots, and between those that are copied. 0 stands for never."""

    every: int = 0
    copied_every: int = 0


def choose(asked: int | None, step_s: float, costs: Costs, *, most: float = math.inf, is_urgent: bool = False) -> Plan:
    """Return the plan for steps that take `step_s`. Unless the user has `asked` for an interval, it is at `most`."""
    every = asked or int(min(most, _power_of_two(costs.snapshot_every_s / step_s)))
    return Plan(every, every * _power_of_two(costs.copy_every_s(is_urgent) / (every * step_s)))


def _power_of_two(number: float) -> int:
    return 1 << max(0, int(number).bit_length() - 1)
