"""Samples the stack of each training thread at random moments, from a thread of its own.

The samples are no sign of life, and are kept apart from the evidence of a hang. A process has at most one request
to answer, so one that cannot answer does not find a heap of them in front of a look's.
"""

import contextlib
import logging
import marshal
import os
import random
import socket
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median_low

from ...model.gpus import Gpu
from ...model.pace import CostlyLine, Pace, Part, Split
from ...probe import wire
from ..probe_client.probes import Message, Page, Probes
from .pace import PaceMeter
from .spots import SpotReader, ThreadLoad

STARTUP_S, QUICKEST_S, USUAL_S, RAREST_S = 0.5, 0.2, 2.0, 10.0  # mean times between two samples of a process
AGE_PER_INTERVAL, QUIET_PER_INTERVAL = 300, 10
MOST_CPU_SHARE = 0.002  # that answering may take of a process's time
LOST_S = 10.0
MOST_STARTING, MOST_WORKERS_ASKED, MOST_KEPT = 16, 3, 256

log = logging.getLogger(__name__)


@dataclass
class _Sampled:
    """The samples of one process, and what decides when it is asked for the next."""

    page: Page
    load: ThreadLoad
    spots: SpotReader = field(default_factory=SpotReader)
    pace: PaceMeter = field(default_factory=PaceMeter)
    split: Split = field(default_factory=lambda: defaultdict(float))
    lines: dict[tuple[Part, str, int], CostlyLine] = field(default_factory=dict)
    costliest: dict[Part, CostlyLine] = field(default_factory=dict)
    costs_s: deque[float] = field(default_factory=lambda: deque([0.0], maxlen=5))
    cpu_s: float = 0.0
    progress: int = 0
    answered: float = field(default_factory=time.monotonic)
    moved: float = field(default_factory=time.monotonic)
    due: float = 0.0
    asked_at: int | None = None  # its progress when it was sent the request that it has yet to answer

    def interval_s(self) -> float:
        """Return the mean time to the next sample, which is short only while the training is young or has slowed."""
        usual_s = min(max(self.pace.age_s / AGE_PER_INTERVAL, QUICKEST_S), USUAL_S) if self.progress else STARTUP_S
        wanted_s = QUICKEST_S if self.pace.is_slowing else usual_s
        quiet_s = self.answered - self.moved
        return min(max(wanted_s, quiet_s / QUIET_PER_INTERVAL, median_low(self.costs_s) / MOST_CPU_SHARE), RAREST_S)


