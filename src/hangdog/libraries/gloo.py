"""Declares the Gloo backend's threads and error messages."""

from ..model.collectives import BACKEND_THREAD
from ..model.processes import Process
from ..model.threads import Thread
from .base import Backend, Library, Meaning, Message, Role
from .c10d import ROOTED, SAME_CALLS_FIX

WHY_IT_ABORTS = (
    "Gloo aborts like this, printing `op.preamble.length <= op.nbytes`, when ranks pass tensors of different sizes"
)

WORKERS_PER_GROUP = 2


def owns_thread(thread: Thread) -> bool:
    """Return whether the kernel's name for a thread marks it as one of Gloo's."""
    return "gloo" in thread.name


def _polls(thread: Thread) -> bool:
    return thread.native and thread.syscall is not None and thread.syscall.kind == "poll" and bool(thread.syscall.timed)


def _is_unnamed_loop(process: Process, thread: Thread) -> bool:
    """Return whether a thread is Gloo's socket poller, which some releases leave with the process's name."""
    if not _polls(thread) or any(each.name.startswith("gloo_") for each in process.threads):
        return False
    alike = sum(each.name == thread.name and _polls(each) for each in process.threads)
    return alike * WORKERS_PER_GROUP <= sum(each.name.startswith("pt_gloo") for each in process.threads)


def _may_be_unnamed_worker(process: Process, thread: Thread) -> bool:
    """Return whether a thread may be a Gloo worker, in a torch that neither names those nor records their calls."""
    if (
        thread.name != BACKEND_THREAD
        or _polls(thread)
        or any(each.name.startswith("pt_gloo") for each in process.threads)
    ):
        return False
    return not all(each.recorded for each in process.memberships)


LIBRARY = Library(
    name="Gloo",
    checked="torch 2.11, 2.13 and 2.16; 2.4 does not name its threads",
    # Evidence that names no backend is read as Gloo's, unless its operations are marked as queued on a GPU.
    backends=(Backend(names="gloo|^(undefined)?$", on_stream=False, one_sided=ROOTED),),
    native_threads={"pt_gloo": Role.COMMUNICATION, r"gloo_\w+_loop$": Role.HOUSEKEEPING},
    messages=(
        Message(r"Socket closed|Read error|Application timeout caused pair closure", Meaning.PEER_GONE),
        Message(r"Timed out waiting \d+ms", Meaning.TIMED_OUT),
        Message(
            r"op\.preamble\.length <= op\.nbytes",
            Meaning.DIAGNOSIS,
            "the ranks did not make the same collective call",
            SAME_CALLS_FIX,
            "collective-mismatch",
        ),
        Message(
            r"connectFullMesh failed"
            r"|gloo/.*(Connection refused|No route to host|Network is unreachable|Connect timeout)",
            Meaning.DIAGNOSIS,
            "Gloo could not connect the ranks to each other",
            "name the interface that the nodes share in `GLOO_SOCKET_IFNAME`, and let the firewall pass all ports.",
            "network-unreachable",
        ),
    ),
    unnamed_threads={_is_unnamed_loop: Role.HOUSEKEEPING, _may_be_unnamed_worker: Role.COMMUNICATION},
)
