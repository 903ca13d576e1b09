"""Finds the notices that compare ranks, and tells every notice once for the whole job, from a thread of its own."""

import contextlib
import logging
import queue
import threading
import time
from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from ...cluster.identity import NodeIdentity
from ...cluster.samples import SampleExchange
from ...collect.source.reader import SourceReader
from ...deadline import Guard
from ...fs import DEADLINE_S
from ...model.base import Frame
from ...model.notices import Notice
from ...model.samples import NodeSamples, RankSample
from ...notices import JOB_RULES
from .messenger import Messenger
from .publisher import Publisher

FIRST_EXCHANGE_S, EXCHANGE_S = 2.0, 30.0  # The pause doubles, so that a fault of the first steps is told early.
NODES_READ_PER_S = 50
LAST_SAMPLES_S, LAST_POLL_S = 2.0, 0.1
CLOSE_S = 10.0

log = logging.getLogger(__name__)


class NoticeBoard:
    """Takes this node's notices and samples. The node that has rank 0 also gets the samples of all the others."""

    def __init__(self, run_folder: Path, identity: NodeIdentity, messenger: Messenger, publisher: Publisher) -> None:
        self._identity, self._messenger, self._publisher = identity, messenger, publisher
        self._reader = SourceReader(time.time())
        self._inbox: queue.SimpleQueue[Notice | NodeSamples | None] = queue.SimpleQueue()
        self._told: set[tuple[str, str]] = set()
        self._guard = Guard(DEADLINE_S)
        self._exchange: SampleExchange | None = None
        self._others: list[NodeSamples] = []
        self._next_exchange, self._pause_s = 0.0, FIRST_EXCHANGE_S
        self._thread = threading.Thread(target=self._work, args=(run_folder,), daemon=True)
        self._thread.start()

    def post(self, notices: Iterable[Notice], samples: NodeSamples | None = None) -> None:
        for notice in notices:
            self._inbox.put(notice)
        if samples and samples.ranks:
            self._inbox.put(samples)

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join(CLOSE_S)

    def _work(self, run_folder: Path) -> None:
        if self._identity.size > 1:
            with contextlib.suppress(OSError):
                self._exchange = self._guard(SampleExchange, run_folder, self._identity)
        while item := self._inbox.get():
            if isinstance(item, Notice):
                self._tell(item)
            elif ranks := self._pool(item):
                self._judge(ranks)

    def _pool(self, own: NodeSamples) -> list[RankSample]:
        """Return the samples of all nodes if this one leads, and else pass its own on and return none."""
        numbers = {each.rank for each in own.ranks} - {None}
        leads = not numbers or 0 in numbers
        if numbers and self._exchange and (own.is_last or time.monotonic() >= self._next_exchange):
            with contextlib.suppress(OSError):
                if leads:
                    self._others = self._gather(self._exchange, own)
                else:
                    self._guard(self._exchange.post, own)
            self._next_exchange = time.monotonic() + self._pause_s
            self._pause_s = min(2 * self._pause_s, max(EXCHANGE_S, self._identity.size / NODES_READ_PER_S))
        nodes = (each for each in (own, *self._others) if leads and each.attempt == own.attempt)
        return sorted((rank for each in nodes for rank in each.ranks), key=lambda each: each.rank or 0)

    def _gather(self, exchange: SampleExchange, own: NodeSamples) -> list[NodeSamples]:
        """Read the other nodes' samples. At the end of the job, wait a moment for their last ones."""
        deadline = time.monotonic() + LAST_SAMPLES_S
        while True:
            others = self._guard(exchange.others, own.attempt)
            have_ended = len([each for each in others if each.is_last]) >= self._identity.size - 1
            if not own.is_last or have_ended or time.monotonic() > deadline:
                return others
            time.sleep(LAST_POLL_S)

    def _judge(self, ranks: list[RankSample]) -> None:
        for rule in JOB_RULES:
            try:
                for notice in rule(ranks, self._reader):
                    self._tell(notice)
            except Exception:  # A fault in one rule must not silence the others.
                log.exception("the rule %s failed", rule.__module__)

    def _tell(self, notice: Notice) -> None:
        if notice.identity in self._told:
            return
        self._told.add(notice.identity)
        frames = [Frame(at.file, at.line) for at in notice.locations]
        lines = self._reader.read(frames)
        quoted = [
            replace(at, code=lines[frame].source.text) if frame in lines else at
            for at, frame in zip(notice.locations, frames, strict=True)
        ]
        notice = replace(notice, locations=quoted, time=time.time(), node=self._identity.node)
        self._publisher.note(notice)
        if self._is_first(notice):
            self._messenger.tell(notice)

    def _is_first(self, notice: Notice) -> bool:
        """Return whether no other node has told the notice. If the folder cannot say, it is better told twice."""
        try:
            return not self._exchange or self._guard(self._exchange.claim, notice.identity)
        except OSError:
            return notice.kind != "run-folder" or not (self._identity.shares_log and self._identity.index)
