"""Parses the kernel's log, from dmesg, journalctl or syslog."""

import re
import signal
from collections.abc import Hashable

from ....libraries.torch_data import WORKER_NAME
from ....model.events import IommuFault, KernelStall, OomKill, Xid
from ....model.gpus import pci_slot
from ....model.processes import Exit
from ..job import MOST_EVENTS, LoggedJob, Parser, keep, put
from ..lines import LogLine, shorten
from ..stamps import find_stamp

FELL_OFF_THE_BUS = 79
BOOT_S = 600
MOST_IDLE_LINES = 2000  # that are read on only for their time stamps
_BUS = r"(?:[\da-fA-F]{4,8}:)?[\da-fA-F]{2}:[\da-fA-F]{2}"
_XID = re.compile(rf"(S?)Xid \((?:PCI:)?({_BUS})[.\d]*\): (\d{{1,6}})(?:, pid='?(\d{{1,9}}))?")
_GPU = re.compile(rf"(?:NVRM: .{{0,20}}?|\bnvidia )({_BUS})")
_IOMMU = re.compile(rf"IO_PAGE_FAULT(?: device=({_BUS}))?|DMAR: .{{0,40}}Request device \[(?:0x)?({_BUS})")
_DRIVER = re.compile(rf"([\w-]{{1,30}}) ({_BUS})\.\d: ")
_KILLED = re.compile(r"Killed process (\d{1,9}) \((.{1,32}?)\)")
_MEMORY = re.compile(r"memory: usage (\d{1,15})kB, limit (\d{1,15})kB")
_BLOCKED = re.compile(r"(?:task |stuck for \d+s! \[)(.{1,32}):(\d{1,9})(?: blocked for more than \d+ seconds|\])")
_SEGFAULT = re.compile(r"\b(pt_\w{1,16})\[(\d{1,9})\]: segfault at")  # only torch's names show that it was a job's
_LINK = re.compile(r"([\w.-]{1,32}):? (?:NIC )?Link (?:is )?([Uu]p|[Dd]own)\b")
_DMESG_STAMP = re.compile(r"\[\w{3} \w{3} .{11} \d{4}\]")  # of `dmesg -T`
_SERVER = re.compile(r"nfs: server (\S{1,100}) (not responding|OK)")
_SYMBOL = re.compile(r"\+0x[\da-f]+/0x[\da-f]+(?: \[(\w+)\])?|Call Trace:|state:D|<TASK>")
_FILE_SYSTEMS = ("nfs", "sunrpc", "lustre", "ptlrpc", "fuse", "ceph", "cifs", "mmfs", "beegfs", "xfs", "ext4")


