"""Parses `nvidia-smi -q`, which prints an indented tree of names and values for each GPU."""

import re

from ....model.gpus import Gpu, pci_slot
from ..job import LoggedJob, Parser
from ..lines import LogLine, shorten
from .smi import BUS, MIB, add_gpu, integer, number

_GPU = re.compile(rf"GPU ({BUS})$")
_RECOVERY = {"Reset": "GPU requires reset", "Reboot": "node requires reboot"}
_ADVICE = {"Drain P2P": "peer-to-peer traffic must be drained", "Drain and Reset": "GPU should be drained and reset"}


class SmiQuery(Parser):
    TRIGGERS = (b"nvsmi log", b"gpu 0000")

    def __init__(self, job: LoggedJob) -> None:
        super().__init__(job)
        self._driver = ""
        self._gpu: Gpu | None = None
        self._headings: list[tuple[int, str]] = []  # with their indents, the GPU's own first

    def feed(self, line: LogLine) -> bool:
        name, colon, value = (part.strip() for part in line.text.partition(" : "))
        if found := _GPU.match(name):
            self._gpu = Gpu(pci_slot(found[1]), bus_id=pci_slot(found[1]), driver=self._driver, quotes=(line.quote(),))
            self._headings = [(line.indent, "")]
            add_gpu(self.job, line, self._gpu)
        elif colon and name in ("Driver Version", "KMD Version"):
            self._driver = shorten(value.partition(" ")[0])  # from 610, a note follows that the name is deprecated
        elif colon and name == "Timestamp":
            line.stamp = value
            self.job.note_time(line)
        elif self._gpu and name and line.indent > self._headings[0][0]:
            self._headings = [each for each in self._headings if each[0] < line.indent]
            if not colon:
                self._headings.append((line.indent, name))
            elif _read(self._gpu, self._headings[-1][1], name, value):
                self._gpu.quotes = (*self._gpu.quotes[:3], line.quote())
        else:
            self._gpu = None if name else self._gpu
            return "NVSMI LOG" in name
        line.claimed = True
        return True


def _read(gpu: Gpu, heading: str, name: str, value: str) -> bool:
    """Store one `name: value` field of `nvidia-smi -q` in `gpu`, and return whether a report should quote its line."""
    if heading == "Volatile" and "Uncorrectable" in name and (errors := integer(value)):
        gpu.uncorrected_ecc = (gpu.uncorrected_ecc or 0) + errors
        return True
    if name == "GPU Recovery Action" and value in _RECOVERY | _ADVICE:
        gpu.fault, gpu.degraded = _RECOVERY.get(value), _ADVICE.get(value)
        return True
    if heading == "Utilization" and name.upper() == "GPU":
        gpu.utilisation = integer(value)
        return True
    _read_detail(gpu, heading, name, value)
    return False


def _read_detail(gpu: Gpu, heading: str, name: str, value: str) -> None:
    if heading == "Utilization" and name == "Memory":
        gpu.memory_traffic = integer(value)
    elif heading == "FB Memory Usage" and name == "Used":
        gpu.memory_used = integer(value, MIB)
    elif name == "Product Name":
        gpu.name = shorten(value)
    elif name.endswith("Power Draw") and gpu.power_w is None:  # the later ones are the memory's and the module's
        gpu.power_w = number(value)
    elif name in ("Power Limit", "Current Power Limit") and gpu.power_limit_w is None:
        gpu.power_limit_w = number(value)
