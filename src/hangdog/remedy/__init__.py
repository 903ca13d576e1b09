"""Runs inside the job, only when asked for: it heals loaders, saves and loads state, and counts steps across restarts.

Unlike the probe, this changes what the job does. It hooks the optimizers and loaders, sets a handler for TERM at the
first step, and steps in after a fault. Only the hold on launchers loads before the job imports torch.
"""

from __future__ import annotations

from ..probe import hooks


def start(wanted: list[str]) -> None:
    """Install the named remedies (heal, rescue, resume, restart) as soon as the job imports torch."""
    if "heal" in wanted:
        hooks.after_import("torch", _start_healing)
    if "rescue" in wanted or "restart" in wanted:
        hooks.after_import("torch", _start_counting)
    if "rescue" in wanted:
        from . import launcher_hold

        launcher_hold.install()
        hooks.after_import("torch", _start_saving)
    if "resume" in wanted:
        hooks.after_import("torch", _start_resuming)


def resume_loop(objects: dict[str, object]) -> int:
    """Do the work of `hangdog.resume()`: load the newest state into these objects, and return the steps finished."""
    from .state import entry

    return entry.resume(objects)


def _start_healing(_torch: object) -> None:
    from .heal import loaders

    loaders.install()


def _start_counting(_torch: object) -> None:
    from .state.tracking import starting_step

    starting_step.install()


def _start_saving(_torch: object) -> None:
    from .state import entry

    entry.install_saving()


def _start_resuming(_torch: object) -> None:
    from .state import entry

    entry.install_resuming()