class Kernel(Parser):
    PRIORITY_TRIGGERS = (b"xid (", b"killed process")
    TRIGGERS = (
        b"nvrm: ", b"io_page_fault", b"dmar: [", b"memory: usage", b"blocked for more",
        b"nfs: server", b"soft lockup", b"segfault at", b"link up", b"link down", b"link is ", b"nvidia 0000:",
    )  # fmt: skip

    def __init__(self, job: LoggedJob) -> None:
        super().__init__(job)
        self._gpu = ""  # the last that the driver spoke of
        self._memory: tuple[int, int] | None = None
        self._blocked: KernelStall | None = None
        self._latest: LogLine | None = None
        self._idle = 0
        self._gpus: dict[str, None] = {}
        self._dated: dict[Hashable, tuple[Xid | OomKill | KernelStall, LogLine]] = {}

    def feed(self, line: LogLine) -> bool:
        text = line.text
        own = line.uptime is not None or bool(line.host or _DMESG_STAMP.match(line.stamp))
        self._latest = line if own else self._latest
        if found := _GPU.search(text):
            self._gpu = pci_slot(found[1])
            put(self._gpus, self._gpu, None, MOST_EVENTS)
        if self._device(line) or self._death(line) or self._stall(line, own):
            line.claimed = True
            return True
        line.claimed |= line.uptime is not None or bool(line.host)
        if own:
            self._idle += 1
        return "NVRM: " in text or (own and self._idle < MOST_IDLE_LINES)  # its end shows how old the rest is

    def _device(self, line: LogLine) -> bool:
        """Record a GPU Xid or IOMMU fault from a kernel log line, and return whether the line reports one."""
        if found := _XID.search(line.text):
            self._xid(line, Xid(int(found[3]), pci_slot(found[2]), int(found[4]) if found[4] else None, bool(found[1])))
        elif "fallen off the bus" in line.text:
            if (self._gpu, FELL_OFF_THE_BUS) not in self._dated:
                self._xid(line, Xid(FELL_OFF_THE_BUS, self._gpu))
        elif found := _IOMMU.search(line.text):
            self._iommu(line, found[1] or found[2])
        else:
            return False
        return True

    def _death(self, line: LogLine) -> bool:
        """Record an out-of-memory kill or a segfault from a kernel log line, and return whether it is about one."""
        if found := _MEMORY.search(line.text):
            self._memory = (int(found[1]) * 1024, int(found[2]) * 1024)
        elif found := _KILLED.search(line.text):
            (peak, limit), self._memory = self._memory or (None, None), None
            kill = OomKill(int(found[1]), shorten(found[2]), limit, peak, node=line.host, quotes=(line.quote(),))
            self.job.add(kill, kill.pid)
            put(self._dated, ("kill", kill.pid), (kill, line), MOST_EVENTS)
        elif found := _SEGFAULT.search(line.text):
            dead = self.job.of_pid(line, int(found[2]))
            dead.name, dead.child = found[1], dead.child or found[1] == WORKER_NAME
            keep(dead.exits, Exit(-signal.SIGSEGV, quotes=(line.quote(),)))
        return bool(found)

    def _stall(self, line: LogLine, own: bool) -> bool:
        """Record a network link change, stuck file server or hung task, and return whether the line reports one."""
        if own and (found := _LINK.search(line.text)):
            self._link(line, found[1], up=found[2].lower() == "up")
        elif found := _SERVER.search(line.text):
            stall = KernelStall("file-server", shorten(found[1]), None, "file-system", found[2] == "OK", node=line.host)
            stall.quotes = (line.quote(),)
            self.job.add(stall, stall.name)
        elif found := _BLOCKED.search(line.text):
            self._blocked = KernelStall(
                "task", shorten(found[1]), int(found[2]), node=line.host, quotes=(line.quote(),)
            )
            self.job.add(self._blocked, self._blocked.pid)
            put(self._dated, ("task", self._blocked.pid), (self._blocked, line), MOST_EVENTS)
        elif self._blocked and (found := _SYMBOL.search(line.text)):
            self._symbol(line, self._blocked, found[1] or "")
        return bool(found)

    def close(self) -> None:
        for fault, _ in self.job.events.get(IommuFault, {}).values():
            if isinstance(fault, IommuFault) and fault.device in self._gpus:
                fault.driver = fault.driver or "nvidia"  # Intel's message names only the address
        latest = self._latest
        for event, line in self._dated.values():
            if latest and latest.uptime is not None and line.uptime is not None:
                event.age_s = max(0.0, round(latest.uptime - line.uptime, 3))
            elif latest and (end := find_stamp(latest.stamp)) and (start := find_stamp(line.stamp)):
                event.age_s = max(0, end.since(start))

    def _xid(self, line: LogLine, xid: Xid) -> None:
        xid.node, xid.quotes = line.host, (line.quote(),)
        put(self._dated, (xid.gpu, xid.code), (xid, line), MOST_EVENTS)
        self.job.add(xid, (xid.node, xid.gpu, xid.code))

    def _link(self, line: LogLine, name: str, up: bool) -> None:
        """Record that a network link went up or down. Ignore one that is down at boot, as an unplugged port is."""
        key = (line.host, "link", name)
        if up or key in self._dated or (line.uptime or 0) > BOOT_S:
            stall = KernelStall("link", name, ended=up, node=line.host, quotes=(line.quote(),))
            self.job.add(stall, key)
            put(self._dated, key, (stall, line), MOST_EVENTS)

    def _iommu(self, line: LogLine, device: str | None) -> None:
        named = _DRIVER.search(line.text)
        device = pci_slot(device or named[2]) if named else pci_slot(device) if device else ""
        fault = IommuFault(device, named[1] if named else "", node=line.host, quotes=(line.quote(),))
        if before := self.job.earlier(IommuFault, (line.host, device)):
            fault.count += before.count
        self.job.add(fault, (line.host, device))

    def _symbol(self, line: LogLine, stall: KernelStall, module: str) -> None:
        leftover = "? " in line.text  # an address that merely lay on the stack
        if not stall.subsystem and not leftover and module.startswith(("nvidia", *_FILE_SYSTEMS)):
            stall.subsystem = "gpu" if module.startswith("nvidia") else "file-system"
            stall.quotes += (line.quote(),)
