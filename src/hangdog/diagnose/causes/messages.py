"""Exceptions in which torch itself names a cause."""

import re

from ...model.causes import Cause
from ...model.processes import Error, Process
from ...model.report import Finding
from ..job import JobIndex
from ..names import error_text, place, process_name
from .base import blame

_MEANINGS: tuple[tuple[str, Cause, str, str], ...] = (
    (
        r"uncorrectable (ECC|NVLink) error|GPU is lost|hardware error",
        "gpu-fault",
        "a GPU has failed",
        "look for `Xid` in that node's `dmesg -T`, and restart without it.",
    ),
    (
        r"mismatch between collectives|op\.preamble\.length <= op\.nbytes|DDP expects same model across all ranks",
        "collective-mismatch",
        "the ranks did not make the same collective call",
        "make every rank issue the same collectives, with the same shapes and types, in the same order.",
    ),
    (
        r"connectFullMesh failed|gloo/.*(Connection refused|No route to host|Network is unreachable|Connect timeout)",
        "network-unreachable",
        "Gloo could not connect the ranks to each other",
        "name the interface that the nodes share in `GLOO_SOCKET_IFNAME`, and let the firewall pass all ports.",
    ),
    (
        r"server socket has failed to (listen|bind)",
        "rendezvous-incomplete",
        "the store could not open its port",
        "choose another `MASTER_PORT`, or end the earlier job that still holds it.",
    ),
)


def finding(job: JobIndex, victims: list[tuple[Process, Error]]) -> Finding | None:
    raised = [(process, error) for process in job.now.processes for error in process.errors if error.kind == "uncaught"]
    if not (raised := raised or victims):
        return None
    process, error = min(raised, key=lambda pair: pair[1].time)
    for pattern, cause, summary, fix in _MEANINGS:
        if re.search(pattern, error.message):
            evidence = [f"{process_name(job, process)} raised {error_text(error)}"]
            found = blame(
                job, cause, summary, [process] * (cause == "gpu-fault"), place(job, error.stack), evidence, fix
            )
            found.quotes = list(error.quotes)
            return found
    return None
