"""Turns what a probe told of torch.distributed into groups and memberships, one for each group and backend.

A membership is `recorded` only where the absence of an entry means that there was no such operation. A backend that
has been used and has nothing in its recorder is unseen instead, and says why.
"""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import msgspec

from ...libraries import c10d
from ...model.collectives import BACKEND_THREAD, Group, Membership, Operation
from ...model.processes import Process
from ...probe.recorders import RECORDER_ON_SINCE
from ..probe_client.probes import Message, Probes
from . import flight_recorder

ANSWER_S = 2.0
NO_RECORDS = "it shows none of the operations that were issued"
HIDDEN_BATCHES = "before torch 2.16 it shows batched sends and receives as finished at once"


@dataclass
class _Recorder:
    """Holds one backend's parsed Flight Recorder entries by process group, or the reason why they are unusable."""

    fault: str = ""  # why it is of no use
    by_group: dict[str, Membership] = field(default_factory=dict)
    last_numbers: dict[str, int] = field(default_factory=dict)  # up to torch 2.3, which names no group
    has_wrapped: bool = False  # its oldest entries have been overwritten
    is_hooked: bool = False
    omits_transfers: bool = False  # and is known to be on, so a group without entries has made no collective
    may_hide_a_batch: set[str] = field(default_factory=set)  # groups

    @classmethod
    def read(cls, dump: bytes | str, backend: str, torch: tuple[int, ...], step_times: Sequence[int]) -> "_Recorder":
        if isinstance(dump, str):
            return cls(dump)
        try:
            entries = flight_recorder.load_dump(dump).get("entries", [])
            if not flight_recorder.tells_completion(entries):
                return cls("it does not show when an operation ends")
            unnamed = [entry for entry in entries if "process_group" not in entry]
            transfers = filter(flight_recorder.is_transfer, entries)
            doubted = transfers if flight_recorder.hides_batches(backend, torch) else ()
            is_on = bool(entries) or torch >= RECORDER_ON_SINCE
            memberships = flight_recorder.memberships(entries, history=True, step_times=step_times)
            return cls(
                by_group={each.group: each for each in memberships},
                last_numbers={str(each["pg_id"]): flight_recorder.collective_number(each) for each in unnamed},
                has_wrapped=bool(entries) and entries[0].get("record_id") != 0,
                is_hooked=flight_recorder.is_hooked(backend, torch),
                omits_transfers=is_on and flight_recorder.omits_transfers(backend, torch),
                may_hide_a_batch=set(map(flight_recorder.group_of, doubted)),
            )
        except Exception:  # a layout that we do not know can fail in any way
            return cls("its layout is not one that hangdog knows")

    def membership(self, key: str, name: str, backend: Message, ordinal: int) -> Membership:
        """Return this rank's issued and pending collectives in one group. torch 2.2 knows it only by `ordinal`."""
        count = backend["count"]
        if self.last_numbers:
            name = str(ordinal if backend["uid"] is None else backend["uid"])
            if backend["uid"] is None and self.last_numbers.get(name, count) != count:
                return _unrecorded(key, count, "its entries could not be matched with their groups")
        if self.fault:
            return _unrecorded(key, count, self.fault)
        if found := self.by_group.get(name):
            found.group = key
            found.pending = tuple(
                msgspec.structs.replace(each, timeout_s=self._timeout_s(each, backend["timeout_s"]))
                for each in found.pending
            )
            found.unrecorded_because = HIDDEN_BATCHES if name in self.may_hide_a_batch else ""
            return found
        if self.has_wrapped and count != 0:
            return Membership(key, overwritten=True)
        return Membership(key, issued=0) if self._may_lack_entries(backend) else _unrecorded(key, count, NO_RECORDS)

    def _may_lack_entries(self, backend: Message) -> bool:
        """Return whether a process group may rightly lack Flight Recorder entries after `backend["count"]` calls."""
        count = backend["count"]
        # The older NCCL backend counts its first operation before the members meet, and records it only after.
        is_meeting = count == 1 and backend["name"] == "nccl"
        return count == 0 or is_meeting or self.omits_transfers or (count is None and bool(self.by_group))

    def _timeout_s(self, operation: Operation, groups_s: float | None) -> float | None:
        """Return an operation's time-out in seconds, given its group's, or None if the caller may have set another."""
        if not self.is_hooked:
            return operation.timeout_s or groups_s
        return None if c10d.is_direct_call(operation.stack) else groups_s or operation.timeout_s


