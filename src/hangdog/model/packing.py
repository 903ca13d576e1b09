"""Packs evidence so that each distinct stack is written once, and each group's ranks as ranges.

Written out in full, a node's evidence would repeat the same stacks for every rank, and list every rank of the job.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from .base import Stack, UsageError
from .collectives import Group
from .evidence import FORMAT, Evidence, brought_up_to_date, decode_evidence

_Run = tuple[int, int, int]  # the arguments of `range`


class _Packed(msgspec.Struct):
    format: int
    bare: Evidence  # without its stacks, and without the ranks of its groups
    stacks: list[msgspec.Raw]
    uses: list[int]  # an index into `stacks` for each of `_places`
    ranks: dict[str, tuple[_Run, ...]]  # by group
    edition: int = 1


class _Form(msgspec.Struct):
    format: int
    bare: msgspec.Raw = msgspec.Raw()  # only packed evidence has it


def decode_stored(data: bytes, name: str) -> Evidence:
    """Decode a saved evidence file's JSON, plain or compacted. Raises UsageError, citing `name`, if it is invalid."""
    try:
        form = msgspec.json.decode(data, type=_Form)
        return EvidenceUnpacker().unpack(data) if form.bare and form.format == FORMAT else decode_evidence(data, name)
    except RecursionError as error:
        raise UsageError(f"{name} is not hangdog evidence: its JSON is nested too deep") from error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise UsageError(f"{name} is not hangdog evidence: {error}") from error


def pack(evidence: Evidence) -> bytes:
    """Encode evidence as JSON with each distinct stack stored once. It is mutated meanwhile, so is not thread-safe."""
    places = list(_places(evidence))
    stacks = [getattr(owner, field) for owner, field in places]
    table: dict[Stack, int] = {}
    uses = [table.setdefault(stack, len(table)) for stack in stacks]
    ranks = {key: _runs(group.ranks) for snapshot in evidence.snapshots for key, group in snapshot.groups.items()}
    snapshots = tuple(
        msgspec.structs.replace(
            snapshot, groups={key: msgspec.structs.replace(group, ranks=()) for key, group in snapshot.groups.items()}
        )
        for snapshot in evidence.snapshots
    )
    bare = msgspec.structs.replace(evidence, snapshots=snapshots)
    encoded = [msgspec.Raw(msgspec.json.encode(stack)) for stack in table]
    try:
        for owner, field in places:
            setattr(owner, field, ())
        return msgspec.json.encode(_Packed(FORMAT, bare, encoded, uses, ranks, evidence.edition))
    finally:
        for (owner, field), stack in zip(places, stacks, strict=True):
            setattr(owner, field, stack)


class EvidenceUnpacker:
    """Decodes evidence JSON in which each stack is stored once. Its results share stacks and groups, to save memory."""

    def __init__(self) -> None:
        self._decode = msgspec.json.Decoder(_Packed).decode
        self._stacks: dict[bytes, Stack] = {}
        self._groups: dict[tuple[str, tuple[_Run, ...]], Group] = {}

    def unpack(self, data: bytes | msgspec.Raw) -> Evidence:
        packed = self._decode(data)
        table = [self._stack(bytes(each)) for each in packed.stacks]
        try:
            for (owner, field), index in zip(_places(packed.bare), packed.uses, strict=True):
                setattr(owner, field, table[index])
            for snapshot in packed.bare.snapshots:
                snapshot.groups = {key: self._group(key, g, packed.ranks[key]) for key, g in snapshot.groups.items()}
        except (LookupError, ValueError) as error:
            raise msgspec.DecodeError("its tables of stacks and groups do not fit it") from error
        return brought_up_to_date(packed.bare, packed.edition)

    def _stack(self, data: bytes) -> Stack:
        if data not in self._stacks:
            self._stacks[data] = msgspec.json.decode(data, type=Stack)
        return self._stacks[data]

    def _group(self, key: str, group: Group, runs: tuple[_Run, ...]) -> Group:
        if (key, runs) not in self._groups:
            group.ranks = tuple(rank for run in runs for rank in range(*run))
            self._groups[key, runs] = group
        return self._groups[key, runs]


def _places(evidence: Evidence) -> Iterator[tuple[Any, str]]:
    """Yield (object, attribute name) for each stack that ranks tend to repeat. Stored files depend on this order."""
    for snapshot in evidence.snapshots:
        for process in snapshot.processes:
            yield process, "origin"
            for thread in process.threads:
                if thread.ident is not None:
                    yield thread, "stack"
                    yield thread, "origin"
            for past in process.fork.threads if process.fork else ():
                yield past, "stack"
                yield past, "origin"
            for loader in process.progress.loaders if process.progress else ():
                yield loader, "created"
                yield loader, "iterated"
            for membership in process.memberships:
                for operation in membership.pending:
                    yield operation, "stack"


def _runs(ranks: Sequence[int]) -> tuple[_Run, ...]:
    runs, first = [], 0
    while first < len(ranks):
        step = (ranks[first + 1] - ranks[first] if first + 1 < len(ranks) else 1) or 1
        last = first
        while last + 1 < len(ranks) and ranks[last + 1] - ranks[last] == step:
            last += 1
        runs.append((ranks[first], ranks[last] + step, step))
        first = last + 1
    return tuple(runs)
