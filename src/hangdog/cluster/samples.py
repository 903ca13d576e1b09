"""Passes each node's samples to the node that compares them, and lets only one node tell each notice."""

import contextlib
import hashlib
import itertools
from pathlib import Path

import msgspec

from ..fs import create, listing, write_atomically
from ..model.samples import NodeSamples
from .identity import NodeIdentity
from .statuses import file_system_time

_decode = msgspec.json.Decoder(NodeSamples).decode


class SampleExchange:
    """The samples and told notices of one launch, in the run folder. Any call may block, or raise OSError."""

    def __init__(self, run_folder: Path, identity: NodeIdentity) -> None:
        launch = run_folder / "cluster" / identity.launch
        self._samples, self._told, self._node = launch / "samples", launch / "notices", identity.node
        for folder in (launch.parent, launch, self._samples, self._told):
            folder.mkdir(0o700, exist_ok=True)
        # Files that are older than this are those of an earlier launch with the same name.
        self._began = 0.0 if identity.launch_is_new else file_system_time(launch)

    def post(self, own: NodeSamples) -> None:
        write_atomically(self._samples / self._node, msgspec.json.encode(own))

    def others(self, attempt: int) -> list[NodeSamples]:
        """Return what the other nodes have last posted in this attempt."""
        found = []
        for name in set(listing(self._samples)) - {self._node}:
            with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
                if self._is_current(path := self._samples / name):
                    found.append(_decode(path.read_bytes()))
        return [each for each in found if each.attempt == attempt]

    def claim(self, identity: tuple[str, str]) -> bool:
        """Return whether this node is the first of the launch that wants to tell a notice."""
        name = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
        for launch in itertools.count():
            if create(path := self._told / f"{name}.{launch}", b""):
                return True
            if self._is_current(path):
                break
        return False

    def _is_current(self, path: Path) -> bool:
        return path.stat().st_mtime >= self._began
