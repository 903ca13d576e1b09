"""Reads torch's Flight Recorder: which operations a rank has issued, and which of them are unfinished.

The layout and its meaning depend on who wrote the entries:

- torch 2.2 dumps a bare list. It and 2.3 know a group only by a number of the process's own, and have one counter
  for collectives, sends and receives. In 2.4 a batch of transfers still advances the collectives' counter. Numbers
  are then not comparable between ranks, and are dropped.
- The older NCCL backend retires an operation that timed out, too. The parts of a batch are never updated: only the
  entry that closes the batch has a state.
- Gloo, while it recorded itself, left `state` at "scheduled" for good, and left out sends and receives.
- From 2.14 a hook records all other backends. It retires only what has succeeded, except on a backend that reports
  no completion, such as MPI, where it retires each entry at once. Its entries have the time-out that the group was
  made with, and not a later one or the call's own. Gloo has been among those backends since 2.16.
- Up to 2.15, that hook records the parts of a batch as finished as soon as they are issued.
"""

import bisect
import io
import math
import pickle
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import filterfalse
from typing import Any, NoReturn

from ...libraries import backend_named
from ...model.base import Frame
from ...model.collectives import Membership, Operation
from ...probe import wire
from .call_history import history_of

FINISHED_KEPT = 6
Entry = dict[str, Any]

_SELF_RECORDING = ("nccl", "xccl")
_BATCH_ENDS = {"coalesced": None, "ALLGATHER_coalesced": "all_gather", "REDUCE_SCATTER_coalesced": "reduce_scatter"}
_EQUAL_INPUTS = ("all_reduce", "broadcast", "reduce", "_all_gather_base", "_reduce_scatter_base")
_NAMES = {
    "all_reduce_barrier": "barrier",
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "_all_gather_base": "all_gather",
    "_allgather_base": "all_gather",
    "all_gather_single": "all_gather",
    "_reduce_scatter_base": "reduce_scatter",
    "reduce_scatter_single": "reduce_scatter",
    "alltoall": "all_to_all",
    "alltoall_base": "all_to_all",
    "all_to_all_single": "all_to_all",
}


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it refers to {module}.{name}, and a Flight Recorder dump holds only plain data")


def load_dump(data: bytes) -> Any:
    """Return a pickled Flight Recorder dump as a dictionary. Globals are refused, so it can run no code."""
    dump = _PlainData(io.BytesIO(data)).load()
    return {"version": "1.0", "entries": dump} if isinstance(dump, list) else dump


def operation_name(recorded: str) -> str:
    """Return our name for an operation: `nccl:_all_gather_base` and `ALLGATHER` are both `all_gather`."""
    name = recorded.rpartition(":")[2].lower()
    return _NAMES.get(name, name)


def group_of(entry: Entry) -> str:
    """Return torch's name for an entry's process group or, up to torch 2.3, the process's own number for it."""
    return str(entry["process_group"][0] if "process_group" in entry else entry["pg_id"])


def backend_of(entry: Entry) -> str:
    return str(entry["profiling_name"].partition(":")[0])


def created_ns(entry: Entry) -> int:
    return int(entry.get("time_created_ns") or entry.get("time_created_us", 0) * 1000)


def collective_number(entry: Entry) -> int:
    return int(entry.get("collective_seq_id") or entry.get("seq_id") or 0)


def is_hooked(backend: str, torch: tuple[int, ...]) -> bool:
    """Return whether this torch version fills a backend's Flight Recorder by a generic hook, not the backend's code."""
    return backend not in _SELF_RECORDING and torch >= ((2, 16) if backend == "gloo" else (2, 14))


def omits_transfers(backend: str, torch: tuple[int, ...]) -> bool:
    return backend == "gloo" and not is_hooked(backend, torch)


def hides_batches(backend: str, torch: tuple[int, ...]) -> bool:
    return is_hooked(backend, torch) and torch < (2, 16)


def tells_completion(entries: list[Entry]) -> bool:
    """Return whether these Flight Recorder entries show when operations finish. Some backends retire them at once."""
    hooked = [
        entry for entry in entries if entry.get("retired") and backend_of(entry) not in ("gloo", *_SELF_RECORDING)
    ]
    return not hooked or any(entry.get("state") == "completed" for entry in hooked)


def memberships(
    entries: list[Entry], now_ns: int | None = None, history: bool = False, step_times: Sequence[int] = ()
) -> Iterator[Membership]:
    """Yield a rank's pending and finished collectives per process group, from Flight Recorder entries at `now_ns`.

    `step_times` says when Python finished its latest optimizer steps.
    """
    now_ns = time.time_ns() if now_ns is None else now_ns
    entries = _with_batches_settled(entries)
    novel = _novel(entries)
    by_group = defaultdict(list)
    for entry in entries:
        by_group[group_of(entry)].append(entry)
    for name, own in by_group.items():
        numbered = not _counts_transfers(own)
        finished = [entry for entry in own if _is_finished(entry)][-FINISHED_KEPT:]
        pending = (entry for entry in own if not _is_finished(entry))
        yield Membership(
            group=name,
            issued=max(map(collective_number, own)) if numbered else None,
            pending=tuple(_operation(entry, now_ns, numbered, novel[id(entry)], step_times) for entry in pending),
            finished=tuple(_operation(entry, now_ns, numbered, None, ()) for entry in finished),
            issuers=tuple(sorted({ident for entry in own if (ident := _thread(entry)) is not None})),
            history=history_of(map(_call, filterfalse(is_transfer, own))) if history and numbered else None,
        )


