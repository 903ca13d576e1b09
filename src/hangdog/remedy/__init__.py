"""Runs inside the job, only when asked for: heals its loaders, rescues its state, and counts steps across restarts.

Unlike the probe, this changes what the job does, but only after a fault. Nothing loads until the job imports torch.
"""

from __future__ import annotations

from ..probe import hooks, page

SAYINGS_KEPT = 8


def start(wanted: list[str]) -> None:
    if "heal" in wanted:
        hooks.after_import("torch", _start_healing)
    if "rescue" in wanted or "restart" in wanted:
        hooks.after_import("torch", _start_counting)
    if "rescue" in wanted:
        hooks.after_import("torch", _start_rescuing)
    if "resume" in wanted:
        hooks.after_import("torch", _start_resuming)


def say(text: str) -> None:
    """Have the supervisor tell the user, once for all ranks."""
    page.append("said", text, SAYINGS_KEPT)


def resume_loop(objects: dict[str, object]) -> int:
    from .state import entry

    return entry.resume(objects)


def _start_healing(_torch: object) -> None:
    from .heal import loaders

    loaders.install()


def _start_counting(_torch: object) -> None:
    from .state.tracking import starting_step

    starting_step.install()


def _start_rescuing(_torch: object) -> None:
    from .state.save import export
    from .state.tracking import exit_hold, job_checkpoints, steps

    steps.install()
    job_checkpoints.install()
    export.install()
    exit_hold.install()


def _start_resuming(_torch: object) -> None:
    from .state import entry

    entry.install()
