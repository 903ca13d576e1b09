"""Declares what is known of torch.distributed's Python side, which is the same for every backend."""

import re
from collections.abc import Sequence

from ..model.base import Frame, Stack
from .base import Code, CollectiveWrapper, Library, Meaning, Message
from .torch_core import AUTOGRAD_ENGINE

C10D = Code("torch/distributed/distributed_c10d.py")
DISTRIBUTED = Code("torch/distributed/")
JOINING = Code(C10D.path, "init_process_group", "new_group", "_new_group_with_tag")
RENDEZVOUS = Code("torch/distributed/rendezvous.py")
CONNECTING = Code(RENDEZVOUS.path, "_create_c10d_store")
LEAVING = Code(C10D.path, "destroy_process_group")
OBJECT_COPIES = Code(C10D.path, "_object_to_tensor", "_tensor_to_object")  # they wait for the GPU's stream
BATCH = Code(C10D.path, "batch_isend_irecv")
TRANSFERS = Code(C10D.path, "send", "recv", "isend", "irecv", "batch_isend_irecv")
LOGGER = Code("torch/distributed/c10d_logger.py")  # it wraps each public call
DDP = Code("torch/nn/parallel/distributed.py")
FSDP = Code("torch/distributed/fsdp/")
PIPELINE = Code("torch/distributed/pipelining/")
_ZERO = Code("deepspeed/runtime/zero/")

TIMEOUT_WORDS = re.compile(r"(?i)timed? ?out|failed to pass")  # in the exception of a wait that lasted its full time
TIMEOUT_MS = re.compile(r"(?:after|waiting) (\d+) ?ms")
_TORCH = Code("torch/")
_COMPILED = "/torchinductor_"  # the folder of the code that torch.compile writes

P2P = ("send", "recv")
_COLLECTIVES = (
    *("all_reduce", "all_gather", "all_to_all", "reduce_scatter", "monitored_barrier"),
    *("barrier", "broadcast", "gather", "reduce", "scatter", *P2P),
)
# torch's functions that make a collective in native code.
_HIDDEN = {
    "_engine_run_backward": "all_reduce",
    "backward": "all_reduce",
    "_distributed_broadcast_coalesced": "broadcast",
    "_sync_module_states": "broadcast",
    "_pre_forward": "broadcast",
    "_verify_param_shape_across_processes": "all_gather",
}
ROOTED = ("broadcast", "reduce", "gather", "scatter")
SAME_SIZE = ("all_reduce", "broadcast", "reduce", "all_gather", "reduce_scatter")  # their input is, on every rank

SAME_CALLS_FIX = (
    "make every rank issue the same collectives, with the same sizes, on the same groups, in the same order."
)
SAME_SIZES_FIX = "pass tensors of the same shape and type on every rank: pad them, or use `all_gather_object`."
P2P_FIX = (
    "pair each send with a receive that is ready for it: alternate their order by rank, or use `batch_isend_irecv`."
)
UNUSED_FIX = (
    "use every parameter in every step, if only times zero, or pass `find_unused_parameters=True` to DDP: it exchanges "
    "gradients only once all parameters have one."
)
JOIN_FIX = "find what keeps {} from `init_process_group`, which all ranks must call."
NEW_GROUP_FIX = (
    "call `new_group` on every rank, in the same order and with the same ranks, also on those not in the group."
)
MEETING_PLACE_FIX = (
    "check that every rank is given the same place to meet (MASTER_ADDR and MASTER_PORT, or `init_method`), and that "
    "rank 0 is reachable there."
)
ADDRESS_FIX = (
    "give every node the same MASTER_ADDR and MASTER_PORT (or `--rdzv-endpoint`): an address of node 0 that the others "
    "can reach, not localhost. Then check the firewall."
)
INTERFACE_FIX = (
    "name the interface that the nodes share in `NCCL_SOCKET_IFNAME` or `GLOO_SOCKET_IFNAME`, and let the firewall "
    "pass all ports between them."
)
_SHARDED_FIX = "a sharded model gathers from all ranks: make this call on every rank, and write the result on one."
_SAME_MODULES_FIX = (
    "each sharded module gathers its weights from all ranks, so every rank must run the same modules in the same "
    "order. Where a batch does not need one, run it on a dummy input and add its output times zero."
)
_PIPELINE_FIX = "call the schedule's `step()` equally often on every stage, with the same number of microbatches."

INIT = "init_process_group"
GROUP_THREADS = re.compile(r"pt_gloo|gloo_tcp|pt_nccl")  # a process has them once it has joined
_COMMUNICATING = re.compile(r"distributed_c10d\.py|parallel/distributed\.py|distributed/fsdp/")


def shows_a_rank(stack: Stack) -> bool:
    """Return whether a stack is in code that only a process group's members run. A log may have cut its paths."""
    return any(_COMMUNICATING.search(frame.file) for frame in stack)


