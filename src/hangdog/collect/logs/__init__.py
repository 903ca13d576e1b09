"""Turns logs and dumps into `Evidence`. The parsers record facts; all diagnosis is left to the engine."""

from collections.abc import Callable, Sequence

from ...model.base import UsageError
from ...model.evidence import Evidence
from .assemble import assemble
from .formats.exits import Exits
from .formats.fault_dumps import FaultDumps
from .formats.kernel import Kernel
from .formats.loaders import Loaders
from .formats.nccl import Nccl
from .formats.nccl_calls import NcclCalls
from .formats.progress import ProgressParser
from .formats.pyspy import PySpy
from .formats.recorder import is_dump, read_dump
from .formats.remarks import Complaints, LastWords
from .formats.schedulers import Schedulers
from .formats.slurm import Slurm
from .formats.smi import Smi
from .formats.smi_query import SmiQuery
from .formats.store import Store
from .formats.torchrun import Torchrun
from .formats.tracebacks import Tracebacks
from .formats.watchdog import Watchdog
from .inputs import Inputs, NotALog
from .job import LoggedJob, Parser
from .scan import Scanner

__all__ = ["read_excerpt", "read_logs"]

# In the order in which they see a line: the job's own words come last, and only where no tool's format fits.
PARSERS: tuple[type[Parser], ...] = (
    PySpy, FaultDumps, Tracebacks, SmiQuery, Smi, Kernel, Watchdog, Nccl, NcclCalls, Store, Loaders, Torchrun, Slurm,
    Schedulers, Exits, ProgressParser, Complaints, LastWords,
)  # fmt: skip


def read_logs(paths: Sequence[str], on_progress: Callable[[int, int | None], None]) -> Evidence:
    """Read the files, folders or `-` of one job. `on_progress` gets bytes read and, where known, bytes in all."""
    inputs, job = Inputs(paths, on_progress), LoggedJob()
    scanner = Scanner(job, PARSERS, len(inputs.files))
    skipped = []
    for file in inputs.files:
        try:
            with inputs.open(file) as (head, blocks):
                if is_dump(head):
                    read_dump(job, file.name, blocks)
                else:
                    scanner.read(file.name, blocks)
        except NotALog as error:
            if file.named and not error.empty:
                raise
            skipped.append(error)
    if len(skipped) == len(inputs.files):
        raise (
            skipped[0] if len(skipped) == 1 else UsageError(f"none of the {len(skipped)} files is a log: {skipped[0]}")
        )
    for reason in skipped:
        if not reason.empty:
            job.gap(f"Left out: {reason}.")
    return assemble(job)


def read_excerpt(name: str, text: bytes) -> Evidence:
    job = LoggedJob()
    Scanner(job, PARSERS, 1).read(name, iter([text]))
    return assemble(job)
