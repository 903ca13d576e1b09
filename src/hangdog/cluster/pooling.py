"""Packs each node's evidence for sending, and merges it into the evidence of one job on one clock."""

import time
import zlib
from collections.abc import Collection, Iterator

import msgspec
from msgspec.structs import replace

from ..model.base import Source
from ..model.collectives import Group, Operation
from ..model.digests import EVERYONE, Digest
from ..model.events import AnyEvent
from ..model.evidence import FORMAT, Evidence, Series, Snapshot
from ..model.gpus import Gpu
from ..model.nodes import Launch
from ..model.packing import EvidenceUnpacker, pack
from ..model.processes import Descriptor, Process
from ..model.threads import Polled
from .folding import fold

FULL_DETAIL_NODES = 64  # a larger job shares less of what no verdict depends on
FEW_POINTS, FEW_FINISHED = 8, 1
MOST_GAPS = 20


class _Compressed(msgspec.Struct):
    """One node's compressed evidence, with a summary from which the leading node decides whether to unpack it."""

    digest: Digest | None = None
    deflated: bytes = b""


def pack_for_leader(evidence: Evidence, nodes: int, history: bool, digest: Digest | None = None) -> msgspec.Raw:
    """Serialise one node's evidence for the node that leads the diagnosis, with less detail in a job of many nodes."""
    (snapshot,) = evidence.snapshots
    brief = nodes > FULL_DETAIL_NODES
    processes = tuple(_slim(process, brief) for process in snapshot.processes)
    series = evidence.history if history else ()
    if brief:
        failed = {process.pid for process in processes if process.exit and process.exit.code}
        series = tuple(_thin(each) for each in series if each.metric == "steps" or each.pid in failed)
    packed = pack(replace(evidence, snapshots=(replace(snapshot, processes=processes),), history=series))
    return msgspec.Raw(msgspec.json.encode(_Compressed(digest, zlib.compress(packed))) if digest else packed)


def _slim(process: Process, brief: bool) -> Process:
    memberships = tuple(replace(each, finished=_slim_finished(each.finished, brief)) for each in process.memberships)
    descriptors = None if process.descriptors is None else dict(_worth_sending(process, process.descriptors))
    return replace(process, memberships=memberships, descriptors=descriptors)


def _slim_finished(finished: tuple[Operation, ...], brief: bool) -> tuple[Operation, ...]:
    """Return a rank's finished collectives without their stacks; if `brief`, only the last, unless any ran on a GPU,
    where a peer may still wait under their numbers."""
    kept = finished[-FEW_FINISHED:] if brief and not any(each.on_gpu for each in finished) else finished
    return tuple(replace(operation, stack=()) for operation in kept)


def _worth_sending(process: Process, descriptors: dict[int, Descriptor]) -> Iterator[tuple[int, Descriptor]]:
    """Yield the file descriptors to tell other nodes of: all but idle sockets and plain files that no thread awaits."""
    awaited = {fd for thread in process.threads if thread.syscall for fd in thread.syscall.fds}
    polls = (subject for thread in process.threads for subject in thread.subjects if isinstance(subject, Polled))
    awaited.update(fd for poll in polls for fd in (*poll.reads, *poll.writes))
    addresses = set()
    for fd, descriptor in descriptors.items():
        if descriptor.kind == "tcp":
            idle = descriptor.state == "established" and not (
                descriptor.peer or descriptor.unsent or descriptor.retries
            )
            address = descriptor.local.rpartition(":")[0]
            dull = idle and address in addresses and bool(process.memberships)
            if idle:
                addresses.add(address)  # one socket on each is kept, to show whose address it is
        else:
            dull = descriptor.kind in ("file", "other") and not (descriptor.locked or descriptor.is_timer)
        if fd in awaited or not dull:
            yield fd, descriptor


