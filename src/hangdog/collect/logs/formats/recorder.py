"""Reads Flight Recorder dumps, which are one pickle or JSON document for each rank."""

import json
import pickletools
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import msgspec

from ....model.base import Frame, Quote
from ....model.collectives import Group, Membership
from ...collectives.flight_recorder import (
    Entry,
    backend_of,
    created_ns,
    group_of,
    load_dump,
    memberships,
    tells_completion,
)
from ..inputs import NotALog, read_whole
from ..job import MOST_FRAMES, LoggedJob
from ..lines import shorten
from .watchdog import DEFAULT_GROUP

LARGEST_DUMP = 32 * 2**20
PENDING_KEPT = 32
_RANK = re.compile(r"(\d{1,7})(?:\.\w+)*$")


def read_dump(job: LoggedJob, name: str, blocks: Iterator[bytes]) -> None:
    data = read_whole(name, blocks, LARGEST_DUMP, "a Flight Recorder dump")
    try:
        groups, found = _decode(data)
    except RecursionError as error:
        raise NotALog(f"{name} is not a Flight Recorder dump: it is nested too deep") from error
    except KeyError as error:
        raise NotALog(f"{name} is not a Flight Recorder dump: it lacks the field {shorten(str(error))}") from error
    except Exception as error:  # a pickle can fail in any way, and hold any shape of data
        raise NotALog(f"{name} is not a Flight Recorder dump: {shorten(str(error))}") from error
    rank = _RANK.search(name.rpartition("/")[2])
    if not rank:
        raise NotALog(f"{name} is a Flight Recorder dump, but its name must end in its rank, as in trace_3")
    owner = job.of_rank(int(rank[1]))
    owner.joined = True
    job.groups.update({key: group for key, group in groups.items() if group.ranks or key not in job.groups})
    job.world(len(groups[DEFAULT_GROUP].ranks) if DEFAULT_GROUP in groups else 0)
    for membership in found:
        membership.pending = membership.pending[:PENDING_KEPT]
        for operation in (*membership.pending, *membership.finished):
            frames = operation.stack[:MOST_FRAMES]
            operation.stack = tuple(Frame(shorten(frame.file), frame.line, frame.function) for frame in frames)
        for operation in membership.pending:
            operation.quotes = (Quote(name, 0, f"{operation.name} #{operation.seq} is unfinished"),)
        state = "nothing unfinished" if membership.issued is None else f"last issued #{membership.issued}"
        membership.quotes = (Quote(name, 0, f"group {membership.group}: {state}"),)
        owner.recorded[membership.group] = membership


def _decode(data: bytes) -> tuple[dict[str, Group], list[Membership]]:
    dump = _unpickle(data) if data.startswith(b"\x80") else json.loads(data)
    if not isinstance(dump, dict) or "version" not in dump or not {"entries", "pg_config"} & dump.keys():
        raise ValueError("it has no entries")
    entries = dump.get("entries", [])
    configs = _name_numbered_groups(dump.get("pg_config", {}), entries)
    backends = {group_of(entry): backend_of(entry) for entry in entries}
    groups = {key: Group((), backend=backend) for key, backend in backends.items()}
    for key, config in configs.items():
        key = key or DEFAULT_GROUP
        groups[key] = Group(tuple(json.loads(config["ranks"])), config.get("desc", ""), backends.get(key, ""))
    # A dump does not say when it was written, so ages count from its last entry.
    found = list(memberships(entries, max(map(created_ns, entries), default=0)))
    if not tells_completion(entries):
        found = [Membership(each.group, each.issued, recorded=False) for each in found]
    counts = _finished_counts(dump, list(configs))
    found += [Membership(key, issued=counts.get(key)) for key in configs if key and key not in backends]
    # Going through JSON checks the type of every field.
    return msgspec.json.decode(msgspec.json.encode((groups, found)), type=tuple[dict[str, Group], list[Membership]])


def _name_numbered_groups(configs: dict[Any, Any], entries: list[Entry]) -> dict[str, Any]:
    """Return a Flight Recorder dump's `pg_config` by group name. For torch 2.3, names are made from member ranks."""
    numbered = {key: ranks for key, ranks in configs.items() if isinstance(ranks, list)}
    names, alike = {}, Counter[int]()
    for key, ranks in sorted(numbered.items()):
        members = zlib.crc32(str(ranks).encode())
        alike[members] += 1
        names[key] = f"{members:08x}-{alike[members]}" if key else DEFAULT_GROUP
    for entry in entries:
        if entry.get("pg_id") in names:
            entry["process_group"] = (names[entry["pg_id"]], "")
    return {names[key]: {"ranks": json.dumps(ranks)} for key, ranks in numbered.items()} or configs


def _finished_counts(dump: dict[str, Any], names: list[str]) -> dict[str, int]:
    """Return the last collective's number for each process group with none pending, from a Flight Recorder dump.

    Its `pg_status` knows a group only by the process's own number. Both numbers and names go up as groups are made, and
    the entries can confirm the pairing. Only the older NCCL backend counts there as its entries do.
    """
    status = dump.get("pg_status", {})
    is_older_nccl = dump.get("nccl_version") or dump.get("comm_lib_version")
    if not is_older_nccl or len(status) != len(names) or not all(name.isdecimal() for name in names):
        return {}
    name_of = dict(zip(sorted(status, key=int), sorted(names, key=int), strict=True))
    if any(name_of.get(str(entry.get("pg_id"))) != group_of(entry) for entry in dump.get("entries", [])):
        return {}
    counters = {
        name_of[number]: (int(own["last_enqueued_collective"]), int(own["last_completed_collective"]))
        for number, own in status.items()
    }
    return {name: max(0, enqueued) for name, (enqueued, completed) in counters.items() if enqueued == completed}


def _unpickle(data: bytes) -> Any:
    # The unpickler sizes a table by the largest index that it is told of, so a few bytes could ask for gigabytes.
    for opcode, index, _ in pickletools.genops(data):
        if opcode.name.endswith("PUT") and isinstance(index, int) and index > len(data):
            raise ValueError("it is damaged")
    return load_dump(data)
