"""The process that watches one job's Ray workers on one node, for a supervisor that is not their parent.

It knows only the workers whose probes report to it, and their descendants. It looks when told to, decides nothing and
ends nothing, and goes when they have gone.
"""

import contextlib
import importlib
import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Mapping
from typing import Any

import msgspec

from ...collect.gpu.nvml import GpuWatcher
from ...collect.kernel import procfs
from ...collect.probe_client.probes import Probes
from ...model.packing import pack
from ...probe.plugins.ray_cluster import NAMESPACE
from ..node import LocalNode
from ..options import Options
from ..process.job import STOPPING, Job
from .messages import Orders, Script, Sighting, Tidings, address

TICK_S, TICKS_A_LETTER, TICKS_A_SAMPLE = 0.25, 4, 20
STORE_S = 5.0
EMPTY_S = 10.0  # without a worker
ORPHANED_S = 600.0  # without a word from the supervisor, as when a detached actor outlives its driver
WARNINGS_KEPT = 8

log = logging.getLogger(__name__)


class Workers(Job):
    """Those that have come to the outpost's door, which is its standard input."""

    def start(self, probes: Probes, variables: Mapping[str, str]) -> None:
        self._probes, self.started, self.last_seen = probes, time.time(), time.monotonic()
        threading.Thread(target=self._answer_the_door, args=(socket.socket(fileno=0),), daemon=True).start()

    def _answer_the_door(self, door: socket.socket) -> None:
        while True:
            with contextlib.suppress(ConnectionError), door.accept()[0] as caller:
                self.last_seen = time.monotonic()
                caller.sendall(os.fsencode(self._probes.folder))

    def pids(self, helper: int | None = None) -> list[int]:
        probed = list(self._probes.pages)
        return list(dict.fromkeys([*probed, *(each for pid in probed for each in procfs.descendants(pid))]))

    def _receive(self, received: signal.struct_siginfo) -> None:
        self.ended |= received.si_signo in STOPPING


class Outpost:
    def __init__(self, key: str, workers: Workers, node: LocalNode, name: str) -> None:
        self._key, self._workers, self._node = key, workers, node
        self._own, self._tidings, self._orders = os.urandom(6).hex(), Tidings(name), Orders()
        self._store: Any = None
        self._heard, self._signs = time.monotonic(), 0
        self._sighting: bytes | None = None  # the address of the last

    def run(self) -> None:
        workers, ticks = self._workers, 0
        while not workers.ended:
            now = time.monotonic()
            if now - workers.last_seen > EMPTY_S or now - self._heard > ORPHANED_S:
                break
            try:
                self._tick(ticks)
            except Exception as error:  # the store may be out of reach for a while
                self._complain(error)
            workers.wait(TICK_S)
            ticks += 1
        with contextlib.suppress(Exception):
            for letter in (("tidings", self._own), ("orders",), ("script",)):
                self._delete(address(self._key, *letter))
            self._delete(self._sighting)

    def _complain(self, error: Exception) -> None:
        """Once for each kind: in the raylet's log, and to the supervisor if it can still be told."""
        if (warning := f"hangdog's outpost failed with {type(error).__name__}") not in self._tidings.warnings:
            log.warning(warning, exc_info=error)
            self._tidings.warnings.append(warning)

    def _tick(self, ticks: int) -> None:
        if ticks % TICKS_A_LETTER == 0:
            self._take_stock(sample=ticks % TICKS_A_SAMPLE == 0)
        if not (self._store or self._connect()):
            return
        if ticks % TICKS_A_LETTER == 0:
            self._put(address(self._key, "tidings", self._own), self._tidings)
        if letter := self._get("orders"):
            self._follow(msgspec.json.decode(letter, type=Orders))

    def _take_stock(self, sample: bool) -> None:
        (pulse, books), tidings = self._node.tick(sample), self._tidings
        if self._node.probes.pages:
            self._workers.last_seen = time.monotonic()
        self._signs += books.works_unseen
        tidings.beat, tidings.progress, tidings.life = tidings.beat + 1, pulse.progress, pulse.life + self._signs
        tidings.patience_s, tidings.ranks = pulse.patience_s, books.ranks
        tidings.warnings = [*tidings.warnings, *books.warnings][-WARNINGS_KEPT:]

    def _connect(self) -> bool:
        """False until some worker has noted where the store is."""
        pages = self._node.probes.pages.values()
        if place := next((page.notes["ray_store"] for page in pages if "ray_store" in page.notes), None):
            self._store = importlib.import_module("ray._raylet").GcsClient(address=place)
        return self._store is not None

    def _follow(self, orders: Orders) -> None:
        before, self._orders = self._orders, orders
        if orders.beat != before.beat:
            self._heard = time.monotonic()
        if orders.work_samples != before.work_samples:
            self._node.watch_work(orders.limit_s)
        if orders.looks != before.looks:
            self._look(orders)

    def _look(self, orders: Orders) -> None:
        if not self._node.texts and (letter := self._get("script")):
            script = msgspec.json.decode(letter, type=Script)
            self._node.texts[script.file] = script.text
        evidence, collective_s = self._node.look(orders.thorough, orders.stalled)
        earlier, self._sighting = self._sighting, address(self._key, "sightings", orders.looks, self._own)
        self._put(self._sighting, Sighting(msgspec.Raw(pack(evidence)), collective_s))
        self._delete(earlier)

    def _get(self, name: str) -> bytes | None:
        letter: bytes | None = self._store.internal_kv_get(address(self._key, name), NAMESPACE, STORE_S)
        return letter

    def _put(self, where: bytes, letter: msgspec.Struct) -> None:
        self._store.internal_kv_put(where, msgspec.json.encode(letter), True, NAMESPACE, STORE_S)

    def _delete(self, where: bytes | None) -> None:
        if where:
            self._store.internal_kv_del(where, False, NAMESPACE, STORE_S)


def main() -> None:
    workers, name = Workers(), socket.gethostname()
    with (
        contextlib.closing(GpuWatcher(name)) as gpus,
        contextlib.closing(LocalNode(name, workers, gpus, Options())) as node,
    ):
        workers.start(node.probes, {})
        Outpost(sys.argv[1], workers, node, name).run()
