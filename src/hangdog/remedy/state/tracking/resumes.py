"""Reports a resume to the supervisor, with each way in which the job differs from the run that it continues.

A difference is either only told, or it ends the job. For that the process suspends itself, and the supervisor kills
every rank. An exception would not do: the job's `except` or `finally` could answer it by overwriting a checkpoint.

A difference is a clause for the user, such as "the loader has another length". It never holds a variable's value.
"""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import time
from typing import Any, NoReturn

from ....probe import hooks, lifecycle, page, server, wire
from ..store import ALLOW_INEXACT
from ..tensors import replicas
from .identity import agreed, store_key, world_store

RESUMES_KEPT, MOST_DIFFERENCES = 64, 16
CONFIRM_S, POLL_S = 60.0, 0.01
ENDED_BY_US = 124
TO_GO_ON = "To go on in spite of that, add --allow-inexact."
AFRESH_OR_ON = (
    "To begin afresh, run `hangdog run --dir OTHER ...`. "
    "To go on from the saved state all the same, run `hangdog run --allow-inexact ...`."
)

_expected: tuple[list[str], list[str]] | None = None


def expect(grave: list[str], told: list[str]) -> None:
    """Note how a training that has just begun differs from its earlier attempt, in case it goes on from that."""
    global _expected
    _expected = grave, told


def excuse(beginnings: tuple[str, ...]) -> None:
    """Only tell those of the expected differences that begin with one of these texts, and do not end the job."""
    if _expected:
        grave, told = _expected
        excused = [each for each in grave if each.startswith(beginnings)]
        expect([each for each in grave if each not in excused], [*told, *excused])


def is_expected() -> bool:
    """Return whether a training has begun, and no resume of it has been reported."""
    return _expected is not None


def begin(step: int) -> None:
    """Report that a training goes on after this step. The differences that follow are this resume's."""
    global _expected
    (grave, told), _expected = _expected or ([], []), None
    earlier, own = page.notes.get("resumes", []), os.urandom(6).hex()
    name = hooks.attempt(agreed, f"resume/{len(earlier)}/{step}", own) or own
    page.note(resumes=[*earlier, {"id": name, "step": step, "time": time.time(), "differences": []}][-RESUMES_KEPT:])
    tell(*told)
    stop(*grave, advice=AFRESH_OR_ON)


def tell(*differences: str) -> None:
    """Report differences that leave the resume inexact and let the job go on, such as other random draws."""
    if differences:
        resume = _latest()
        known = list(dict.fromkeys([*resume["differences"], *differences]))[:MOST_DIFFERENCES]
        if known != resume["differences"]:
            resume["differences"] = known
            page.note()


def stop(*differences: str, advice: str = "") -> None:
    """Report differences that would change what is learnt or kept, and end the job on every rank, saving nothing.

    This returns only if there are none, or under `--allow-inexact`. `advice` says what to do, in whole sentences.
    """
    if differences and not allows_inexact():
        latest = _latest()
        latest.update(differences=[*differences, *latest["differences"]][:MOST_DIFFERENCES], stopped=True)
        halt(f"The resume after step {latest['step']} would not be exact: {differences[0]}. {advice or TO_GO_ON}")
    tell(*differences)


def allows_inexact() -> bool:
    """Return whether the user has given `--allow-inexact`."""
    return os.environ.get(ALLOW_INEXACT, "").lower() in ("1", "true", "yes", "on")


def confirm() -> None:
    """Wait until every rank has made its checks without calling `stop`. All ranks call this at the same point.

    Without it, a rank that has found nothing could update and save before the supervisor ends it.
    """
    if (world := replicas.rank_and_world()[1]) > 1:
        hooks.attempt(_await_all_ranks, world)


def halt(reason: str) -> NoReturn:
    """Have the supervisor print the reason and kill the job, without running any more of the job's code."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    try:
        page.note(halted=reason)
        if server.supervisor_lives(os.path.join(lifecycle._folder, wire.SUPERVISOR)):
            os.kill(os.getpid(), signal.SIGSTOP)
        else:
            os.write(2, f"hangdog: {reason}\n".encode(errors="replace"))
    finally:
        os._exit(ENDED_BY_US)


def _latest() -> dict[str, Any]:
    if not page.notes.get("resumes"):
        begin(0)
    return page.notes["resumes"][-1]


def _await_all_ranks(world: int) -> None:
    resume = _latest()
    resume["confirmed"] = count = resume.get("confirmed", 0) + 1
    key, deadline = store_key(f"{resume['id']}/confirm-{count}"), time.monotonic() + CONFIRM_S
    arrived = world_store().add(key, 1)
    while arrived < world and time.monotonic() < deadline:
        time.sleep(POLL_S * (1 + world / 64))
        arrived = world_store().add(key, 0)
