"""Works out from a launcher's variables which job and launch this supervisor is in, and how many nodes it has."""

import os
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ..model.nodes import Launch, node_name
from .launchers import LauncherOptions, number

_LAST_ORDINARY_STEP = 0xFFFFFFF0  # Slurm numbers its batch and interactive steps from the top
_JOB_VARIABLES = (("SLURM_JOB_ID", "slurm"), ("PBS_JOBID", "pbs"), ("LSB_JOBID", "lsf"))


@dataclass(frozen=True)
class NodeIdentity:
    node: str  # unique in the job
    size: int = 1  # supervisors that run the job; the most, if it is elastic
    index: int | None = None
    job: str = ""  # names the default run folder
    launch: str = ""  # tells it from other launches that use the same run folder
    launch_is_new: bool = False  # no earlier launch had that name
    shares_log: bool = False  # its launcher merges the output of all nodes
    plan: Launch = field(default_factory=Launch)
    least: int | None = None  # of an elastic job
    is_static: bool = True  # the node with index 0 hosts the rendezvous
    needs_head: bool = True  # some node of the job does
    may_change: bool = False  # another node can take the place of one that is lost, or the job can do without it
    places: str = ""  # names the folder in which nodes claim their places, where they do
    place: int | None = None  # that this one has claimed
    stands_by: bool = False  # it got none

    @property
    def is_elastic(self) -> bool:
        return self.least is not None

    @property
    def fewest(self) -> int:
        return min(self.least or self.size, self.size)

    @property
    def is_scheduled(self) -> bool:
        """Whether `job` is a scheduler's name for it, which no other job has."""
        return self.job.startswith(tuple(name for _, name in _JOB_VARIABLES))


@dataclass(frozen=True)
class _Count:
    size: int | None
    index: int | None
    launch: str = ""
    launch_is_new: bool = False
    shares_log: bool = False
    alone_on_host: bool = False


def identify(
    environment: Mapping[str, str], command: Sequence[str], host: str, nodes: int | None = None, restarts: bool = False
) -> NodeIdentity:
    """Return this node's name and index, and the job's node count, from its launcher. `nodes` overrides the count.

    If hangdog `restarts` the job, nodes beyond those that it needs are spares.
    """
    launcher = LauncherOptions(environment, command)
    host = environment.get("SLURMD_NODENAME", host)
    job = next((_safe(f"{name}-{environment[key]}") for key, name in _JOB_VARIABLES if environment.get(key)), "")
    scheduled = ".".join(filter(None, (job, job and environment.get("SLURM_RESTART_COUNT", "0"))))
    count = _count(environment, launcher, nodes, restarts)
    if count is None:
        task = (environment.get("SLURM_STEP_ID"), str(os.getpid()))  # one batch script may run several jobs at once
        return NodeIdentity(host, job=job, launch=_safe(".".join(filter(None, (scheduled, *task)))) if job else "")
    place = None if count.alone_on_host else os.urandom(2).hex() if count.index is None else count.index
    started, needed = count.size or 1, nodes or launcher.nodes or 0
    size = needed if restarts and 1 < needed < started else started
    is_known_apart = count.launch_is_new or launcher.address  # from another job that was given the same folder
    return NodeIdentity(
        node=node_name(host, place),
        size=size,
        index=count.index,
        job=job or _safe(f"job-{count.launch if count.launch_is_new else launcher.address or count.size}"),
        launch=_safe(".".join(filter(None, (scheduled, count.launch))) or f"{count.size}-nodes"),
        launch_is_new=count.launch_is_new and bool(job),
        shares_log=count.shares_log,
        plan=plan_of(environment, command),
        least=launcher.least_nodes,
        is_static=launcher.is_static,
        needs_head=launcher.get("rdzv_backend") in (None, "static", "c10d"),
        may_change=restarts and (size < started or bool(launcher.least_nodes) or not count.shares_log),
        places=f"places-{zlib.crc32(os.fsencode(launcher.address)):x}" if restarts and is_known_apart else "",
    )


def plan_of(environment: Mapping[str, str], command: Sequence[str]) -> Launch:
    launcher = LauncherOptions(environment, command)
    return Launch(launcher.ranks, launcher.address)


def _count(
    environment: Mapping[str, str], launcher: LauncherOptions, nodes: int | None, has_spares: bool
) -> _Count | None:
    """Return the job's number of supervisors and this one's index, from its launcher; None if there is only one."""
    for count in _counts(environment, launcher):
        size = count.size or 0
        if size > 1 and (nodes in (None, size) or (has_spares and count.shares_log and 1 < (nodes or 0) < size)):
            return count
    return _Count(nodes, number(environment.get("JOB_COMPLETION_INDEX"))) if nodes and nodes > 1 else None


def _counts(environment: Mapping[str, str], launcher: LauncherOptions) -> Iterator[_Count]:
    """Yield the node count and index that each kind of launcher gives, MPI's first, since mpirun may run via srun."""

    def variable(name: str) -> int | None:
        return number(environment.get(name))

    mpi_job = environment.get("PMIX_NAMESPACE") or environment.get("OMPI_MCA_ess_base_jobid", "")
    alone = variable("OMPI_COMM_WORLD_LOCAL_SIZE") == 1
    size, index = variable("OMPI_COMM_WORLD_SIZE"), variable("OMPI_COMM_WORLD_RANK")
    yield _Count(size, index, mpi_job, launch_is_new=bool(mpi_job), shares_log=True, alone_on_host=alone)
    step, tasks = variable("SLURM_STEP_ID"), variable("SLURM_STEP_NUM_TASKS")
    if variable("PMI_SIZE") != tasks:
        yield _Count(variable("PMI_SIZE"), variable("PMI_RANK"), "" if step is None else str(step), shares_log=True)
    if step is not None and step <= _LAST_ORDINARY_STEP and "SLURM_PTY_PORT" not in environment:
        index, alone = variable("SLURM_PROCID"), tasks == variable("SLURM_STEP_NUM_NODES")
        yield _Count(tasks, index, str(step), launch_is_new=True, shares_log=True, alone_on_host=alone)
    index = variable("JOB_COMPLETION_INDEX") if launcher.index is None else launcher.index
    yield _Count(launcher.nodes, index, launcher.get("rdzv_id") or "")
    if launcher.get("nnodes") is None and "RANK" in environment:
        yield _Count(variable("WORLD_SIZE"), variable("RANK"), environment.get("TORCHELASTIC_RUN_ID", ""))


def _safe(name: str) -> str:
    return re.sub(r"^\.|[^\w.\[\]-]", "_", name)[:100]
