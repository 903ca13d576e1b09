"""Parses nvidia-smi's table, CSV and `dmon`, and GPU models and driver versions that the job printed."""

import re

from ....model.events import GpuSetup
from ....model.gpus import Gpu, pci_slot
from ..job import LOOKS_KEPT, MOST_NAMELESS, LoggedJob, Parser, keep, put
from ..lines import LogLine, shorten

MOST_GPUS = 64
MIB = 2**20
BUS = r"[\dA-Fa-f]{4,8}:[\dA-Fa-f]{2}:[\dA-Fa-f]{2}\.\d"
_DRIVER = re.compile(r"(?i)\b(?:driver(?:[ _]version)?|KMD Version)[ :=]{1,4}(\d{3}\.\d{1,3}(?:\.\d{1,3})?)")
_MODEL = re.compile(r"\b(?:NVIDIA|Tesla|GeForce|Quadro)(?: (?:GeForce|RTX|GTX|TITAN))* [A-Z]{0,2}\d{1,4}[\w-]{0,20}")
_DEVICE = re.compile(rf"\| +(\d{{1,3}}) +(\S.{{0,40}}?) +(?:On|Off|N/A|ERR!) +\| +({BUS})[^|]*\| +(\S+)")
_READINGS = re.compile(r"(\S+) +/ +(\S+) +\| +(\S+) +/ +(\S+) +\| +(\S+)")
_PROCESS = re.compile(r"\| +(\d{1,3}) +(?:\S+ +\S+ +)?(\d{1,9}) +(?:M\+)?C(?:\+G)? +(\S+)")
_LOST = re.compile(rf"Unable to determine the device handle for (?:GPU|gpu) ?(?:\d+: )?({BUS}): *(.{{1,100}})")
_NUMBER = re.compile(r"\d{1,9}(?:\.\d{1,6})?")
_COLUMN = re.compile(r"utilization\.gpu|power\.draw|memory\.used")
_DMON = {"gpu": "index", "pwr": "power.draw", "sm": "utilization.gpu", "mem": "utilization.memory", "fb": "memory.used"}


