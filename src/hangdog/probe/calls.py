"""Describes the call that a thread is in: the native function, the shapes of its operands, and a dataset's index.

No value leaves the process but that index and the path of a lock file, which the supervisor does not store.
"""

from __future__ import annotations

import sys
from time import sleep

from . import cuda, hooks, look, stacks, subjects, wire
from .objects import BuiltinFunction, attribute, descriptor, is_a, resolve

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

SAMPLES, BETWEEN_SAMPLES_S = 16, 0.01
MOST_OPERANDS = 4
_RECEIVES, _SENDS = ("recv", "recv_into", "read"), ("send", "sendall", "write")
_FETCHER = "torch.utils.data._utils.fetch"


def describe(request: wire.Request) -> dict[str, Any]:
    """Return what is known of the call that each of the requested threads is in, keyed by thread ident."""
    wanted = request["threads"]
    found = {ident: _call(frame, wanted[ident]) for ident, frame in look.frames().items() if ident in wanted}
    running = [ident for ident in found if wanted[ident]["running"]]
    watches_main = look.main_ident in running and hooks.attempt(cuda.away_s) is not None
    for _ in range(SAMPLES if running else 0):
        sleep(BETWEEN_SAMPLES_S)
        for ident, stack in _stacks_of(running).items():
            found[ident]["visited"].append(stack)
    if watches_main:
        found[look.main_ident]["in_one_call"] = cuda.away_s() > 0
    return {"threads": found}


def _stacks_of(idents: list[int]) -> dict[int, stacks.Stack]:
    return {ident: stacks.capture(frame) for ident, frame in look.frames().items() if ident in idents}


def _call(frame: FrameType, site: dict[str, Any]) -> dict[str, Any]:
    frames = subjects.with_variables(frame)
    has_stayed = bool(frames) and stacks.place(frames[0][0]) == site["at"]
    return {
        "callee": hooks.attempt(_callee, *frames[0], site["calls"]) if has_stayed else None,
        "operands": hooks.quietly(_operands, frames, site) or [],
        "sample": hooks.quietly(_sample_index, frames),
        "lock_file": hooks.quietly(_lock_file, frames),
        "socket": hooks.quietly(_socket_in_use, *frames[0], site["calls"]) if has_stayed else None,
        "visited": [],
    }


def _callee(frame: FrameType, variables: dict[str, Any], calls: list[Any]) -> tuple[str, int, str] | None:
    """Return the native function that a frame is calling, as a frame in the file of the module that defines it."""
    names = [each[-1][1] if len(each) > 1 else each[0] for each in calls]
    name = cuda.callee(frame) if "dis" in sys.modules or len(names) != 1 else names[0]
    for path in (each for each, own in zip(calls, names) if own == name):
        function = resolve(path, frame, variables)
        owner = resolve(path[:-1], frame, variables) if len(path) > 1 else None
        if type(function) is BuiltinFunction and function.__module__:
            owner = sys.modules.get(function.__module__)
        elif not issubclass(type(owner), type(sys)):
            kinds = [function] if issubclass(type(function), type) else type(owner).__mro__
            kind = next((each for each in kinds if each is function or name in vars(each)), None)
            owner = sys.modules.get(type.__getattribute__(kind, "__module__").partition(".")[0]) if kind else None
        file = attribute(owner, "__file__")
        if type(file) is str and type(function) is not type(_callee):
            return stacks.text(file), 0, name
    return None


def _socket_in_use(frame: FrameType, variables: dict[str, Any], calls: list[Any]) -> tuple[int, bool] | None:
    """Return the descriptor of the socket that a line receives from or sends to, and whether it receives."""
    for path in (each for each in calls if len(each) > 1 and each[-1][1] in (*_RECEIVES, *_SENDS)):
        for owner in (resolve(path[:-1], frame, variables), variables.get("self")):  # the second for an SSLSocket
            if is_a(owner, "_socket", "socket") and (fd := descriptor(owner)) is not None:
                return fd, path[-1][1] in _RECEIVES
    return None


def _operands(frames: subjects.Frames, site: dict[str, Any]) -> list[tuple[str, str]]:
    """Return the text and the shape of each tensor, array or empty collection that the user's line reads."""
    for frame, variables in frames:
        if stacks.place(frame)[::2] == site["own"]:
            shapes = ((text, _shape(resolve(path, frame, variables))) for text, path in site["operands"])
            return [(text, shape) for text, shape in shapes if shape][:MOST_OPERANDS]
    return []


def _shape(value: Any) -> str:
    kind = type(value)
    if any(kind is each for each in (list, tuple, dict, set, range)):
        return "" if len(value) else f"empty {kind.__name__}"
    if is_a(value, "numpy", "ndarray"):
        array = sys.modules["numpy"].ndarray
        element = type(array.dtype.__get__(value)).__name__.removesuffix("DType").lower()
        return f"{kind.__name__} {element}{list(array.shape.__get__(value))}"
    if not is_a(value, "torch", "Tensor"):
        return ""
    # A subclass may run code of its own for any attribute, and a nested tensor has no shape.
    is_plain = kind is sys.modules["torch"].Tensor or kind is sys.modules["torch.nn"].Parameter
    if not is_plain or value.is_nested:
        return str(kind.__name__)
    return f"{kind.__name__} {str(value.dtype).removeprefix('torch.')}{list(value.shape)} on {value.device}"


def _sample_index(frames: subjects.Frames) -> int | None:
    """Return the index with which a DataLoader has called the dataset's `__getitem__`, if it is an integer."""
    is_fetching = False
    for frame, variables in reversed(frames):
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        is_fetching = is_fetching or module == _FETCHER
        if is_fetching and code.co_name == "__getitem__" and code.co_argcount > 1 and not module.startswith("torch."):
            index = variables.get(code.co_varnames[1])
            if is_a(index, "numpy", "integer") and type(index).__module__ == "numpy":
                return int(index)  # type: ignore[arg-type]
            return index if type(index) is int else None
    return None


def _lock_file(frames: subjects.Frames) -> tuple[str, bool] | None:
    """Return the path that `filelock` is trying to lock, and whether that lock is only the file's existence."""
    for frame, variables in frames[:4]:
        path = variables.get("lock_filename")
        if type(path) is str and str(frame.f_globals.get("__name__")).startswith("filelock."):
            return path, is_a(variables.get("self"), "filelock", "SoftFileLock")
    return None