def _unrecorded(key: str, count: int | None, reason: str) -> Membership:
    return Membership(key, issued=count, recorded=False, unrecorded_because="" if count == 0 else reason)


def apply_groups(process: Process, told: Message, groups: dict[str, Group]) -> dict[str, str]:
    """Record a process's groups and collectives from its probe's reply `told`, adding new groups to `groups`.

    Return each torch group name's key in `groups`.
    """
    torch, step_times = tuple(told.get("torch", ())), told.get("step_times", ())
    recorders = {
        name: _Recorder.read(dump, name, torch, step_times) for name, dump in told.get("recorders", {}).items()
    }
    keys: dict[str, str] = {}
    ordinals: dict[str, int] = {}
    memberships = []
    for group in told.get("groups", ()):
        # Ranks that make groups in different orders give one name to different groups.
        stem = f"{group['name']}/{zlib.crc32(msgspec.json.encode(group['ranks'])):08x}"
        for index, backend in enumerate(group["backends"]):
            name = backend["name"]
            key = f"{stem}/{name}" if index else stem
            keys.setdefault(group["name"], key)
            groups.setdefault(key, Group(tuple(group["ranks"]), group["name"], name, backend["timeout_s"]))
            ordinals[name] = ordinals.get(name, -1) + 1
            if name in recorders:
                memberships.append(recorders[name].membership(key, group["name"], backend, ordinals[name]))
            else:
                memberships.append(Membership(key, issued=backend["count"], recorded=False))
    process.memberships = tuple(memberships)
    for thread in process.threads:
        if thread.ident is None and thread.tid in told.get("threads", ()):
            thread.name = BACKEND_THREAD
    return keys


def histories_in(told: Message) -> tuple[Membership, ...]:
    """Return a rank's memberships from its last reply, with only their histories: all else is out of date."""
    apply_groups(process := Process(0), told, {})
    known = (each for each in process.memberships if each.history)
    return tuple(Membership(each.group, recorded=False, history=each.history) for each in known)


def unseen_backends(processes: Iterable[Process], groups: Mapping[str, Group]) -> list[str]:
    """Return a warning for each torch.distributed backend whose operations the Flight Recorder does not show."""
    lacking = {
        (groups[each.group].backend, each.unrecorded_because)
        for process in processes
        for each in process.memberships
        if each.unrecorded_because
    }
    return [
        f"The operations of the {backend} backend cannot be seen in the Flight Recorder: {reason}."
        for backend, reason in sorted(lacking)
    ]


def unseen_in(told: Message) -> list[str]:
    """Return a warning for each backend whose calls are missing from the Flight Recorder in a rank's reply `told`."""
    process, groups = Process(0), dict[str, Group]()
    apply_groups(process, told, groups)
    seen = {groups[each.group].backend for each in process.memberships if each.pending or each.finished}
    for each in process.memberships:
        if each.recorded and groups[each.group].backend not in seen:
            each.unrecorded_because = NO_RECORDS
    return unseen_backends([process], groups)


class RecorderCheck:
    """Checks that the Flight Recorder shows one rank's first collectives, when torch is newer than hangdog knows."""

    def __init__(self, probes: Probes) -> None:
        self._probes = probes
        self._checked: set[str] = set()  # backends
        self._is_over = False

    def warnings(self) -> list[str]:
        """Return one warning for each backend that the Flight Recorder misses. Checks stop after the first step."""
        page = next((page for page in self._probes.pages.values() if "newer_torch" in page.notes), None)
        if page is None or self._is_over:
            return []
        has_stepped = page.progress > 0
        told = self._ask(page.pid, recorder=False)
        backends = (backend for group in told.get("groups", ()) for backend in group["backends"])
        # The very first call may be counted and not yet recorded.
        used = {each["name"] for each in backends if (each["count"] or 0) > 1 or (each["count"] != 0 and has_stepped)}
        if used <= self._checked:
            self._is_over = has_stepped and bool(self._checked)
            return []
        if not (told := self._ask(page.pid, recorder=True)):
            return []
        told["recorders"] = {name: dump for name, dump in told["recorders"].items() if name in used - self._checked}
        self._checked |= used
        advice = "A hang in them will be a stall at most, until hangdog is upgraded."
        return [f"torch {page.notes['newer_torch']} is newer than hangdog. {gap} {advice}" for gap in unseen_in(told)]

    def _ask(self, pid: int, recorder: bool) -> Message:
        answer = self._probes.ask({pid: {"ask": "survey", "recorder": recorder}}, ANSWER_S).get(pid)
        told: Message = (answer or {}).get("distributed", {})
        return told
