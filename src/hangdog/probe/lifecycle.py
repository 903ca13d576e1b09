"""Sets the probe up at start, again in each forked child, and marks an orderly end."""

from __future__ import annotations

import _thread
import atexit
import os
import sys
import time

from . import (
    distributed,
    dumps,
    errors,
    family,
    forks,
    hooks,
    line_counts,
    look,
    page,
    plugins,
    polling,
    progress,
    server,
    stacks,
    taps,
    timers,
    weights,
    wire,
)

_folder = ""


def start(folder: str, has_remedies: bool) -> bool:
    """Start monitoring this process. Return False if that has begun already, or the supervisor of `folder` is gone."""
    global _folder
    if _folder or not server.supervisor_lives(os.path.join(folder, wire.SUPERVISOR)):
        return False
    _folder = folder
    server.stack_bytes = server.STACK_FOR_REMEDIES if has_remedies else server.STACK_FOR_READING
    os.register_at_fork(
        before=lambda: hooks.quietly(forks.before_fork), after_in_child=lambda: hooks.quietly(_in_child)
    )
    atexit.register(hooks.quietly, _at_exit)
    _open_files()
    hooks.quietly(server.start, _file(wire.SOCKET))
    for module in (server, dumps, errors, family, progress, weights, distributed, timers, polling, plugins, taps):
        hooks.quietly(module.install)
    return True


def _file(suffix: str) -> str:
    return os.path.join(_folder, f"{os.getpid()}{suffix}")


def _open_files() -> None:
    look.main_ident = _thread.get_ident()
    hooks.quietly(page.create, _file(wire.PAGE))  # on a full disk we can still answer questions
    script = os.path.basename(sys.argv[0]) if getattr(sys, "argv", None) else ""
    page.notes.update({"version": wire.VERSION, "parent": os.getppid(), "script": stacks.text(script)})
    hooks.quietly(_note_launch_variables)
    hooks.quietly(dumps.point_at, page.usable_file())


def _note_launch_variables() -> None:
    values = {name: os.environ.get(name, "") for name in wire.LAUNCH_VARIABLES}
    page.note(environment={name: int(value) for name, value in values.items() if value.isdecimal()})


def _in_child() -> None:
    for forget in (page.detach, lambda: dumps.point_at(None), server.detach, family.forget, progress.forget):
        hooks.quietly(forget)
    hooks.quietly(weights.forget)
    record = forks.take_record()
    if forks.runs_a_command() or not server.supervisor_lives(os.path.join(_folder, wire.SUPERVISOR)):
        return
    page.notes["fork"] = record
    _open_files()
    if not hooks.quietly(forks.may_exec):
        server.start(_file(wire.SOCKET))


def _at_exit() -> None:
    server.stop()
    errors.record_uncaught()
    page.note(ended=time.time())
    hooks.quietly(weights.note_at_exit)
    hooks.quietly(line_counts.note_at_exit)
    hooks.quietly(distributed.write_last_answer)