LIBRARY = Library(
    name="torch.distributed",
    checked="2.4, 2.13 and 2.16",
    packages=("torch/distributed",),
    pipelines=(PIPELINE, TRANSFERS),
    work_waits=(lambda stack: Code(PIPELINE.path, "_wait_batch_p2p").on(stack[:1]),),
    calls=tuple(
        CollectiveWrapper(
            function,
            "dcp.async_save()",
            fix="call `dcp.async_save()` on every rank, with a process group of its own, and let every rank wait for "
            "one save's result before it begins the next.",
        )
        for function in ("async_save", "_execute_save")
    ),
    lone_call_fixes={
        Code(DDP.path, "__init__"): "wrap the model in DDP on every rank.",
        Code(DDP.path, "forward"): "call the unwrapped `model.module` where a rank runs the model alone: the DDP "
        "wrapper's forward communicates with all ranks.",
        Code("torch/distributed/checkpoint/"): _SHARDED_FIX,
        Code("torch/distributed/fsdp/_state_dict_utils.py"): _SHARDED_FIX,
        Code("torch/distributed/tensor/", "full_tensor"): _SHARDED_FIX,
        FSDP: "run a sharded model on every rank, also to evaluate it: it gathers its weights from all ranks.",
        PIPELINE: _PIPELINE_FIX,
    },
    collective_names=r"all_reduce|all_gather\w*|all_to_all\w*|reduce_scatter\w*|\w*barrier|broadcast(_object_list)?"
    r"|(dist|distributed)\.(gather|reduce|scatter|i?send|i?recv)\w*|batch_isend_irecv|new_group|backward|full_tensor"
    r"|DistributedDataParallel|DDP|FSDP|fully_shard|no_sync|set_requires_gradient_sync|get_(model_)?state_dict"
    r"|dcp\.(save|load)|schedule\.step|init_process_group",
    messages=(
        Message(r"Connection (closed|reset) by peer|Broken pipe|Failed to recv|was likely closed", Meaning.PEER_GONE),
        Message(r"[Ww]ait timeout after|Socket Timeout|failed to pass monitoredBarrier", Meaning.TIMED_OUT),
        Message(r"waiting for clients|client socket has|store based barrier|connect\(\) timed out", Meaning.GAVE_UP),
        Message(
            r"mismatch between collectives|DDP expects same model across all ranks",
            Meaning.DIAGNOSIS,
            "the ranks did not make the same collective call",
            SAME_CALLS_FIX,
            "collective-mismatch",
        ),
        Message(
            r"server socket has failed to (listen|bind)",
            Meaning.DIAGNOSIS,
            "the store could not open its port",
            "choose another `MASTER_PORT`, or end the earlier job that still holds it.",
            "rendezvous-incomplete",
        ),
    ),
)


def is_direct_call(stack: Stack) -> bool:
    """Return whether non-torch code called a ProcessGroup method directly, and so may have passed its own time-out."""
    return bool(stack) and stack[0] not in _TORCH and _COMPILED not in stack[0].file


def caller_of(stack: Stack) -> Frame | None:
    """Return the frame that called a function of torch.distributed, or None."""
    return next((frame for frame in stack if frame not in C10D and frame not in LOGGER), None)


def makes_a_collective(frame: Frame) -> bool:
    """Return whether a frame is of one of torch's functions that make a collective in native code."""
    return frame in _TORCH and frame.function in _HIDDEN


def collective_on(inside: Stack) -> str | None:
    """Return the name of the collective that these torch frames are in, "" if its kind is unknown, or None if none."""
    if not inside or inside[0] not in _TORCH:
        return "" if inside and _COMPILED in inside[0].file else None
    if frame := C10D.on(inside[:3]):
        return next((each for each in _COLLECTIVES if frame.function.lstrip("_").startswith(each)), None)
    if inside[0].function in _HIDDEN:
        return _HIDDEN[inside[0].function]
    communicates = any(
        code.on(inside[:6]) for code in (DISTRIBUTED, Code("torch/nn/parallel/"), Code("torch/futures/"))
    )
    return "" if communicates or any(_COMPILED in frame.file for frame in inside[:6]) else None


def _is_sharded(stacks: Sequence[Stack]) -> bool:
    return any(code.on(stack) for stack in stacks for code in (FSDP, _ZERO))


def is_plain_ddp(stacks: Sequence[Stack]) -> bool:
    """Return whether the stacks of a job's collectives show DDP, and neither sharding nor a pipeline."""
    ddp = any(DDP.on(stack) or AUTOGRAD_ENGINE.on(stack[:1]) for stack in stacks)
    return ddp and not _is_sharded(stacks) and not any(map(PIPELINE.on, stacks))


def skipped_module_fix(stacks: Sequence[Stack]) -> str | None:
    """Return DDP or sharding advice, as the stacks suggest, for a model whose ranks run different modules, or None."""
    return _SAME_MODULES_FIX if _is_sharded(stacks) else UNUSED_FIX if is_plain_ddp(stacks) else None


def uneven_data_fix(stacks: Sequence[Stack]) -> str | None:
    if any(map(PIPELINE.on, stacks)):
        return f"give every stage the same batches, filtered alike: {_PIPELINE_FIX}"
    if is_plain_ddp(stacks):
        return "give every rank the same number of batches, or wrap the loop in DDP's `model.join()`."
    return None
