"""Notes where a rank calls `sys.exit`, since it has no stack any more when the others miss it."""

from __future__ import annotations

import _thread
import os
import sys

from . import hooks, page, stacks, wire

_is_installed = False


def install() -> None:
    """Watch `sys.exit`, `exit` and `quit`. Python clears a SystemExit before any exit handler could read it."""
    global _is_installed
    if not _is_installed:
        _is_installed = True
        hooks.observe(sys, "exit", _exits)
        if site := sys.modules.get("_sitebuiltins"):
            hooks.observe(site.Quitter, "__call__", _exits)


def _exits(*_: object) -> None:
    if "rank" in page.notes and _thread.get_native_id() == os.getpid():
        page.note(exit_call=(page.counters[wire.STEPS], stacks.here()))
