"""Parses the messages of Gloo and of the rendezvous store, inside a traceback or by themselves."""

import re

from ....model.events import Absent, StoreTimeout
from ....model.processes import Error, ErrorKind
from ..job import MOST_RANKS, LoggedJob, Parser, keep
from ..lines import LogLine, shorten
from ..stamps import Stamp, find_stamp

UNRESOLVED_S = 120  # a job that goes on to connect often warns of it for a moment

_CONNECT = re.compile(
    r"client socket has (?:timed out after \w+ while trying to connect|failed to connect to any network address) "
    r"(?:to|of) \(([^,\s]{1,200}), (\d{1,5})\)|connect\(\) timed out"
)
_UNRESOLVED = re.compile(r"network addresses of \(([^,\s]{1,200}), (\d{1,5})\) cannot be retrieved")
_JOINING = re.compile(r"GLOBAL_RANK: (\d{1,7}), MEMBER: \d+/(\d{1,7})")  # Lightning
_CLIENTS = re.compile(r"waiting for clients\. (\d{1,7})/(\d{1,7}) clients joined")
_BARRIER = re.compile(
    r"store based barrier.{0,200}?world_size=(\d{1,7}), (?:worker_count|num_workers_joined)=(\d{1,7})"
)
_BARRIER_RANK = re.compile(r"(?:on|for) rank: (\d{1,7})")
_KEY = re.compile(r"wait timeout after \d+ms, keys|Socket Timeout|retrieving ncclUniqueId|RendezvousTimeoutError")
_SETTER = re.compile(r"ncclUniqueId from \[(0)\] via c10d key-value store by key '0'")  # other keys: a sub-group's
_ABSENT = re.compile(r"Ranks? ([\d, ]{1,900}) failed to pass monitoredBarrier")
_GLOO = re.compile(r"gloo/[\w/]{1,60}\.(?:cc|h):\d+\]|Timed out waiting \d+ms for \w+ operation|Gloo connectFullMesh")
_RANK = re.compile(r"(?i)\brank[ =:]{0,2}(\d{1,7})\b")


class Store(Parser):
    TRIGGERS = (
        b"error", b"timed out", b"client socket", b"based barrier", b"monitoredbarrier", b"gloo/", b"member: ",
        b"processes registered",
    )  # fmt: skip

    def __init__(self, job: LoggedJob) -> None:
        super().__init__(job)
        self._unresolved: Stamp | None = None  # since when

    def feed(self, line: LogLine) -> None:
        if (not line.claimed or "Rank" in line.text) and not self._connecting(line) and not self._joining(line):
            self._collective(line)

    def _connecting(self, line: LogLine) -> bool:
        """Record a rendezvous store that cannot be reached, and return whether the line reports one."""
        if found := _CONNECT.search(line.text):
            self._timeout(line, StoreTimeout("connect", shorten(f"{found[1]}:{found[2]}") if found[1] else ""))
        elif (found := _UNRESOLVED.search(line.text)) and (now := find_stamp(line.text) or find_stamp(line.stamp)):
            self._unresolved = self._unresolved or now
            if now.since(self._unresolved) >= UNRESOLVED_S:
                self._timeout(line, StoreTimeout("connect", shorten(f"{found[1]}:{found[2]}")))
        return bool(found)

    def _joining(self, line: LogLine) -> bool:
        """Record a wait for other ranks at the rendezvous store, and return whether the line is about one."""
        text = line.text
        if (found := _JOINING.search(text)) and int(found[2]) <= MOST_RANKS:
            joining = StoreTimeout("clients", expected=int(found[2]), quotes=(line.quote(),))
            self.job.add(joining, "joining", self.job.of_rank(int(found[1])))
        elif found := _CLIENTS.search(text):
            if line.rank is None:
                self.job.of_line(line).rank = 0  # only the store's host counts its clients
            self._timeout(line, StoreTimeout("clients", joined=int(found[1]), expected=int(found[2])))
        elif found := _BARRIER.search(text):
            self._timeout(line, StoreTimeout("clients", joined=int(found[2]), expected=int(found[1])))
        elif _KEY.search(text):
            setter = _SETTER.search(text)
            self._timeout(line, StoreTimeout("key", ranks=(int(setter[1]),) if setter else ()))
        elif "Completed store-based barrier" in text or "All distributed processes registered" in text:
            self.job.events.pop(StoreTimeout, None)
        else:
            return False
        return True

    def _collective(self, line: LogLine) -> None:
        text = line.text
        if found := _ABSENT.search(text):
            ranks = tuple(map(int, re.findall(r"\d{1,7}", found[1])))
            self.job.add(Absent(ranks, quotes=(line.quote(),)), ranks, self.job.of_line(line))
        elif (found := _GLOO.search(text)) and "Error: " not in text:  # with a type, it is the traceback parser's
            named = _RANK.search(text, 0, found.start()) if line.rank is None else None
            owner = self.job.of_rank(int(named[1])) if named else self.job.of_line(line)
            kind: ErrorKind = "uncaught" if "what():" in text else "logged"
            keep(owner.errors, Error(kind, "RuntimeError", shorten(text[found.start() :]), quotes=(line.quote(),)))
            self.job.note_time(line)

    def _timeout(self, line: LogLine, event: StoreTimeout) -> None:
        named = _BARRIER_RANK.search(line.text)
        if (event.expected or 0) > MOST_RANKS:
            return
        event.quotes = (line.quote(),)
        self.job.add(event, event.kind, self.job.of_rank(int(named[1])) if named else self.job.of_line(line))
        self.job.world(event.expected or 0)
        self.job.note_time(line)
