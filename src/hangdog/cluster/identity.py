"""Which launch of which job this supervisor belongs to, and how many others there are, as its launcher tells it."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ..model.nodes import Launch, node_name

_LAST_ORDINARY_STEP = 0xFFFFFFF0  # Slurm numbers its batch and interactive steps from the top
_JOB_VARIABLES = (("SLURM_JOB_ID", "slurm"), ("PBS_JOBID", "pbs"), ("LSB_JOBID", "lsf"))


@dataclass(frozen=True)
class NodeIdentity:
    node: str  # unique in the job
    size: int = 1  # supervisors in the job
    index: int | None = None
    job: str = ""  # names the default run folder
    launch: str = ""  # tells it from other launches that use the same run folder
    launch_is_new: bool = False  # no earlier launch had that name
    shares_log: bool = False  # its launcher merges the output of all nodes
    plan: Launch = field(default_factory=Launch)


@dataclass(frozen=True)
class _Count:
    size: int | None
    index: int | None
    launch: str = ""
    launch_is_new: bool = False
    shares_log: bool = False
    alone_on_host: bool = False


class _Torchrun:
    """torchrun's options, from the command or from its variables. Accelerate and DeepSpeed have words of their own."""

    def __init__(self, environment: Mapping[str, str], command: Sequence[str]) -> None:
        self._environment = environment
        self._text = " ".join(command)  # they may be inside a `bash -c` string

    def get(self, name: str, *others: str) -> str | None:
        spellings = "|".join(each.replace("_", "[-_]") for each in (name, *others))
        given = re.search(rf"(?:^| )--(?:{spellings})(?:=| +)([\w.:\[\]-]+)(?:\s|$)", self._text)
        return given[1] if given else self._environment.get(f"PET_{name.upper()}")

    @property
    def nodes(self) -> int | None:
        least, _, most = (self.get("nnodes", "num_machines") or "").partition(":")
        return _number(least) if most in ("", least) else None  # an elastic job has no fixed members

    @property
    def index(self) -> int | None:
        return _number(self.get("node_rank", "machine_rank"))

    @property
    def address(self) -> str:
        host = self.get("master_addr", "main_process_ip") or self._environment.get("MASTER_ADDR")
        port = self.get("master_port", "main_process_port") or self._environment.get("MASTER_PORT")
        return self.get("rdzv_endpoint") or (":".join(filter(None, (host, port))) if host else "")

    @property
    def ranks(self) -> tuple[int, ...]:
        each, index = _number(self.get("nproc_per_node")), self.index
        fixed = self.get("rdzv_backend") in (None, "static")
        return tuple(range(index * each, (index + 1) * each)) if fixed and each and index is not None else ()


def identify(
    environment: Mapping[str, str], command: Sequence[str], host: str, nodes: int | None = None
) -> NodeIdentity:
    """`nodes` overrules the launcher's count."""
    torchrun = _Torchrun(environment, command)
    host = environment.get("SLURMD_NODENAME", host)
    job = next((_safe(f"{name}-{environment[key]}") for key, name in _JOB_VARIABLES if environment.get(key)), "")
    scheduled = ".".join(filter(None, (job, job and environment.get("SLURM_RESTART_COUNT", "0"))))
    counts = list(_counts(environment, torchrun))
    count = next((each for each in counts if (each.size or 0) > 1 and nodes in (None, each.size)), None)
    if count is None and nodes and nodes > 1:
        count = _Count(nodes, _number(environment.get("JOB_COMPLETION_INDEX")))
    if count is None:
        task = (environment.get("SLURM_STEP_ID"), str(os.getpid()))  # one batch script may run several jobs at once
        return NodeIdentity(host, job=job, launch=_safe(".".join(filter(None, (scheduled, *task)))) if job else "")
    place = None if count.alone_on_host else os.urandom(2).hex() if count.index is None else count.index
    return NodeIdentity(
        node=node_name(host, place),
        size=count.size or 1,
        index=count.index,
        job=job or _safe(f"job-{count.launch if count.launch_is_new else torchrun.address or count.size}"),
        launch=_safe(".".join(filter(None, (scheduled, count.launch))) or f"{count.size}-nodes"),
        launch_is_new=count.launch_is_new and bool(job),
        shares_log=count.shares_log,
        plan=Launch(torchrun.ranks, torchrun.address),
    )


def _counts(environment: Mapping[str, str], torchrun: _Torchrun) -> Iterator[_Count]:
    """The innermost launcher first: mpirun starts its daemons through srun."""

    def number(name: str) -> int | None:
        return _number(environment.get(name))

    mpi_job = environment.get("PMIX_NAMESPACE") or environment.get("OMPI_MCA_ess_base_jobid", "")
    alone = number("OMPI_COMM_WORLD_LOCAL_SIZE") == 1
    yield _Count(number("OMPI_COMM_WORLD_SIZE"), number("OMPI_COMM_WORLD_RANK"), mpi_job, bool(mpi_job), True, alone)
    step, tasks = number("SLURM_STEP_ID"), number("SLURM_STEP_NUM_TASKS")
    if number("PMI_SIZE") != tasks:
        yield _Count(number("PMI_SIZE"), number("PMI_RANK"), "" if step is None else str(step), shares_log=True)
    if step is not None and step <= _LAST_ORDINARY_STEP and "SLURM_PTY_PORT" not in environment:
        yield _Count(tasks, number("SLURM_PROCID"), str(step), True, True, tasks == number("SLURM_STEP_NUM_NODES"))
    index = number("JOB_COMPLETION_INDEX") if torchrun.index is None else torchrun.index
    yield _Count(torchrun.nodes, index, torchrun.get("rdzv_id") or "")
    if torchrun.get("nnodes") is None and "RANK" in environment:
        yield _Count(number("WORLD_SIZE"), number("RANK"), environment.get("TORCHELASTIC_RUN_ID", ""))


def _number(text: str | None) -> int | None:
    return int(text) if text and text.isdecimal() else None


def _safe(name: str) -> str:
    return re.sub(r"^\.|[^\w.\[\]-]", "_", name)[:100]
