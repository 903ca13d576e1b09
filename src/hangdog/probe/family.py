"""Notes where threads and child processes were started, and how the children ended."""

from __future__ import annotations

import sys
import time

from . import hooks, page, stacks, wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

THREADS_KEPT = 256
CHILDREN_KEPT = 512
EXITS_KEPT = 32

threads: dict[int, dict[str, Any]] = {}  # by the kernel's thread id, oldest first
children: dict[int, Any] = {}  # pid: where it was started
prepared: dict[int, None] = {}  # the children that ran a `preexec_fn`, which may have set an alarm
_signalled: dict[int, None] = {}


def install() -> None:
    hooks.after_import(
        "threading", lambda module: hooks.observe(module.Thread, "start", _thread_starts, _thread_started)
    )
    hooks.after_import("subprocess", _watch_subprocess)
    for package in ("multiprocessing", "multiprocess"):
        hooks.after_import(f"{package}.process", _watch_multiprocessing)
        hooks.after_import(f"{package}.popen_fork", _watch_popen)
        hooks.after_import(f"{package}.popen_forkserver", _watch_popen)


def forget() -> None:
    """Clear the records of threads and child processes that a forked child has inherited from its parent."""
    for table in (threads, children, prepared, _signalled, _targets):
        table.clear()


def _remember(table: dict[int, Any], key: int, value: Any, keep: int) -> None:
    """Add an entry, and drop the oldest if there are more than `keep`."""
    table.pop(key, None)
    table[key] = value
    if len(table) > keep:
        table.pop(next(iter(table)), None)


_targets: dict[int, Any] = {}  # read before the thread runs, because it deletes its target when done


def _thread_starts(thread: Any) -> None:
    code = getattr(vars(thread).get("_target") or type(thread).run, "__code__", None)
    entry = [(stacks.text(code.co_filename), code.co_firstlineno, stacks.text(code.co_name))] if code else []
    _remember(_targets, id(thread), entry, THREADS_KEPT)


def _thread_started(_: None, thread: Any) -> None:
    record = {
        "name": stacks.text(thread.name),
        "ident": thread.ident,
        "stack": _targets.pop(id(thread), []),
        "origin": stacks.here(),
    }
    _remember(threads, thread.native_id, record, THREADS_KEPT)


def _child_started(_: None, child: Any, *_rest: object) -> None:
    _remember(children, child.pid, stacks.here(), CHILDREN_KEPT)


def _program_started(
    _: None, child: Any, _args: object, _executable: object, preexec_fn: object, *_rest: object
) -> None:
    _child_started(None, child)
    if preexec_fn is not None:
        _remember(prepared, child.pid, None, CHILDREN_KEPT)


def _child_signalled(child: Any, *_rest: object) -> None:
    _remember(_signalled, child.pid, None, CHILDREN_KEPT)


def _child_polled(_: object, child: Any, *_rest: object) -> None:
    """Record a child process's exit code for the supervisor, the first time that its parent learns of it."""
    if child.returncode is None:
        return
    origin = children.pop(child.pid, None)
    if origin is not None and (child.returncode or hasattr(child, "sentinel")):  # a command's success is no news
        ending = {"code": int(child.returncode), "time": time.time(), "asked": child.pid in _signalled}
        page.append("exits", {"pid": child.pid, "origin": origin, "exit": ending}, EXITS_KEPT)


def _watch_subprocess(module: Any) -> None:
    hooks.observe(module.Popen, "_execute_child", after=_program_started)
    hooks.observe(module.Popen, "_handle_exitstatus", after=_child_polled)
    hooks.observe(module.Popen, "send_signal", _child_signalled)


def _watch_popen(module: Any) -> None:
    hooks.observe(module.Popen, "poll", after=_child_polled)
    if "_send_signal" in vars(module.Popen):
        hooks.observe(module.Popen, "_send_signal", _child_signalled)


def _begins(process: Any, *_rest: object) -> None:
    page.note(parent=process._parent_pid, multiprocessing=True)
    spawn = sys.modules.get("torch.multiprocessing.spawn")
    if spawn and vars(process).get("_target") is spawn._wrap:
        page.note(environment={**page.notes.get("environment", {}), wire.SPAWN_INDEX: int(process._args[1])})


def _watch_multiprocessing(module: Any) -> None:
    hooks.observe(module.BaseProcess, "start", after=_child_started)
    hooks.observe(
        module.BaseProcess,
        "_bootstrap",
        _begins,
        lambda code, *_: page.note(ended=time.time(), code=int(code)),  # it leaves by os._exit, without atexit
    )