class Sampler:
    """Estimates where each trainer's time goes, and follows its pace."""

    def __init__(self, probes: Probes) -> None:
        self._probes = probes
        self._lock = threading.Lock()
        self._sampled: dict[int, _Sampled] = {}  # kept after a process has gone, for its last status
        self._targets: list[_Sampled] = []
        self._pages: list[Page] = []
        self._workers: dict[int, tuple[_Sampled, ThreadLoad]] = {}  # that have yet to answer, with their trainers
        self._loads: dict[int, ThreadLoad] = {}
        self._thread: threading.Thread | None = None
        self._is_closed = False

    def follow(self, trainers: Sequence[Page]) -> None:
        """Sample these trainers from now on. Until one of them moves, any process that has torch may become one."""
        pages, chosen = list(self._probes.pages.values()), list(trainers)
        if not any(page.progress for page in trainers):
            starting = (page for page in pages if "has_torch" in page.notes and page not in trainers)
            chosen += [page for page in starting if "ready_ns" not in page.notes][:MOST_STARTING]
        with self._lock:
            for page in chosen:
                if page.pid not in self._sampled or self._sampled[page.pid].page is not page:
                    self._sampled[page.pid] = _Sampled(page, ThreadLoad(page.pid))
            self._targets, self._pages = [self._sampled[page.pid] for page in chosen], pages
            for pid in [pid for pid, each in self._sampled.items() if each.page.gone_at][:-MOST_KEPT]:
                del self._sampled[pid]
        if chosen and not self._thread:
            self._thread = threading.Thread(target=self._work, daemon=True)
            self._thread.start()

    def note_gpus(self, gpus: Iterable[Gpu], users: Mapping[str, int]) -> None:
        """Add a reading of each GPU to the pace of the process that `users` names for its UUID."""
        with self._lock:
            for pid, gpu in {users[gpu.uuid]: gpu for gpu in gpus if gpu.uuid in users}.items():
                if pid in self._sampled:
                    self._sampled[pid].pace.add_gpu(gpu)

    def time_of(self, pid: int) -> tuple[Split, dict[Part, CostlyLine]]:
        """Return a process's seconds in each part since it was first sampled, and the costliest line of each."""
        with self._lock:
            found = self._sampled.get(pid)
            return (dict(found.split), dict(found.costliest)) if found else ({}, {})

    def startup_line(self) -> dict[Part, CostlyLine]:
        """Return the costliest line of the newest process that has one, while none has become a trainer."""
        with self._lock:
            return next((dict(each.costliest) for each in reversed(self._sampled.values()) if each.costliest), {})

    def pace_of(self, pid: int) -> Pace | None:
        with self._lock:
            return self._sampled[pid].pace.summary() if pid in self._sampled else None

    def close(self) -> None:
        self._is_closed = True

    def _work(self) -> None:
        try:
            with self._probes.reply_socket() as channel:
                while not self._is_closed:
                    now, targets = time.monotonic(), self._targets
                    for each in targets:
                        self._ask_if_due(channel, each, now)
                    next_due = min((each.due for each in targets), default=now + STARTUP_S)
                    channel.settimeout(min(max(next_due - now, 0.001), STARTUP_S))
                    with contextlib.suppress(TimeoutError):
                        data, sender = channel.recvfrom(wire.CHUNK)
                        self._take(channel, int(os.path.basename(sender).removesuffix(wire.SOCKET)), data)
        except Exception:  # A fault here costs the figures, and nothing else.
            log.exception("stacks are no longer sampled")

    def _ask_if_due(self, channel: socket.socket, sampled: _Sampled, now: float) -> None:
        if now >= sampled.due:
            sampled.due = now + LOST_S
            # A process that has moved since it was asked could have answered, so that request was lost.
            if sampled.asked_at != sampled.page.progress and self._ask(channel, sampled.page, sampled.load):
                sampled.asked_at = sampled.page.progress

    def _ask(self, channel: socket.socket, page: Page, load: ThreadLoad) -> bool:
        if page.gone_at or "ended" in page.notes or page.must_not_be_asked:
            return False
        load.read()  # This comes first, since a thread that finds the GIL taken goes to sleep.
        try:
            channel.setblocking(False)
            channel.sendto(wire.encode({"ask": "sample"}), self._probes.file(page.pid, wire.SOCKET))
        except OSError:
            return False
        return True

    def _take(self, channel: socket.socket, pid: int, data: bytes) -> None:
        try:
            answer: Message = marshal.loads(data)
        except (ValueError, EOFError, TypeError):  # It was too long for one datagram.
            return
        if not isinstance(answer, dict) or "failed" in answer:
            return
        if pid in self._workers:
            trainer, load = self._workers.pop(pid)
            trainer.spots.note_worker(answer, load)
        elif (sampled := self._sampled.get(pid)) and self._add(sampled, answer):
            self._ask_workers(channel, sampled)

    def _add(self, sampled: _Sampled, answer: Message) -> bool:
        """Let a sample stand for the time since the one before. Return whether it waits for a loader's workers."""
        now, page = time.monotonic(), sampled.page
        seconds, sampled.answered = now - sampled.answered, now
        sample = sampled.spots.read(answer, page.notes, sampled.load, seconds)
        if page.progress != sampled.progress:
            sampled.progress, sampled.moved = page.progress, now
        sampled.costs_s.append(answer["cpu_s"] - sampled.cpu_s)
        sampled.cpu_s, sampled.load.tid, part = answer["cpu_s"], answer["tid"], sample.spot.part
        with self._lock:
            sampled.pace.add(sample)
            sampled.split[part] += seconds
            for at in sample.spot.frames[:1]:
                before = sampled.lines.get((part, at.file, at.line))
                line = CostlyLine(at.file, at.line, at.function, seconds + (before.seconds if before else 0.0))
                sampled.lines[part, at.file, at.line] = line
                sampled.costliest[part] = max(line, sampled.costliest.get(part, line), key=lambda each: each.seconds)
        # At a fixed interval, the samples could all fall on the same line of a regular step.
        sampled.due, sampled.asked_at = now + sampled.interval_s() * random.uniform(0.25, 1.75), None
        return sample.awaits_workers

    def _ask_workers(self, channel: socket.socket, trainer: _Sampled) -> None:
        workers = {page.pid: page for page in self._pages if "ready_ns" in page.notes}
        self._workers = {pid: each for pid, each in self._workers.items() if pid in workers}
        self._loads = {pid: self._loads.get(pid) or ThreadLoad(pid) for pid in workers}
        own = [page for page in workers.values() if page.notes["parent"] == trainer.page.pid]
        for page in random.sample(own, min(len(own), MOST_WORKERS_ASKED)):
            if page.pid not in self._workers and self._ask(channel, page, self._loads[page.pid]):
                self._workers[page.pid] = (trainer, self._loads[page.pid])