class Smi(Parser):
    TRIGGERS = (
        b"nvidia", b"tesla ", b"geforce", b"driver", b"kmd version", b"mib ", b"utilization.", b"device handle",
        b"# gpu", b"#date", b"#time",
    )  # fmt: skip

    def __init__(self, job: LoggedJob) -> None:
        super().__init__(job)
        self._driver = ""
        self._row: Gpu | None = None  # it awaits its second line
        self._columns: list[str] = []
        self._rows = 0
        self._dmon: list[str] = []  # its columns, by their names in the CSV

    def feed(self, line: LogLine) -> bool:
        if line.claimed:
            return False
        text = line.text.strip()
        if found := _LOST.search(text):
            lost = Gpu(pci_slot(found[1]), bus_id=pci_slot(found[1]), fault=shorten(found[2]), quotes=(line.quote(),))
            add_gpu(self.job, line, lost)
        elif text.startswith(("|", "+-")):
            self._table(line, text)
        elif "," in text and _COLUMN.search(text) and "--query" not in text:
            self._columns, self._rows = [name.split("[")[0].strip() for name in text.split(",")], 0
        elif self._columns and text.count(",") == len(self._columns) - 1 and _NUMBER.search(text):
            self._csv(line, dict(zip(self._columns, map(str.strip, text.split(",")), strict=True)))
        elif text.startswith("#") and {"gpu", "sm", "mem"} <= set(names := text[1:].split()):
            self._dmon = [_DMON.get(name, name) for name in names if name not in ("Date", "Time")]
        elif row := self._dmon_row(text):
            self._csv(line, row)
        else:
            self._setup(line)
            return False
        line.claimed = True
        return True

    def _dmon_row(self, text: str) -> dict[str, str]:
        """Return a row of `nvidia-smi dmon` by column name, counted from the right since a date may come first."""
        values = text.split()[-len(self._dmon) :] if self._dmon else []
        numeric = len(values) == len(self._dmon) and all(each == "-" or each.isdecimal() for each in values)
        return dict(zip(self._dmon, values, strict=True)) if numeric else {}

    def _setup(self, line: LogLine) -> None:
        driver, models = _DRIVER.search(line.text), tuple(_MODEL.findall(line.text)[:MOST_GPUS])
        if driver or models:
            event = GpuSetup(models, driver[1] if driver else "", quotes=(line.quote(),))
            self.job.add(event, (models, event.driver))

    def _table(self, line: LogLine, text: str) -> None:
        if found := _DRIVER.search(text):
            self._driver = found[1]
        elif found := _DEVICE.match(text):
            self._row = gpu = Gpu(f"GPU-{found[1]}", index=int(found[1]), name=shorten(found[2]), driver=self._driver)
            gpu.bus_id, gpu.uncorrected_ecc, gpu.quotes = pci_slot(found[3]), integer(found[4]), (line.quote(),)
            add_gpu(self.job, line, gpu)
        elif self._row and (found := _READINGS.search(text[:200])):
            gpu, self._row = self._row, None
            gpu.power_w, gpu.power_limit_w, gpu.utilisation = number(found[1]), number(found[2]), integer(found[5])
            gpu.memory_used, gpu.memory_total = integer(found[3], MIB), integer(found[4], MIB)
            gpu.fault = "ERR!" if text.count("ERR!") > 1 else None  # one alone is a fan without a sensor
            gpu.quotes += (line.quote(),)
        elif found := _PROCESS.match(text):
            rounds = self.job.gpu_rounds.get(line.stream.label, [{}])
            if user := rounds[-1].get(f"GPU-{found[1]}"):
                user.pids = (*user.pids[-MOST_GPUS:], int(found[2]))
                process = self.job.of_pid(line, int(found[2]))
                process.name = process.name or shorten(found[3].rpartition("/")[2])
                process.quotes = process.quotes or [line.quote()]

    def _csv(self, line: LogLine, row: dict[str, str]) -> None:
        index, bus = integer(row.get("index", "")), re.fullmatch(BUS, row.get("pci.bus_id", ""))
        identity = f"GPU-{index}" if index is not None else row.get("uuid") or (bus and bus[0]) or f"GPU-{self._rows}"
        self._rows += 1
        fault = re.search(r"GPU is lost|GPU requires reset|Unknown Error", line.text)
        gpu = Gpu(
            shorten(identity),
            index=index,
            name=shorten(row.get("name", "")),
            bus_id=pci_slot(bus[0]) if bus else "",
            driver=shorten(row.get("driver_version", "")),
            utilisation=integer(row.get("utilization.gpu", "")),
            memory_traffic=integer(row.get("utilization.memory", "")),
            power_w=number(row.get("power.draw", "")),
            power_limit_w=number(row.get("power.limit") or row.get("enforced.power.limit", "")),
            memory_used=integer(row.get("memory.used", ""), MIB),
            memory_total=integer(row.get("memory.total", ""), MIB),
            uncorrected_ecc=integer(row.get("ecc.errors.uncorrected.volatile.total", "")),
            fault=fault[0] if fault else None,
            quotes=(line.quote(),),
        )
        add_gpu(self.job, line, gpu)
        self.job.note_time(line)


def add_gpu(job: LoggedJob, line: LogLine, gpu: Gpu) -> None:
    rounds = job.gpu_rounds.get(line.stream.label) or [{}]
    put(job.gpu_rounds, line.stream.label, rounds, MOST_NAMELESS)
    if gpu.uuid in rounds[-1]:
        keep(rounds, {}, LOOKS_KEPT)
    put(rounds[-1], gpu.uuid, gpu, MOST_GPUS)


def number(text: str) -> float | None:
    found = _NUMBER.match(text)
    return float(found[0]) if found else None


def integer(text: str, unit: int = 1) -> int | None:
    value = number(text)
    return None if value is None else int(value * unit)
