"""Holds a process that is about to end, by an exception or by TERM, until the supervisor has had the state saved.

Nothing is saved here, least of all in a signal handler: the process only shows that it waits, and later ends as it
would have. A handler does not run while the main thread is blocked in a collective, so Python is also given a file
in which to note each signal at once. The supervisor reads that file.

Holes: `os._exit`, an abort that is not NCCL's, and a TERM handler that the job sets after its first step are not held.
"""

from __future__ import annotations

import atexit
import ctypes
import multiprocessing.util
import os
import signal
import sys
import threading
import time
from typing import Any, Literal

from ....probe import descriptors, hooks, lifecycle, page, server, wire
from ..store import SIGNALS
from . import steps, training_end, update_barrier

REARM_AFTER_S = 60.0  # the job was expected to end, and has not

_SHELLS = ("sh", "bash", "dash", "zsh", "ksh")
_GET_PARENT_DEATH_SIGNAL = 2  # for prctl
_set_action = ctypes.CDLL(None).signal  # `signal.signal` is for the main thread alone
_set_action.argtypes = ctypes.c_int, ctypes.c_void_p

_armed_pid = _parent = 0
_jobs_handler: Any = signal.SIG_DFL
_signals: descriptors.Owned | None = None
_released_at = 0.0  # 0: endings are held
_term_is_owed = _int_is_owed = _has_failed = _has_left_loop = False


def install() -> None:
    server.handlers["hold"] = _hold_as_asked
    server.handlers["release"] = _release_as_asked
    steps.listeners.append(lambda _: arm())
    update_barrier.on_expiry = _pass_on_term
    os.register_at_fork(after_in_child=lambda: hooks.quietly(_disarm_child))


def arm() -> None:
    """Make this process wait for a checkpoint before it exits by an exception or SIGTERM. Call it after each step, by
    when the job has set its own handlers."""
    global _armed_pid, _parent, _released_at
    if _armed_pid and not (_released_at and time.monotonic() > _released_at + REARM_AFTER_S):
        return
    if not _armed_pid:
        _watch_exits()
    _armed_pid, _parent, _released_at = os.getpid(), os.getppid(), 0.0
    if threading.current_thread() is threading.main_thread():
        _take_term()
        _take_int()
    page.note(armed=True, ending=None, started_by_shell=hooks.attempt(_name_of, _parent) in _SHELLS)


def _name_of(pid: int) -> str:
    with open(f"/proc/{pid}/comm") as file:
        return file.read().strip()


def _watch_exits() -> None:
    hooks.observe(sys, "excepthook", after=_uncaught)
    hooks.observe(sys, "exit", _exiting)
    hooks.observe(os, "_exit", lambda status=0: _note_ending("failed" if status else "interrupted"))
    atexit.register(hooks.quietly, _at_exit)
    multiprocessing.util.Finalize(None, hooks.quietly, (_at_exit,), exitpriority=100)  # a forked rank has no atexit


def _take_term() -> None:
    global _jobs_handler, _signals
    present = signal.getsignal(signal.SIGTERM)
    if present in (None, signal.SIG_IGN):
        return
    if present is not _on_term:
        _jobs_handler = present
    signal.signal(signal.SIGTERM, _on_term)
    if not _signals:
        flags = os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND | os.O_NONBLOCK
        _signals = descriptors.set_aside(os.open(lifecycle._file(SIGNALS), flags, 0o600))
        if (jobs := signal.set_wakeup_fd(_signals.fd, warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(jobs)  # an event loop needs it


def _take_int() -> None:
    """Hold the INT that a rank of torch's `spawn` gets when its launcher dies, as it does by a TERM to the whole job.

    KeyboardInterrupt would stop each rank wherever it is, and shards of different steps make no state.
    """
    ctypes.CDLL(None).prctl(_GET_PARENT_DEATH_SIGNAL, ctypes.byref(number := ctypes.c_int()), 0, 0, 0)
    if number.value == signal.SIGINT and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _on_int)


def _on_int(number: int, frame: Any) -> None:
    global _int_is_owed
    _int_is_owed = bool(hooks.quietly(_is_orphan) and hooks.quietly(_can_hold))
    if not _int_is_owed:
        signal.default_int_handler(number, frame)
    hooks.quietly(_note_ending, "interrupted")
    update_barrier.close()
    hooks.quietly(lambda: page.note(held=page.notes.get("held") or "term"))


def _disarm_child() -> None:
    global _armed_pid, _signals, _term_is_owed, _int_is_owed
    update_barrier.reopen()
    if signal.getsignal(signal.SIGINT) is _on_int:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if signal.getsignal(signal.SIGTERM) is _on_term:
        signal.signal(signal.SIGTERM, _jobs_handler)
    if _signals:
        if (jobs := signal.set_wakeup_fd(-1)) != _signals.fd:
            signal.set_wakeup_fd(jobs)
        _signals.close()
    _armed_pid, _signals, _term_is_owed, _int_is_owed = 0, None, False, False


def _can_hold() -> bool:
    supervisor = os.path.join(lifecycle._folder, wire.SUPERVISOR)
    return _armed_pid == os.getpid() and not _released_at and server.supervisor_lives(supervisor)


def _on_term(number: int, frame: Any) -> None:
    global _term_is_owed
    hooks.quietly(_note_ending, "interrupted")
    if signal.getsignal(number) is _on_term and hooks.quietly(_can_hold):
        _term_is_owed = True
        update_barrier.close()
        hooks.quietly(lambda: page.note(held="term"))
        return
    _term_is_owed = False
    if callable(_jobs_handler):
        update_barrier.reopen()
        _jobs_handler(number, frame)
    elif signal.getsignal(number) is _on_term:  # else the job's later handler has called us, as it would not SIG_DFL
        signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)