def _call(entry: Entry) -> tuple[int, str, tuple[Frame, ...]]:
    return collective_number(entry), operation_name(entry["profiling_name"]), _frames(entry)


def _recorded_name(entry: Entry) -> str:
    return str(entry["profiling_name"].rpartition(":")[2])


def is_transfer(entry: Entry) -> bool:
    return _recorded_name(entry).startswith(("send", "recv"))


def _is_finished(entry: Entry) -> bool:
    return bool(
        entry.get("state") == "completed" or (entry.get("retired") and backend_of(entry) not in _SELF_RECORDING)
    )


def _with_batches_settled(entries: list[Entry]) -> list[Entry]:
    """Return Flight Recorder entries with each coalesced batch resolved.

    The batch's state is copied to its sends and receives, and its collectives are merged into one entry.
    """
    settled: list[Entry] = []
    for entry in entries:
        name = _recorded_name(entry)
        if name not in _BATCH_ENDS:
            settled.append(entry)
            continue
        parts = _take_parts(settled, entry)
        state = {"state": entry.get("state"), "retired": entry.get("retired"), "batched": True}
        settled += [part | state for part in parts if is_transfer(part)]
        collectives = [part for part in parts if not is_transfer(part)]
        if collectives or not (parts or entry.get("p2p_seq_id")) or _BATCH_ENDS[name]:
            whole = _BATCH_ENDS[name] or (_recorded_name(collectives[0]) if collectives else name)
            settled.append(entry | {"profiling_name": f"{backend_of(entry)}:{whole}", "input_sizes": ()})
        elif not parts:  # they have dropped out of the recorder
            settled.append(entry | state | {"profiling_name": f"{backend_of(entry)}:send or recv"})
    return settled


def _take_parts(settled: list[Entry], end: Entry) -> list[Entry]:
    """Remove and return the Flight Recorder entries in `settled` that belong to the coalesced batch ended by `end`."""
    batch = (collective_number(end), end.get("p2p_seq_id"))
    parts: list[Entry] = []
    others: list[Entry] = []
    while settled and len(others) < FINISHED_KEPT:  # another thread may have issued a few in between
        entry = settled.pop()
        same = group_of(entry) == group_of(end) and (collective_number(entry), entry.get("p2p_seq_id")) == batch
        (parts if same and not _is_finished(entry) and "batched" not in entry else others).append(entry)
    settled += reversed(others)
    return parts[::-1]


def _counts_transfers(entries: list[Entry]) -> bool:
    """Return whether sends or receives advance the collective sequence number in these Flight Recorder entries."""
    numbers = [collective_number(entry) for entry in entries]
    return any(
        is_transfer(entry) and ("seq_id" in entry or (index > 0 and numbers[index] == numbers[index - 1] + 1))
        for index, entry in enumerate(entries)
    )


def _novel(entries: list[Entry]) -> dict[int, bool]:
    """Map the id() of each unfinished Flight Recorder entry to whether its call is new.

    A call is new if it has never finished directly after the call that precedes it now.
    """
    seen: set[object] = set()
    novel = {}
    previous = None
    for entry in entries:
        call = (group_of(entry), entry["profiling_name"], _frames(entry))
        if _is_finished(entry):
            seen.add((previous, call))
        else:
            novel[id(entry)] = (previous, call) not in seen
        previous = call
    return novel


def _operation(entry: Entry, now_ns: int, numbered: bool, novel: bool | None, step_times: Sequence[int]) -> Operation:
    shapes = entry.get("input_sizes") or []
    types = entry.get("input_dtypes") or [""] * len(shapes)
    seq = collective_number(entry) if numbered else 0
    backend = backend_named(backend_of(entry))
    on_gpu = bool(backend and backend.on_stream)
    return Operation(
        seq=int(entry.get("p2p_seq_id") or collective_number(entry)) if is_transfer(entry) else seq,
        name=operation_name(entry["profiling_name"]),
        sizes=", ".join(f"{dtype}{list(shape)}" for dtype, shape in zip(types, shapes, strict=False)),
        elements=_elements(shapes) if _recorded_name(entry) in _EQUAL_INPUTS else None,
        p2p=is_transfer(entry),
        batched="batched" in entry,
        on_gpu=on_gpu,
        steps_since=len(step_times) - bisect.bisect(step_times, created_ns(entry)) if on_gpu else 0,
        thread=_thread(entry),
        age_s=max(0.0, (now_ns - created_ns(entry)) / 1e9) if created_ns(entry) else None,
        timeout_s=entry["timeout_ms"] / 1000 if entry.get("timeout_ms") else None,
        timed_out=bool(entry.get("retired")) and not _is_finished(entry),
        stack=_frames(entry),
        novel=novel,
    )


def _elements(shapes: list[list[int]]) -> int | None:
    """Return the element count of an operation's only input. The bounds guard against a damaged dump."""
    plausible = len(shapes) == 1 and len(shapes[0]) <= 64 and all(0 <= int(size) < 2**40 for size in shapes[0])
    count = math.prod(map(int, shapes[0])) if plausible else None
    return count if count is not None and count < 2**63 else None


def _thread(entry: Entry) -> int | None:
    ident = str(entry.get("thread_id", ""))
    return int(ident) if ident.isdigit() else None


def _frames(entry: Entry) -> tuple[Frame, ...]:
    frames = (Frame(frame["filename"], frame["line"], frame["name"]) for frame in entry.get("frames") or ())
    return tuple(frame for frame in frames if wire.PACKAGE not in frame.file)
