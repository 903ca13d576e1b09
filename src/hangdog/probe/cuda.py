"""Which GPUs this process uses, and whether its main thread is inside one long native call.

A thread that waits for a GPU spins, so from outside it looks like one that works. Two equal stacks do not tell
them apart either: a loop of short calls gives those too. So we leave the interpreter a pending call, which the
main thread runs before its next instruction. For as long as that has not run, the thread has not come back.

All of it goes through ctypes, if the job has loaded that: torch's own calls would hold the GIL inside the driver.
"""

from __future__ import annotations

import os
import sys
import time

from . import hooks, look, stacks, wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

SIGSET_BYTES = 128
_NAMING = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL", "LOAD_NAME", "LOAD_SUPER_ATTR")

_flag: Any = None  # never freed, as a pending call may point to it
_raised_at = 0.0


def gpus(request: wire.Request) -> dict[str, Any]:
    return {"gpus": hooks.attempt(_with_a_context)}


def _with_a_context() -> list[bytes]:
    """Return the UUIDs of the GPUs on which this process has a CUDA context, without starting the driver."""
    ctypes = sys.modules["ctypes"]
    driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    count, device, flags, active = (ctypes.c_int() for _ in range(4))
    uuid, to, found = ctypes.create_string_buffer(16), ctypes.byref, []
    for ordinal in range(0 if driver.cuDeviceGetCount(to(count)) else count.value):
        failed = driver.cuDeviceGet(to(device), ordinal)
        failed = failed or driver.cuDevicePrimaryCtxGetState(device, to(flags), to(active))
        if not failed and active.value and not driver.cuDeviceGetUuid(uuid, device):
            found.append(uuid.raw)
    return found


def native_call(request: wire.Request) -> dict[str, Any]:
    frame = look.frames()[look.main_ident]
    # The stack first: if the flag is still up afterwards, it is the stack of that same call.
    return {"at": stacks.place(frame), "name": hooks.quietly(callee, frame) or "", "seconds": away_s()}


def away_s() -> float:
    """Return for how long the main thread is known to have run no Python. That is 0 at the first call."""
    global _flag, _raised_at
    ctypes = sys.modules["ctypes"]
    if _flag is None:
        _flag = ctypes.create_string_buffer(SIGSET_BYTES)
    if _flag[0] != b"\0":
        return time.monotonic() - _raised_at
    # sigemptyset has the signature of a pending call, clears the flag, and runs no Python.
    process = ctypes.PyDLL(None)
    _flag[0], _raised_at = b"\1", time.monotonic()
    if process.Py_AddPendingCall(process.sigemptyset, _flag):
        _flag[0] = b"\0"
    return 0.0


def callee(frame: FrameType) -> str:
    """Return the name of what the frame is calling: `item` for `f(x.item())` in the inner call, `bool` for `if x:`."""
    dis = sys.modules["dis"]
    code = [each for each in dis.get_instructions(frame.f_code) if each.offset <= frame.f_lasti]
    call = code.pop()
    if call.opname == "TO_BOOL" or ("JUMP" in call.opname and call.opname.endswith(("_TRUE", "_FALSE"))):
        return "bool"
    if call.opname not in ("CALL", "PRECALL", "CALL_KW", "CALL_METHOD", "CALL_FUNCTION", "CALL_FUNCTION_KW"):
        return ""
    if call.opname == "CALL" and code[-1].opname == "PRECALL":
        code.pop()
    arguments = call.arg + 1 if call.opname.endswith("_KW") else call.arg
    while arguments or code[-1].opname in ("KW_NAMES", "PUSH_NULL"):
        each = code.pop()
        if "JUMP" in each.opname:
            return ""
        arguments -= dis.stack_effect(each.opcode, each.arg) if arguments else 0
    loader = code[-1]
    return str(loader.argval) if loader.opname in _NAMING else ""
