"""Defines the events that the kernel, the driver, a library or the scheduler reports."""

from typing import Literal

from .base import Quote, Record, Stack


class Event(Record, tag_field="type", kw_only=True):
    time: float = 0.0  # seconds since the epoch on its own node; 0 in a log
    order: int = 0  # in a log: the number of its line, counted across all files; 0 in a live job
    node: str = ""
    quotes: tuple[Quote, ...] = ()


class ProcessEvent(Event, kw_only=True):
    """Serves as the base of logged events that belong to one process. `pid` and `rank` are None where unknown."""

    pid: int | None = None
    rank: int | None = None


class OomKill(Event, tag="oom-kill"):
    pid: int | None = None
    name: str = ""
    limit: int | None = None  # bytes
    peak: int | None = None
    rank: int | None = None  # the rank that the victim was, or worked for
    age_s: float | None = None  # as in `Xid`


class Xid(Event, tag="xid"):
    code: int  # 79 also stands for "fallen off the bus" without a number
    gpu: str = ""  # UUID or bus id
    pid: int | None = None  # may be a bystander
    switch: bool = False  # an NVSwitch's SXid, which has its own numbering
    age_s: float | None = None  # how long before the last stamped line of the same kernel log


class IommuFault(Event, tag="iommu-fault"):
    """Records that the IOMMU refused a device's transfer."""

    device: str  # bus id
    driver: str = ""  # `nvidia` for a GPU; empty where the kernel does not say
    count: int = 1


class KernelStall(Event, tag="kernel-stall"):
    """Records a kernel log message that a task is hung, a file server does not answer, or a network link is down."""

    kind: Literal["task", "file-server", "link"]
    name: str  # of the task, the server or the interface
    pid: int | None = None
    subsystem: Literal["gpu", "file-system", ""] = ""  # whose code the task sleeps in
    ended: bool = False  # the server or the link has come back since
    age_s: float | None = None  # as in `Xid`


class GpuSetup(Event, tag="gpu-setup"):
    """Records a GPU model or driver version that the job printed."""

    models: tuple[str, ...] = ()
    driver: str = ""


class NcclInterface(ProcessEvent, tag="nccl-interface"):
    """Records the network interface that NCCL chose for setting up this process's connections."""

    name: str
    address: str


class NcclInit(ProcessEvent, tag="nccl-init"):
    """Records how far a process has set up one NCCL communicator. `closed` means destroyed or aborted."""

    state: Literal["started", "complete", "closed"]
    member: int  # its rank in the communicator
    size: int
    communicator: str = ""  # the same for all members; empty in old versions of NCCL


class NcclTransport(ProcessEvent, tag="nccl-transport"):
    kind: str  # P2P, SHM, NET/Socket, NET/IB and so on


class NcclCall(ProcessEvent, tag="nccl-call"):
    """Records a collective that NCCL logged as it was queued. Only the last few of each communicator are kept."""

    seq: int
    name: str
    count: int  # elements
    size: int
    handle: str  # the communicator's address in this process


NcclTroubleKind = Literal[
    "retry",  # a connection attempt failed and will be made again
    "connect",  # it failed for good
    "link",  # the fabric gave up on a transfer, or a port went down
    "peer-closed",  # the other end went away, so this process is a victim
    "no-interface",
    "duplicate-gpu",
    "shared-memory",
    "locked-memory",
    "gpu-memory",
    "cuda",
    "mismatch",  # a message of another size than was expected
    "watchdog-stuck",  # torch's watchdog thread itself stopped, as it does inside a CUDA call that never returns
]


class NcclTrouble(ProcessEvent, tag="nccl-trouble"):
    kind: NcclTroubleKind
    peer: str = ""  # address or host
    ranks: tuple[int, ...] = ()  # that the message names
    count: int = 1


class NcclOutlier(Event, tag="nccl-outlier"):
    """Records a process that NCCL's RAS service, queried on `node`, reports as behind or unresponsive."""

    kind: Literal["behind", "unresponsive"]
    pid: int
    address: str


class StoreTimeout(ProcessEvent, tag="store-timeout"):
    """Records that a wait on the rendezvous store timed out. It may have been retried: look for later progress."""

    kind: Literal["connect", "clients", "key"]
    address: str = ""
    joined: int | None = None  # None for `clients`: the rank has only said that it begins to wait
    expected: int | None = None
    ranks: tuple[int, ...] = ()  # that were to set the key, where the message says


class Absent(ProcessEvent, tag="absent"):
    """Records which ranks torch says did not reach a monitored barrier or a collective."""

    ranks: tuple[int, ...]


class Cancelled(Event, tag="cancelled"):
    """Records that the job was ended from outside, as by a scheduler or a signal."""

    reason: str = ""  # time limit, preemption, job requeue, node failure or a signal's name; empty for scancel
    silent_s: float | None = None  # since the job last printed anything
    long_silent: bool = False  # that is far longer than its other pauses
    last_line: tuple[Quote, ...] = ()  # that it printed


class TaskExit(Event, tag="task-exit"):
    """Records the exit status that a launcher or shell printed for tasks. A task is a rank or a node's launcher."""

    tasks: tuple[int, ...]  # srun's numbers; empty where the line names none
    code: int | None = None  # negative for a signal
    out_of_memory: bool = False


class Step(ProcessEvent, tag="step"):
    """Records a step or epoch count that the job printed. Only the last few of each process are kept."""

    count: int
    total: int | None = None
    unit: str = "step"  # step, epoch, or bar for a progress bar, which may count anything
    final: bool = False  # it reached its total, and so did the epoch on the same line, if there is one


class Milestone(ProcessEvent, tag="milestone"):
    """Records that the job printed that its data ran out, that it is stopping early, or that it is done."""

    kind: Literal["data-ended", "stopping", "finished"]


class ProgressBar(ProcessEvent, tag="progress-bar"):
    """Records the last drawing of a progress bar that the job printed."""

    title: str
    elapsed_s: int
    full: bool = False
    may_be_training: bool = False  # its title does not say that it counts something else


class Prompt(ProcessEvent, tag="prompt"):
    """Records a question or debugger prompt in the log that has no answer after it."""

    debugger: bool = True
    stack: Stack = ()  # the line that it stopped at


class Complaint(Event, tag="complaint"):
    """Records a log line that sounds like an error, and that is in no known format."""

    text: str
    grave: bool = False  # its words are those of a program that dies
    at_the_end: bool = False  # little follows it in its log


AnyEvent = (
    OomKill
    | Xid
    | IommuFault
    | KernelStall
    | GpuSetup
    | NcclInterface
    | NcclInit
    | NcclTransport
    | NcclCall
    | NcclTrouble
    | NcclOutlier
    | StoreTimeout
    | Absent
    | Cancelled
    | TaskExit
    | Step
    | Milestone
    | ProgressBar
    | Prompt
    | Complaint
)
