"""Recognises native code by its frames, and knows which libraries' threads do not survive a fork."""

import re

from ..model.base import Frame, Stack
from .base import Code

LAPACK_FIX = (
    "check that its input is finite before the call (`np.isfinite(x).all()`): LAPACK's iterations may never converge "
    "on NaN or inf, and no signal or Python time-out interrupts them."
)
REGEX_FIX = (
    "a pattern with nested or overlapping repeats takes exponential time on some texts: rewrite it, cut the text's "
    "length, or match in a process that can be killed."
)
# What to do in place of starting the child with `spawn`, by package.
AFTER_A_FORK = {
    "tokenizers": "set `TOKENIZERS_PARALLELISM=false`, and see that nothing turns it on",
    "cv2": "call `cv2.setNumThreads(0)` before OpenCV is first used",
    "grpc": "open its channels in the child and none before the fork",
    "numba": "choose a threading layer that is safe to fork (`NUMBA_THREADING_LAYER=forksafe`)",
    "polars": "do not use Polars before the fork",
    "jax": "use no JAX in the child",
    "jaxlib": "use no JAX in the child",
    "tensorflow": "use no TensorFlow before the fork",
}
# What these native calls wait for, which the kernel does not show, and what to do about it.
BLOCKING_CALLS = {
    Code("zmq/", "term", "destroy"): (
        "its ZeroMQ sockets to be closed and their messages sent",
        "close every socket first, with `linger=0` if its peer may be gone.",
    ),
    Code("zmq/"): (
        "a ZeroMQ peer",
        "see whether that peer has started, has the same address and still lives: ZeroMQ tells of none of these. Set "
        "`RCVTIMEO` and `SNDTIMEO`.",
    ),
    Code("sqlite3/"): (
        "a lock on an SQLite database",
        "find the connection that has written and not committed, in this job or with `lslocks`, and commit it first.",
    ),
}

_SYSTEM = re.compile(r"lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+|ffi)[.-]|(lib)?python\d|ld-|\[|$")
_RUST_CRATE, _RUST_NAME = re.compile(r"Cs[^\W_]+_|[Bs][^\W_]{0,2}_(?=[\dA-Z])"), re.compile(r"([1-9]\d?)([A-Za-z_]\w*)")
_SOLVERS = r"[sdcz](?:bd|ge|he|sy|st|hs|la(?:sd|sq|ed|hq|qr))[a-z\d]{1,4}"
_LAPACK = re.compile(rf"(?:scipy_|mkl_lapack_|LAPACKE_)?({_SOLVERS})(?:_|_64_)?")
_ALGEBRA = re.compile(r"blas|lapack|mkl|linalg|libtorch")
_BLAS = ("gemm", "gemv", "ger", "sym", "syr", "hem", "her")
_FINALIZES = re.compile(r"dealloc|gc_collect|finalize_garbage|tp_finalize")
_MATCHES = re.compile(r"\.(search|match|fullmatch|findall|finditer|subn?)\(")
_REGEX = (Code("re/"), Code("re.py"), Code("regex/"))
_WEAK_FINALIZER = Code("weakref.py", "__call__")


def is_system(file: str) -> bool:
    """Return whether a shared object is the C library, the interpreter or the like, through which every call goes."""
    return "/lib-dynload/" in file or _SYSTEM.match(file.rpartition("/")[2]) is not None


def is_telling(frame: Frame) -> bool:
    """Return whether a native frame has a name, and is neither the system's nor part of Cython's way to make a call."""
    return bool(frame.function) and not is_system(frame.file) and not frame.function.startswith("__Pyx_")


def readable(symbol: str) -> str:
    """Return the path in a symbol that Rust has mangled, such as `rayon_core::latch::wait`, and any other as it is."""
    if not symbol.startswith("_RN"):
        return symbol
    names, rest = [], _RUST_CRATE.sub("", symbol)
    while found := _RUST_NAME.search(rest):
        names.append(found[2][: int(found[1])])
        rest = rest[found.start(2) + int(found[1]) :]
    return "::".join(names) or symbol


def lapack_routine(native: Stack) -> str | None:
    """Return the outermost LAPACK routine among native frames, such as `dgesdd`, or None."""
    found = (_LAPACK.fullmatch(frame.function) for frame in reversed(native) if _ALGEBRA.search(frame.file))
    return next((each[1] for each in found if each and not each[1][1:].startswith(_BLAS)), None)


def matches_a_pattern(frames: Stack, line: str) -> bool:
    """Return whether a native call is a regular expression's, by its frames or else by the line that made it."""
    return any(frame.function.startswith("sre_") or any(frame in code for code in _REGEX) for frame in frames) or bool(
        _MATCHES.search(line)
    )


def spins(native: Stack) -> bool:
    """Return whether a running thread only gives way to another, as the wait of a native pool does."""
    return any(frame.function.endswith("sched_yield") for frame in native[:2])


def finalizer(stack: Stack, native: Stack) -> Frame | None:
    """Return the frame of the finalizer that a thread is in: a `__del__`, `weakref.finalize` or a native one."""
    in_python = (frame for frame in stack if frame.function == "__del__" or frame in _WEAK_FINALIZER)
    return next((frame for frame in native if _FINALIZES.search(frame.function)), None) or next(in_python, None)
