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
from ...notices import blind_spot
from ...probe.plugins.ray_cluster import NAMESPACE
from ..node import LocalNode
from ..options import Options
from ..process.job import STOPPING, Job
from .messages import AgentHeartbeat, LookResult, Orders, Script, store_key

TICK_S, TICKS_A_HEARTBEAT, TICKS_A_SAMPLE = 0.25, 4, 20
STORE_S = 5.0
EMPTY_S = 10.0  # without a worker
ORPHANED_S = 600.0  # without a word from the supervisor, as when a detached actor outlives its driver
NOTICES_KEPT = 8

log = logging.getLogger(__name__)


class RayWorkers(Job):
    """The Ray workers that have connected to the agent's listening socket, which is its standard input."""

    def start(self, probes: Probes, variables: Mapping[str, str]) -> None:
        self._probes, self.started, self.last_seen = probes, time.time(), time.monotonic()
        threading.Thread(target=self._tell_workers_the_folder, args=(socket.socket(fileno=0),), daemon=True).start()

    def _tell_workers_the_folder(self, listener: socket.socket) -> None:
        while True:
            with contextlib.suppress(ConnectionError), listener.accept()[0] as caller:
                self.last_seen = time.monotonic()
                caller.sendall(os.fsencode(self._probes.folder))

    def pids(self, helper: int | None = None) -> list[int]:
        probed = list(self._probes.pages)
        return list(dict.fromkeys([*probed, *(each for pid in probed for each in procfs.descendants(pid))]))

    def _receive(self, received: signal.struct_siginfo) -> None:
        self.ended |= received.si_signo in STOPPING


class RayAgent:
    """Runs on a Ray node to send its workers' progress to the job's supervisor, and their snapshots on request."""

    def __init__(self, key: str, workers: RayWorkers, node: LocalNode, name: str) -> None:
        self._key, self._workers, self._node = key, workers, node
        self._own, self._heartbeat, self._orders = os.urandom(6).hex(), AgentHeartbeat(name), Orders()
        self._store: Any = None
        self._heard, self._signs = time.monotonic(), 0
        self._last_look_key: bytes | None = None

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
            for message in (("heartbeat", self._own), ("orders",), ("script",)):
                self._delete(store_key(self._key, *message))
            self._delete(self._last_look_key)

    def _complain(self, error: Exception) -> None:
        """Report each kind of error once: in the raylet's log, and to the supervisor if it can still be told."""
        text = f"hangdog's agent failed with {type(error).__name__}"
        if (notice := blind_spot.notice(text, text)) not in self._heartbeat.notices:
            log.warning(text, exc_info=error)
            self._heartbeat.notices.append(notice)

    def _tick(self, ticks: int) -> None:
        if ticks % TICKS_A_HEARTBEAT == 0:
            self._update_heartbeat(sample=ticks % TICKS_A_SAMPLE == 0)
        if not (self._store or self._connect()):
            return
        if ticks % TICKS_A_HEARTBEAT == 0:
            self._put(store_key(self._key, "heartbeat", self._own), self._heartbeat)
        if message := self._get("orders"):
            self._follow(msgspec.json.decode(message, type=Orders))

    def _update_heartbeat(self, sample: bool) -> None:
        (pulse, result), heartbeat = self._node.tick(sample), self._heartbeat
        if self._node.probes.pages:
            self._workers.last_seen = time.monotonic()
        if result.works_unseen:
            self._signs += 1
        heartbeat.beat += 1
        heartbeat.progress, heartbeat.life = pulse.progress, pulse.life + self._signs
        heartbeat.patience_s, heartbeat.ranks = pulse.patience_s, result.ranks
        heartbeat.notices = [*heartbeat.notices, *result.notices][-NOTICES_KEPT:]
        heartbeat.samples = result.samples or heartbeat.samples

    def _connect(self) -> bool:
        """Connect to Ray's key-value store. Return False until some worker has noted its address."""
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
        if not self._node.texts and (message := self._get("script")):
            script = msgspec.json.decode(message, type=Script)
            self._node.texts[script.file] = script.text
        evidence, collective_s = self._node.look(orders.thorough, orders.stalled)
        earlier, self._last_look_key = self._last_look_key, store_key(self._key, "looks", orders.looks, self._own)
        self._put(self._last_look_key, LookResult(msgspec.Raw(pack(evidence)), collective_s))
        self._delete(earlier)

    def _get(self, name: str) -> bytes | None:
        message: bytes | None = self._store.internal_kv_get(store_key(self._key, name), NAMESPACE, STORE_S)
        return message

    def _put(self, where: bytes, message: msgspec.Struct) -> None:
        self._store.internal_kv_put(where, msgspec.json.encode(message), True, NAMESPACE, STORE_S)

    def _delete(self, where: bytes | None) -> None:
        if where:
            self._store.internal_kv_del(where, False, NAMESPACE, STORE_S)


def main() -> None:
    workers, name = RayWorkers(), socket.gethostname()
    with (
        contextlib.closing(GpuWatcher(name)) as gpus,
        contextlib.closing(LocalNode(name, workers, gpus, Options())) as node,
    ):
        workers.start(node.probes, {})
        RayAgent(sys.argv[1], workers, node, name).run()
