"""torch.distributed's Python side, which is the same for every backend."""

from .base import Code, Library, Meaning, Message

C10D = Code("torch/distributed/distributed_c10d.py")
DISTRIBUTED = Code("torch/distributed/")
JOINING = Code(C10D.path, "init_process_group", "new_group", "_new_group_with_tag")
RENDEZVOUS = Code("torch/distributed/rendezvous.py")
CONNECTING = Code(RENDEZVOUS.path, "_create_c10d_store")
LEAVING = Code(C10D.path, "destroy_process_group")
OBJECT_COPIES = Code(C10D.path, "_object_to_tensor", "_tensor_to_object")  # they wait for the GPU's stream
DDP = Code("torch/nn/parallel/distributed.py")
FSDP = Code("torch/distributed/fsdp/")

SAME_SIZE = ("all_reduce", "broadcast", "reduce", "all_gather", "reduce_scatter")  # their input is, on every rank

SAME_CALLS_FIX = (
    "make every rank issue the same collectives, with the same sizes, on the same groups, in the same order."
)
_SHARDED_FIX = "a sharded model gathers from all ranks: make this call on every rank, and write the result on one."

LIBRARY = Library(
    name="torch.distributed",
    checked="2.4 and 2.13",
    packages=("torch/distributed",),
    lone_call_fixes={
        DDP: "on one rank, call the unwrapped `model.module`: the DDP wrapper's forward broadcasts buffers to all "
        "ranks.",
        FSDP: _SHARDED_FIX,
        Code("torch/distributed/checkpoint/"): _SHARDED_FIX,
    },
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
