"""Holds torch's abort after an NCCL error or time-out until the state is saved.

From torch 2.15 the watchdog ends the process within seconds, but first calls hooks, and ours waits there.

torchrun also tells the watchdog to abort the communicator, which not every release does after the hooks. That releases
the stuck kernels, and the updates that are queued behind them then run on unfinished gradients. So we put back torch's
own default, which only ends the process. A job that wants to outlive its communicator is left as it is.
"""

from __future__ import annotations

import atexit
import os
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from ....probe import hooks, recorders
from ..errors import CannotSave
from . import exit_hold

VARIABLES = ("TORCH_NCCL_ASYNC_ERROR_HANDLING", "NCCL_ASYNC_ERROR_HANDLING")
ABORT_BOTH, ABORT_COMMUNICATOR, ABORT_PROCESS = "1", "2", "3"
HOOK_ID = int.from_bytes(b"hangdog", "big")

_hooked: weakref.WeakSet[Any] = weakref.WeakSet()  # process groups
_holding: list[None] = []  # an item for each thread that waits in our hook, and so has aborted nothing yet
_pid = 0


def install() -> None:
    hooks.after_import(recorders.C10D, _watch_groups)


def _watch_groups(module: Any) -> None:
    if hasattr(module, "_register_process_group"):  # from 2.3
        hooks.observe(module, "_process_group_name", _keep_streams_stuck)
        hooks.observe(module, "_register_process_group", after=_add_hook)


def _mode() -> str | None:
    return next((os.environ[name] for name in VARIABLES if name in os.environ), None)


def _keep_streams_stuck(*_: object) -> None:
    if _mode() == ABORT_BOTH:
        for name in os.environ.keys() & VARIABLES:
            os.putenv(name, ABORT_PROCESS)  # torch reads it as it makes a backend. The job's `os.environ` stays.


def _gpu_backends(groups: list[Any]) -> Iterator[Any]:
    gpu = torch.device("cuda")
    return (group._get_backend(gpu) for group in groups if gpu in group._device_types)


def _with_hooks(groups: list[Any]) -> list[Any]:
    return [each for each in _gpu_backends(groups) if getattr(each, "supports_abort_hooks", False)]


def _add_hook(_result: None, _name: str, group: Any) -> None:
    global _pid
    for backend in _with_hooks([group]):
        backend.register_abort_hook(HOOK_ID, lambda: hooks.quietly(_hold))
        _hooked.add(group)
        if _pid != os.getpid():
            _pid = os.getpid()
            atexit.register(hooks.quietly, _remove_hooks)


def _hold() -> None:
    _holding.append(None)
    try:
        exit_hold.hold_failure()
    finally:
        _holding.pop()


def _remove_hooks() -> None:
    """Take our hooks out, since a backend that outlives the interpreter could neither call nor free them."""
    if _pid == os.getpid():
        exit_hold.await_saving()
        for backend in _with_hooks(list(_hooked)):
            backend.unregister_abort_hook(HOOK_ID)


def check_not_released() -> None:
    """Raise CannotSave if torch has given up on a collective and let the GPU go on past it."""
    if _mode() == ABORT_COMMUNICATOR and not _holding and recorders.C10D in sys.modules:
        backends = _gpu_backends(list(sys.modules[recorders.C10D]._world.pg_names))
        if any(hooks.attempt(lambda backend: int(backend.get_error()), each) for each in backends):
            raise CannotSave(
                f"{VARIABLES[0]}=2 has let the GPU go on past a failed collective, with unfinished gradients"
            )
