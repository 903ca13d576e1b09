"""Fetches every stack of a running job through its run folder: a request is a folder, and each node adds a file."""

import contextlib
import shutil
import tempfile
import threading
import time
from collections.abc import Collection
from pathlib import Path

import msgspec

from ..deadline import Guard
from ..fs import DEADLINE_S, listing, write_atomically
from ..model.evidence import Evidence
from ..model.packing import EvidenceUnpacker
from .identity import NodeIdentity
from .pooling import Pool, pack_for_leader
from .shared_log import IDLE_POLL_S

REQUESTS = "stacks"
ALONE_POLL_S = 2.0
ANSWER_S = 30.0


class StackRequests:
    """Answers the requests of `hangdog status --stacks` for a supervisor, on a thread of its own."""

    def __init__(self, run_folder: Path, identity: NodeIdentity) -> None:
        self.wanted = False
        self._folder = run_folder / REQUESTS
        self._identity = identity
        self._answer = b""
        self._answered = threading.Event()
        threading.Thread(target=self._serve, daemon=True).start()

    def answer(self, evidence: Evidence) -> None:
        self.wanted, self._answer = False, bytes(pack_for_leader(evidence, self._identity.size, history=False))
        self._answered.set()

    def _serve(self) -> None:
        served: set[str] = set()
        while True:
            time.sleep(ALONE_POLL_S if self._identity.size == 1 else IDLE_POLL_S)
            try:
                requests = set(listing(self._folder))
            except OSError:
                continue
            new, served = requests - served, requests
            if new:
                self._answered.clear()
                self.wanted = True
                self._answered.wait()
            for request in new:
                with contextlib.suppress(OSError):
                    write_atomically(
                        self._folder / request / file_stem(self._identity.node, self._identity.launch), self._answer
                    )


def file_stem(node: str, launch: str) -> str:
    """Return `node@launch`, a file name that stays unique when several launches of a job share a run folder."""
    return f"{node}@{launch}" if launch else node


def ask_for_stacks(run_folder: Path, nodes: Collection[str], launch: str) -> Evidence:
    guard, pool = Guard(DEADLINE_S), Pool(EvidenceUnpacker())
    request = Path(guard(tempfile.mkdtemp, "", "", run_folder / REQUESTS))
    waiting, deadline = {file_stem(node, launch): node for node in nodes}, time.monotonic() + ANSWER_S
    try:
        while waiting and time.monotonic() < deadline:
            time.sleep(0.2)
            for name in waiting.keys() & guard(listing, request):
                pool.add(waiting.pop(name), msgspec.Raw(guard((request / name).read_bytes)))
    finally:
        guard(shutil.rmtree, request, True)
    return pool.evidence(silent=set(nodes) - pool.nodes)
