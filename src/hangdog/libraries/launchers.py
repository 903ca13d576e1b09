"""Declares what is known of torchrun, and of the programs that commonly stand above or beside a job."""

from ..model.base import Stack
from ..model.processes import Process
from .base import Code, Library, Meaning, Message, Role
from .cpython import CONDITION_WAIT

AGENT_NAME = "pt_elastic"
WRAPPERS = frozenset(("sh", "bash", "dash", "zsh", "env", "timeout", "time", "numactl", "uv"))  # they run one command
# Each names one job, in the environment of all its ranks. The first of a pair is the rank.
JOB_VARIABLES = (
    ("RANK", ("MASTER_ADDR", "MASTER_PORT")),
    ("SLURM_PROCID", ("SLURM_JOB_ID", "SLURM_STEP_ID")),
    ("OMPI_COMM_WORLD_RANK", ("PMIX_NAMESPACE",)),
)
RANK_HINTS = ("LOCAL_RANK", "SLURM_PROCID")  # variables that give the rank on one node, at least
# What training scripts commonly call these, the most telling first.
RANK_NAMES, WORLD_SIZE_NAMES = ("global_rank", "rank"), ("world_size", "world")
LOCAL_RANK, LOCAL_SIZE = "LOCAL_RANK", "LOCAL_WORLD_SIZE"

_AGENT = "torch/distributed/elastic/agent/server/api.py"
AWAITS_NODES = Code(_AGENT, "_rendezvous")
_MONITOR = Code(_AGENT, "_invoke_run")
_TAILS_A_LOG = Code("torch/distributed/elastic/multiprocessing/tail_log.py", "tail_logfile")
_KEEPS_ALIVE = Code("torch/distributed/elastic/rendezvous/utils.py", "_run")
_ACTING = Code(_AGENT, "_stop_workers", "_restart_workers", "_initialize_workers", "_exit_barrier", "_rendezvous")


def only_passes_rank_on(program: str) -> bool:
    """Return whether a program is a wrapper, such as `srun`, whose rank variables are meant for the command it runs."""
    return program in WRAPPERS or program == "srun"


def is_between_polls(stack: Stack) -> bool:
    """Return whether a stack is torchrun's sleep between worker checks, reached only if all started and none failed."""
    return _MONITOR.on(stack[:1]) is not None


def is_borrowed(stack: Stack, process: Process) -> bool:
    """Return whether a log reader or timer of torchrun's runs in another program, where it calls that one's code."""
    return _is_idle_side_thread(stack) and not (process.main and Code(_AGENT).on(process.main.stack))


def is_embedded(stack: Stack) -> bool:
    """Return whether torchrun's agent may have been started by other code than torchrun, which can change its ways."""
    return bool(Code(_AGENT).on(stack)) and not Code("torch/distributed/run.py").on(stack)


def _monitors_workers(stack: Stack) -> bool:
    return bool(_MONITOR.on(stack)) and not _ACTING.on(stack)


def _is_idle_side_thread(stack: Stack) -> bool:
    """Return whether torchrun's thread sleeps between two reads of a log, or between two heartbeats."""
    return bool(_TAILS_A_LOG.on(stack[:1]) or (CONDITION_WAIT.on(stack[:1]) and _KEEPS_ALIVE.on(stack[2:3])))


LIBRARY = Library(
    name="torchrun",
    checked="torch 2.4 and 2.13",
    packages=("torch/distributed/elastic",),
    threads={
        Code("torch/distributed/elastic/timer/"): Role.WATCHDOG,
        Code("torch/distributed/elastic/rendezvous/"): Role.HOUSEKEEPING,
        Code("torch/distributed/elastic/multiprocessing/tail_log.py"): Role.HOUSEKEEPING,
    },
    waiting_threads={_monitors_workers: Role.LAUNCHER, _is_idle_side_thread: Role.IDLE},
    programs={
        **dict.fromkeys(("mpirun", "mpiexec", "orted", "prterun", "prted", "uv", "micromamba", "pixi"), Role.LAUNCHER),
        **dict.fromkeys(("sh", "bash", "dash", "zsh"), Role.SHELL),
        **dict.fromkeys(("tee", "cat", "grep", "tail", "ts"), Role.UTILITY),
        "sleep": Role.TIMER,
        "timeout": Role.WATCHDOG,
    },
    launcher_commands=(
        *("torchrun", "torch.distributed.run", "torch.distributed.launch"),
        *("mpirun", "mpiexec", "orted", "prterun"),
    ),
    launcher_files=(
        "distributed/run.py",
        "distributed/launch.py",
        "distributed/elastic/agent/",
        "distributed/launcher/",
    ),
    messages=(
        Message(r"^[\w.]*\b(ChildFailedError|Process(Raised|Exited)Exception|SignalException)\b", Meaning.RELAYED),
        Message(r"^[\w.]*\bRendezvous\w+Error", Meaning.GAVE_UP),
    ),
)
