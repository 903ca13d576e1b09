"""Turns logs and dumps into `Evidence`. The parsers record facts; all diagnosis is left to the engine."""

import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ...model.base import UsageError
from ...model.evidence import Evidence
from ...model.packing import decode_stored
from .assemble import assemble
from .formats.exits import Exits
from .formats.fault_dumps import FaultDumps
from .formats.kernel import Kernel
from .formats.loaders import Loaders
from .formats.nccl import Nccl
from .formats.nccl_calls import NcclCalls
from .formats.progress import ProgressParser
from .formats.pyspy import PySpy
from .formats.recorder import read_dump
from .formats.remarks import Complaints, LastOutput
from .formats.schedulers import Schedulers
from .formats.slurm import Slurm
from .formats.smi import Smi
from .formats.smi_query import SmiQuery
from .formats.store import Store
from .formats.torchrun import Torchrun
from .formats.tracebacks import Tracebacks
from .formats.watchdog import Watchdog
from .inputs import Inputs, NotALog, read_whole
from .job import LoggedJob, Parser
from .scan import Scanner

__all__ = ["read_evidence", "read_excerpt", "read_logs"]

# In the order in which they see a line: the job's own words come last, and only where no tool's format fits.
PARSERS: tuple[type[Parser], ...] = (
    PySpy, FaultDumps, Tracebacks, SmiQuery, Smi, Kernel, Watchdog, Nccl, NcclCalls, Store, Loaders, Torchrun, Slurm,
    Schedulers, Exits, ProgressParser, Complaints, LastOutput,
)  # fmt: skip
LARGEST_EVIDENCE = 2 << 30
# A pickle, or a key that tells what a JSON document is, even below a Markdown fence or a comment.
_DOCUMENT = re.compile(
    rb"(?s)(?P<pickle>\x80[\x02-\x05])|(?:(?:```|//|#)[^\n]*\n)?\s*\{.*?"
    rb'"(?:(?P<dump>entries|pg_config|pg_status)|(?P<evidence>snapshots|bare)|(?P<report>findings))"\s*:\s*[\[{]'
)


def read_logs(paths: Sequence[str], on_progress: Callable[[int, int | None], None]) -> Evidence:
    """Parse one job's logs (files, folders or `-`) into evidence. `on_progress` gets the bytes read, and the total."""
    inputs, job = Inputs(paths, on_progress), LoggedJob()
    scanner = Scanner(job, PARSERS, len(inputs.files))
    skipped = []
    for file in inputs.files:
        try:
            with inputs.open(file) as (head, blocks):
                kind = _kind_of_document(head)
                if kind == "evidence" and len(inputs.files) == 1:
                    return _stored(file.name, blocks)
                if kind == "evidence":
                    raise NotALog(f"{file.name} is stored evidence, which is diagnosed by itself: name only that file")
                if kind == "report":
                    raise NotALog(f"{file.name} is a report of hangdog's: name the evidence.json of its incident")
                if kind:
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


def read_evidence(path: Path) -> Evidence:
    """Load an evidence.json that hangdog has saved. Raises UsageError if the file holds anything else."""
    inputs = Inputs([str(path)], lambda done, total: None)
    with inputs.open(inputs.files[0]) as (_, blocks):
        return _stored(str(path), blocks)


def _stored(name: str, blocks: Iterator[bytes]) -> Evidence:
    return decode_stored(read_whole(name, blocks, LARGEST_EVIDENCE, "stored evidence"), name)


def _kind_of_document(head: bytes) -> str | None:
    """Classify a file by its first bytes as Flight Recorder "pickle" or "dump", "evidence", "report", or None (log)."""
    first_record = head.replace(b"\0", b"").partition(b"}\n{")[0]  # NULs pad UTF-16, and a log may be JSON lines
    found = _DOCUMENT.match(first_record)
    return found.lastgroup if found else None


def read_excerpt(name: str, text: bytes) -> Evidence:
    """Parse a piece of a job's output that is already in memory, as if it were a log file called `name`."""
    job = LoggedJob()
    Scanner(job, PARSERS, 1).read(name, iter([text]))
    return assemble(job)
