"""Checks for Xid errors that the NVIDIA driver wrote to the kernel's log lately."""

import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from ..collect.logs.formats.kernel import Kernel
from ..collect.logs.job import LoggedJob
from ..collect.logs.lines import LogLine, Stream
from ..libraries.nvidia import REBOOT, xid_meaning
from ..model.checks import Check, Outcome
from ..model.events import Xid
from ..model.gpus import Gpu, pci_slot
from ..model.units import duration

RECENT_S = 24 * 3600
_RECORD = re.compile(r"^\d+,\d+,(\d+),[^;\n]*;(NVRM: .*)", re.MULTILINE)
_LONGEST_RECORD = 1 << 13


def recent_xids(gpus: Sequence[Gpu], root: Path) -> Check:
    try:
        log = b"".join(_records(root / "dev/kmsg")).decode(errors="replace")
    except OSError as error:
        summary = f"The kernel's log could not be read: {error.strerror}."
        return Check("xids", "unknown", summary, "Run `sudo dmesg -T | grep Xid` on the host.")
    ours = {pci_slot(gpu.bus_id): gpu.index for gpu in gpus if gpu.bus_id}
    seen, serious = [], []
    for xid in _xids(log):
        slot, code, age = xid.gpu, xid.code, xid.age_s or 0
        if age < RECENT_S:
            meaning, where = xid_meaning(code), f"GPU {ours[slot]}" if slot in ours else f"the GPU at {slot}"
            seen.append(f"Xid {code} on {where}, {duration(age)} ago: {meaning.text}.")
            if meaning.harm in ("device", "unknown"):
                action = meaning.action.replace("INDEX", str(ours.get(slot, f"{slot}.0")))
                # The log starts at boot, so a reboot is still due. A reset may have been done since.
                serious.append((meaning.action == REBOOT and slot in ours, seen[-1], action))
    if not serious:
        return Check(
            "xids", "pass", "No Xid of the last 24 h in the kernel's log points at a GPU fault.", evidence=seen
        )
    fatal, summary, fix = max(serious, key=lambda each: each[0])
    status: Outcome = "fail" if fatal else "warn"
    return Check("xids", status, summary, fix, [line for line in seen if line != summary])


def _xids(log: str) -> list[Xid]:
    """Return the last Xid error of each code on each GPU in the kernel's log."""
    job, stream = LoggedJob(), Stream("kmsg", "", None)
    parser = Kernel(job)
    lines = [(int(micros) / 1e6, text) for micros, text in _RECORD.findall(log)]
    # Ages count back from the last line, so add one for the present, on the log's own clock.
    for number, (uptime, text) in enumerate([*lines, (time.monotonic(), "")]):
        parser.feed(LogLine(number, text, text, stream, uptime=uptime))
    parser.close()
    return [xid for xid, _ in job.events.get(Xid, {}).values() if isinstance(xid, Xid) and not xid.switch]


def _records(path: Path) -> Iterator[bytes]:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        while True:
            with suppress(BrokenPipeError):  # the record was overwritten, and the next read goes on after it
                if not (record := os.read(descriptor, _LONGEST_RECORD)):
                    return
                yield record
    except BlockingIOError:
        return
    finally:
        os.close(descriptor)
