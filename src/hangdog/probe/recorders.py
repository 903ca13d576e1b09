"""Finds each backend of each process group, and dumps the Flight Recorder that it writes to.

| torch      | NCCL                                  | Gloo and others                         |
| 2.2, 2.3   | `_dump_nccl_trace()`                  | none                                    |
| 2.4 on     | `_dump_nccl_trace(True, frames, ...)` | Gloo from 2.8: `_dump_fr_trace(...)`    |
| 2.14 on    | `nccl2` is one of the others          | `_dump_fr_trace(..., backend=its name)` |

A backend is asked for its own name, since what a job calls "nccl" is `nccl2` from 2.15. A dump holds the GIL, and the
older NCCL's queries the events of unfinished operations, so one is taken only of a job that is quiet.

`hangdog doctor` runs this file by its path, so it imports nothing of ours.
"""

from __future__ import annotations

import _thread
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

C10D = "torch.distributed.distributed_c10d"
SIZE_VARIABLES = ("TORCH_NCCL_TRACE_BUFFER_SIZE", "TORCH_FR_BUFFER_SIZE")  # the old name and the new
RECORDER_ON_SINCE = (2, 13)  # the oldest in which we have seen it on by default
BLOCKING_VARIABLES = ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")

_waits_block = False


def version() -> tuple[int, ...]:
    return tuple(int(part) for part in sys.modules["torch"].__version__.split(".")[:2])


def note_settings() -> None:
    """Remember whether NCCL's blocking wait is set in the environment now, since the job may change that later."""
    global _waits_block
    _waits_block |= any(os.environ.get(name, "")[:1].lower() in ("1", "y", "t") for name in BLOCKING_VARIABLES)


def describe(dump: bool = False, frames: bool = False) -> dict[str, Any]:
    """Describe every process group and its backends. With `dump`, add each backend's Flight Recorder."""
    world = sys.modules[C10D]._world
    groups = [_group(group, str(name), world) for group, name in list(world.pg_names.items())]
    if not dump:
        return {"groups": groups}
    names = {backend["name"] for group in groups for backend in group["backends"]}
    recorders = _without_lazy_imports(lambda: {name: _recorder(name, frames) for name in names})
    return {"groups": groups, "recorders": recorders, "torch": version()}


def _without_lazy_imports(action: Callable[[], Any]) -> Any:
    """Run `action` while torch's lazy submodules are hidden from this thread alone.

    To name frames, a dump asks whether `torch._inductor` exists, and that would import it into the job: seconds of
    work, under the job's import locks.
    """
    names, ours = vars(sys.modules["torch"]), _thread.get_ident()
    if (lazy := names.get("__getattr__")) is None:
        return action()

    def for_other_threads(name: str) -> Any:
        if name == "_inductor" and _thread.get_ident() == ours:
            raise AttributeError(name)
        return lazy(name)

    names["__getattr__"] = for_other_threads
    try:
        return action()
    finally:
        if names["__getattr__"] is for_other_threads:
            names["__getattr__"] = lazy


def _group(group: Any, name: str, world: Any) -> dict[str, Any]:
    devices = sorted(group._device_types, key=lambda device: device.type != "cpu")
    backends: dict[str, Any] = {}
    for device in devices:
        backend = group._get_backend(device)
        backends.setdefault(str(_or_none(backend.name) or world.pg_map[group][0]), backend)
    backends = backends or {str(world.pg_map[group][0]): group}  # a group written in Python is its own backend
    return {
        "name": name,
        "ranks": [int(rank) for rank in world.pg_group_ranks.get(group, ())],
        "backends": [_backend(*pair) for pair in backends.items()],  # the CPU's comes first
    }


def _backend(name: str, backend: Any) -> dict[str, Any]:
    return {
        "name": name,
        "timeout_s": _or_none(lambda: float(backend.options._timeout.total_seconds())),
        # Sends and receives may be included: it shows use and progress, and is not comparable between ranks.
        "count": _or_none(lambda: int(backend._get_sequence_number_for_group())),
        "uid": _or_none(lambda: int(backend.uid)),
    }


def _recorder(backend: str, frames: bool) -> bytes | str:
    """Return a backend's Flight Recorder, still pickled to spare the job, or a reason why it cannot be read."""
    sizes = [os.environ[name] for name in reversed(SIZE_VARIABLES) if os.environ.get(name)]
    if sizes[:1] == ["0"]:
        return "its size is set to 0"
    note_settings()
    if backend == "nccl" and _waits_block:
        # No watchdog retires its entries then, so a dump would query events that were reused, or freed.
        return "it is not safe to read under TORCH_NCCL_BLOCKING_WAIT"
    native = sys.modules["torch"]._C._distributed_c10d
    try:
        if backend == "nccl":
            return bytes(native._dump_nccl_trace(*((True, frames, False) if version() >= (2, 4) else ())))
        if backend == "gloo":
            return bytes(native._dump_fr_trace(True, frames, False))
        if backend == "xccl":
            return bytes(native._dump_xccl_trace(True, frames, False))
        return bytes(native._dump_fr_trace(True, frames, False, backend))
    except (AttributeError, TypeError):
        return "this torch has none that hangdog can read"
    except Exception as error:  # such as a CUDA error, in the query of an event
        return f"its dump failed with {type(error).__name__}"


def _or_none(read: Callable[[], Any]) -> Any:
    try:
        return read()
    except Exception:  # a backend need not implement any of these
        return None