def hold_failure() -> None:
    """Ask for the state to be saved, and wait until it is. Call it on a thread that is about to end the job."""
    if _can_hold():
        update_barrier.close()
        page.note(held="failure")
    await_saving()


def await_saving() -> None:
    update_barrier.wait(to_update=False)


def _uncaught(*_: object) -> None:
    if not hasattr(sys, "ps1"):
        _note_ending("failed")
        hold_failure()


def _exiting(status: object = None) -> None:
    global _has_failed, _has_left_loop
    _has_failed, _has_left_loop = bool(status), training_end.is_inside_loop()


def _note_ending(ending: Literal["clean", "interrupted", "failed"]) -> None:
    """Tell the supervisor how this process ends, since a shell script may hide its status. The first call counts."""
    if _armed_pid == os.getpid() and not page.notes.get("ending"):
        page.note(ending=ending)


def _at_exit() -> None:
    while _armed_pid == os.getpid():
        try:
            errors = list(page.notes.get("errors", ()))
            if _has_failed or hasattr(sys, "last_value") or any(each["kind"] == "uncaught" for each in errors):
                _note_ending("failed")
                hold_failure()
            elif _has_left_loop or _is_orphan():
                _note_ending("interrupted")
                hold_failure()
            _note_ending("clean")
            await_saving()
            break
        except KeyboardInterrupt:
            if not _is_orphan():
                raise


def _is_orphan() -> bool:
    """Return whether this process's parent has died.

    torch's `spawn` has the kernel send INT as each thread of the parent dies, and takes that for a clean end.
    """
    try:
        with open(f"/proc/{_parent}/stat", "rb") as stat:
            return os.getppid() != _parent or stat.read().rpartition(b") ")[2][:1] == b"Z"
    except OSError:
        return os.getppid() != _parent


def _hold_as_asked(_request: wire.Request) -> dict[str, Any]:
    update_barrier.close()
    return {}


def _release_as_asked(request: wire.Request) -> dict[str, Any]:
    """Let the job go on after a save, as the supervisor asks.

    `final` means that the job is ending, so nothing more is held. `parked` means that TERM comes next, and that no step
    should come before it.
    """
    has_failed = page.notes.get("held") == "failure" or _int_is_owed
    page.note(held=None)
    if request["final"]:
        _pass_on_term()
    if has_failed or not request["parked"] or signal.getsignal(signal.SIGTERM) is not _on_term:
        update_barrier.reopen()
    return {}


def _pass_on_term() -> None:
    """Let TERM have its usual effect from now on, and send again a signal that was held."""
    global _released_at, _term_is_owed
    _released_at, noted = time.monotonic(), b""
    ours = signal.getsignal(signal.SIGTERM) is _on_term
    page.note(handles_term=ours)
    if ours and not callable(_jobs_handler):
        _set_action(signal.SIGTERM, None)
        noted = os.pread(_signals.fd, 1 << 16, 0) if _signals and _signals.intact() else b""
    if ours and (_term_is_owed or signal.SIGTERM in noted):
        _term_is_owed = False
        os.kill(os.getpid(), signal.SIGTERM)
    if _int_is_owed:
        os.kill(os.getpid(), signal.SIGINT)
