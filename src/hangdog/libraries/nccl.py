"""Declares the NCCL backend's threads, errors and fixes, and the CUDA calls that wait for it."""

from ..model.causes import Cause
from ..model.collectives import BACKEND_THREAD
from ..model.events import NcclTroubleKind
from .base import Backend, Library, Meaning, Message, Role
from .c10d import ROOTED, SAME_CALLS_FIX
from .torch_data import SHARED_MEMORY_FIX

# A small message goes into the peer's buffer, so whoever only sends runs ahead. An all-to-all skips empty parts.
ONE_SIDED = (*ROOTED, "all_to_all", "coalesced")
# Python's names for the native calls that only wait for a GPU, and for those among them that wait for all its streams.
DEVICE_SYNCS = ("_cuda_synchronize", "_accelerator_synchronizeDevice", "_cuda_emptyCache")
SYNCS = ("item", "tolist", "synchronize", "bool", "float", "int", *DEVICE_SYNCS)

INTERFACE_FIX = (
    "name the interface that the nodes share in `NCCL_SOCKET_IFNAME`, and let the firewall pass all ports between them."
)
# Cause, summary and fix of each trouble that explains a hang, the most telling first.
TROUBLES: dict[NcclTroubleKind, tuple[Cause, str, str]] = {
    "shared-memory": ("resource-exhausted", "NCCL ran out of shared memory", SHARED_MEMORY_FIX),
    "locked-memory": (
        "resource-exhausted",
        "NCCL could not lock memory for InfiniBand",
        "raise the limit inside the job: `ulimit -l unlimited`, or `docker run --ulimit memlock=-1`.",
    ),
    "gpu-memory": ("resource-exhausted", "NCCL ran out of GPU memory", "leave it some room: use a smaller batch."),
    "duplicate-gpu": (
        "rendezvous-incomplete",
        "two ranks use the same GPU, so NCCL cannot form the group",
        "call `torch.cuda.set_device(local_rank)` before the first collective, and start one rank for each GPU.",
    ),
    "mismatch": (
        "collective-mismatch",
        "NCCL received a message of another size than it expected",
        SAME_CALLS_FIX,
    ),
    "no-interface": ("network-unreachable", "NCCL found no network interface to use", INTERFACE_FIX),
    "link": (
        "network-unreachable",
        "the network gave up on a transfer",
        "check the links at both ends (`ibstat`), and restart without the bad node. `NCCL_IB_DISABLE=1` is a test.",
    ),
    "connect": ("network-unreachable", "NCCL could not connect to a peer", INTERFACE_FIX),
}


def transport_fix(kind: str, on_one_host: bool) -> str:
    """Return advice for a network transport, such as `NET/IB`, that NCCL has set up and that carries no data."""
    if on_one_host:
        avoid = "`NCCL_IB_DISABLE=1` also keeps it off InfiniBand." if kind == "NET/IB" else ""
        return (
            "all ranks are on one host, and need no network: unset `NCCL_P2P_DISABLE`, `NCCL_P2P_LEVEL` and "
            f"`NCCL_SHM_DISABLE`, and let the ranks see each other's GPUs and share /dev/shm. {avoid}"
        ).strip()
    if kind == "NET/IB":
        return "try `NCCL_IB_DISABLE=1`. If that cures it, name the ports that `ibstat` shows active in `NCCL_IB_HCA`."
    return INTERFACE_FIX


LIBRARY = Library(
    name="NCCL",
    checked="torch 2.11 on an H100; the sources of 2.2 to 2.4 and of 2.16",
    backends=(
        Backend(names="nccl2|nccl-lazy", on_stream=True, one_sided=ONE_SIDED, barrier_is_all_reduce=True),
        Backend(
            names="nccl", on_stream=True, one_sided=ONE_SIDED, barrier_is_all_reduce=True, meets_at_first_call=True
        ),
    ),
    native_threads={r"pt_nccl|NCCL |cuda[-\d]": Role.HOUSEKEEPING},
    # torch 2.4 names neither its watchdog nor its heartbeat monitor, and nccl2 does not name its watchdog.
    unnamed_threads={lambda _, thread: thread.name == BACKEND_THREAD: Role.HOUSEKEEPING},
    programs={"nvidia-smi": Role.UTILITY},
    messages=(
        Message(r"remote process exit|ncclRemoteError", Meaning.PEER_GONE),
        Message(r"NCCL error|NCCL communicator was aborted|Watchdog caught", Meaning.GAVE_UP),
    ),
)
