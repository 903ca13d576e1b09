"""Keeps the optimizers from beginning an update while the state is being saved.

The barrier stays closed only for as long as the supervisor keeps asking, so one that has died cannot hold the job.
"""

from __future__ import annotations

import time
from collections.abc import Callable

LEASE_S = 60.0
POLL_S = 0.01

closed_until = 0.0  # 0: it is open
may_catch_up: Callable[[], bool] | None = None  # tells whether this rank needs an update to be level with the others
on_expiry: Callable[[], None] = lambda: None  # noqa: E731


def close() -> None:
    global closed_until
    closed_until = time.monotonic() + LEASE_S


def reopen() -> None:
    global closed_until, may_catch_up
    closed_until, may_catch_up = 0.0, None


def wait(to_update: bool = True) -> None:
    while closed_until and not (to_update and (is_behind := may_catch_up) and is_behind()):
        if time.monotonic() > closed_until > 0:
            reopen()
            on_expiry()
        time.sleep(POLL_S)