def _thin(series: Series) -> Series:
    return replace(series, points=series.points[::-1][:: len(series.points) // FEW_POINTS + 1][::-1])


class Pool:
    """Merges one snapshot of processes, GPUs and collectives from each node into the evidence of the whole job."""

    def __init__(self, unpacker: EvidenceUnpacker, earlier: "Pool | None" = None) -> None:
        """Start with no evidence. Each node that is unpacked here is also unpacked in `earlier`, the previous round."""
        self.nodes: set[str] = set()
        self._earlier = earlier
        self._digests: dict[str, Digest] = {}
        self._compressed: dict[str, tuple[bytes, float]] = {}
        self._all_have_digests = True
        self._snapshot = Snapshot()
        self._unpacker = unpacker
        self._processes: list[Process] = []
        self._groups: dict[str, Group] = {}
        self._gpus: dict[str, Gpu] = {}  # supervisors on one host see the same ones
        self._launches: dict[str, Launch] = {}
        self._gaps: dict[str, str] = {}
        self._events: list[AnyEvent] = []
        self._sources: dict[str, Source] = {}
        self._history: list[Series] = []

    def add(self, node: str, shared: msgspec.Raw, ahead_s: float = 0.0) -> None:
        """Add a node's packed evidence, unless it is damaged. Its clock is `ahead_s` seconds ahead of ours."""
        try:
            compressed = _open(shared)
        except msgspec.DecodeError:
            return
        self.nodes.add(node)
        if compressed.digest is None:
            self._all_have_digests = False
            self._unpack(node, shared, ahead_s)
        else:
            self._digests[node], self._compressed[node] = compressed.digest, (compressed.deflated, ahead_s)

    def _read(self, nodes: Collection[str]) -> None:
        for node in sorted(self._compressed.keys() & nodes):
            deflated, ahead_s = self._compressed.pop(node)
            try:
                self._unpack(node, zlib.decompress(deflated), ahead_s)
            except zlib.error:
                self.nodes.discard(node)

    def _unpack(self, node: str, packed: bytes | msgspec.Raw, ahead_s: float) -> None:
        try:
            evidence = self._unpacker.unpack(packed)
        except msgspec.DecodeError:
            self.nodes.discard(node)
            return
        if ahead_s:
            _set_back(evidence, ahead_s)
        for snapshot in evidence.snapshots:
            self._processes += snapshot.processes
            self._groups |= snapshot.groups
            self._gpus |= {gpu.uuid: gpu for gpu in snapshot.gpus}
            self._launches |= snapshot.launches
            self._gaps |= {gap: f"{node}: {gap}" for gap in snapshot.gaps if gap not in self._gaps}
        self._events += evidence.events
        self._sources |= evidence.sources
        self._history += evidence.history

    def _read_those_that_matter(self) -> None:
        """Unpack the nodes whose evidence the diagnosis needs, and list each other rank under one that waits alike."""
        digests, earlier = self._digests, self._earlier
        whole = {group for digest in digests.values() for group in digest.whole_groups}
        busy = whole.union(*(digest.busy_groups for digest in digests.values()))
        if EVERYONE in whole or not self._all_have_digests:
            needed = set(digests)
        else:
            needed = {node for node, digest in digests.items() if self._has_moved(node) or _is_in(digest, whole)}
        read, twins = fold(digests, busy, needed)
        self._read(read)
        if earlier:
            earlier._read(read)
            earlier._snapshot.processes, self._earlier = tuple(earlier._processes), None
        if folded := {rank for ranks in twins.values() for rank in ranks}:
            for process in self._processes:
                process.twins = tuple(twins.get(process.rank, ())) if process.rank is not None else ()
            for key, group in self._groups.items():
                self._groups[key] = replace(group, ranks=tuple(rank for rank in group.ranks if rank not in folded))
            self._gaps[""] = f"{len(folded):,} ranks wait just as others do, so their threads and GPUs are not listed."

    def has_every_rank(self, own: Evidence) -> bool:
        """Return whether all ranks of this node's process group live on the nodes that have been added."""
        sizes = [process.world_size or 0 for process in own.snapshots[-1].processes if not process.exit]
        living = {process.rank for process in self._processes if not process.exit}
        living |= {each.rank for digest in self._digests.values() for each in digest.ranks}
        return any(sizes) and living >= set(range(max(sizes)))

    def _has_moved(self, node: str) -> bool:
        before = self._earlier._digests.get(node) if self._earlier else self._digests[node]
        return before is None or before.trace != self._digests[node].trace

    def evidence(self, silent: Collection[str] = (), absent: int = 0, gaps: Collection[str] = ()) -> Evidence:
        self._read_those_that_matter()
        # Answers come in any order, and a diagnosis must not depend on it.
        self._processes.sort(key=lambda process: (process.rank is None, process.rank or 0, process.node))
        snapshot = self._snapshot = Snapshot(
            time=time.time(),
            processes=tuple(self._processes),
            groups=self._groups,
            gpus=tuple(self._gpus.values()),
            silent_nodes=tuple(sorted(silent)),
            gaps=(*gaps, *list(self._gaps.values())[:MOST_GAPS]),
            absent_nodes=absent,
            launches=self._launches,
        )
        return Evidence(FORMAT, "run", (snapshot,), tuple(self._events), self._sources, tuple(self._history))


_open = msgspec.json.Decoder(_Compressed).decode


def _is_in(digest: Digest, groups: set[str]) -> bool:
    return bool(groups) and any(group in groups for rank in digest.ranks for group, _ in rank.issued)


def _set_back(evidence: Evidence, seconds: float) -> None:
    for snapshot in evidence.snapshots:
        for process in snapshot.processes:
            for timed in (*process.errors, *process.remedies, process.exit):
                if timed and timed.time:
                    timed.time -= seconds
    for event in evidence.events:
        event.time -= seconds
    for series in evidence.history:
        series.points = tuple((when - seconds, value) for when, value in series.points)
