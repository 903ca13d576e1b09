"""Keeps the optimizers from beginning an update while the state is being saved.

It stays shut only for as long as the supervisor keeps asking, so one that has died cannot hold the job.
"""

from __future__ import annotations

import time
from collections.abc import Callable

LEASE_S = 60.0
POLL_S = 0.01

shut_until = 0.0  # 0: it is open
lets_through: Callable[[], bool] = bool  # an update that this rank needs in order to catch up
on_lapse: Callable[[], None] = lambda: None  # noqa: E731


def shut() -> None:
    global shut_until
    shut_until = time.monotonic() + LEASE_S


def reopen() -> None:
    global shut_until, lets_through
    shut_until, lets_through = 0.0, bool


def wait(to_update: bool = True) -> None:
    while shut_until and not (to_update and lets_through()):
        if time.monotonic() > shut_until > 0:
            reopen()
            on_lapse()
        time.sleep(POLL_S)
