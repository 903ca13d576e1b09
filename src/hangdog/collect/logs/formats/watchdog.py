"""Parses the messages of torch's NCCL watchdog, in the wordings of 1.10 to 2.16.

A time-out names the operation but not its group; a second line, since 2.3, names the group and the counters.
The backend of 2.15 and later says only which group timed out, and after how long.
"""

import re

from ....model.base import Frame
from ....model.collectives import Group, Membership, Operation
from ....model.events import Absent, NcclTrouble
from ....model.processes import Error
from ...collectives.flight_recorder import operation_name
from ..job import KEPT, MOST_EVENTS, MOST_FRAMES, MOST_RANKS, LoggedJob, Parser, ProcessDraft, put
from ..lines import LogLine, shorten

DEFAULT_GROUP = "0"
UNNAMED_GROUP = "sub-group"
MOST_GROUPS = 16  # of one rank

_WORK = re.compile(
    r"WorkNCCL\((?:SeqNum=(?P<seq>\d{1,18}), )?OpType=(?P<name>\w{1,60})"
    r"(?:, NumelIn=(?P<input>\d{1,20}), NumelOut=(?P<output>\d{1,20}))?.{0,200}?Timeout\(ms\)=(?P<limit>\d{1,15})\)"
    r"(?: ran for (?P<age>\d{1,15}))?"
)
_MEMBER = re.compile(r"[\[ ]Rank (\d{1,7})\]")
_GROUP = re.compile(r"\[PG (?:(?:ID \d+ PG )?GUID )?(\w{1,64}) ?(?:\(([^()]{0,200})\))? Rank \d")
_COUNTERS = re.compile(
    r"(?:(?:work|sequence id): (?P<seq>\d{1,18}),? (?:PG status: )?)?"
    r"[Ll]ast enqueued (?:NCCL )?work: (?P<issued>-?\d{1,20}), .{0,300}?"
    r"last completed (?:NCCL )?work: (?P<done>-?\d{1,20})"
)
_NCCL2 = re.compile(
    r"\[TC\]\[rank=(?P<member>\d{1,7})\]\[name=(?P<group>[^\]]{0,64})\] "
    r"(?:Operation timed out after (?P<age>\d{1,15}) ms|(?P<error>CUDA error during .*|nccl hit async error .*))"
)
_FRAME = re.compile(r"#\d{1,3} (\S{1,100}) from (\S{1,400}):(\d{1,9})$")
_FATAL = re.compile(r"(?:terminated with|async) exception: (CUDA error: .*|NCCL error: remote process exited.*)")
_DESYNC = re.compile(r"\[([\d, ]{1,900})\] finished collective #\d+, but didn't join")
_UNEQUAL_BY_DESIGN = ("all_to_all", "gather", "scatter", "coalesced")


class Watchdog(Parser):
    PRIORITY_TRIGGERS = (b"worknccl(", b"last enqueued", b"[tc][rank=")
    TRIGGERS = (b"processgroupnccl", b"finished collective")

    def __init__(self, job: LoggedJob) -> None:
        super().__init__(job)
        self._unplaced: dict[ProcessDraft, tuple[str, Operation]] = {}  # a time-out, and the group assumed for it
        self._gathered: dict[ProcessDraft, tuple[Operation, int]] = {}  # an all-gather, and from how many ranks
        self._said: dict[tuple[int, str, int], None] = {}
        self._failed: Operation | None = None  # whose stack is being printed

    def feed(self, line: LogLine) -> bool:
        text = line.text
        if self._failed and (frame := _FRAME.search(text)):
            self._failed.stack = (*self._failed.stack, Frame(shorten(frame[2]), int(frame[3]), frame[1]))[:MOST_FRAMES]
            line.claimed = True
            return True
        if desync := _DESYNC.search(text):
            ranks = tuple(map(int, re.findall(r"\d{1,7}", desync[1])))
            self.job.add(Absent(ranks, quotes=(line.quote(),)), ranks)
        if "Stack trace of the failed collective:" in text:
            memberships = self.job.of_line(line).memberships.values()
            self._failed = next((op for each in memberships for op in each.pending if not op.stack), None)
            return True
        if found := _NCCL2.search(text):
            line.claimed = True
            self._read_nccl2(line, found)
        elif member := _MEMBER.search(text):
            line.claimed = True
            self._read_member(line, int(member[1]))
        return False

    def _read_member(self, line: LogLine, member: int) -> None:
        text, named = line.text, _GROUP.search(line.text)
        group = named[1] if named else None
        work, counters = _WORK.search(text), _COUNTERS.search(text)
        if failed := _FATAL.search(text):
            self._fail(line, self._owner(line, member, group), failed[1])
        if not (work or counters or "watchdog got stuck" in text or "Heartbeat monitor timed out" in text):
            return
        owner = self._owner(line, member, group)
        self.job.note_time(line)
        if named:
            self._note_group(named[1], named[2] if named[2] and named[2] != "undefined" else "")
        if work:
            self._work(line, owner, member, group, work)
        elif counters:
            self._counters(line, owner, member, group or DEFAULT_GROUP, counters)
        else:
            self.job.add(NcclTrouble("watchdog-stuck", quotes=(line.quote(),)), "watchdog-stuck", owner)

    def _read_nccl2(self, line: LogLine, found: re.Match[str]) -> None:
        member, group = int(found["member"]), found["group"] or DEFAULT_GROUP
        owner = self._owner(line, member, group)
        self.job.note_time(line)
        self._note_group(group, "")
        if found["error"]:
            self._fail(line, owner, found["error"])
        elif not self._membership(owner, member, group).pending:
            waited_s = int(found["age"]) / 1000
            operation = Operation(0, "", age_s=waited_s, timeout_s=waited_s, timed_out=True, quotes=(line.quote(),))
            self._add(owner, member, group, operation)

    def _note_group(self, key: str, description: str) -> None:
        put(self.job.groups, key, self.job.groups.get(key) or Group((), shorten(description), "nccl"), MOST_EVENTS)

    def _fail(self, line: LogLine, owner: ProcessDraft, message: str) -> None:
        if not owner.errors:
            owner.errors.append(Error("uncaught", "DistBackendError", shorten(message), quotes=(line.quote(),)))

    def close(self) -> None:
        sizes = {
            size
            for owner, (operation, size) in self._gathered.items()
            if DEFAULT_GROUP in owner.memberships and operation in owner.memberships[DEFAULT_GROUP].pending
        }
        if len(sizes) == 1:
            self.job.world(sizes.pop())

    def _owner(self, line: LogLine, member: int, group: str | None) -> ProcessDraft:
        """Return the record of the rank that wrote an NCCL watchdog line, where `member` is its rank within `group`.

        Before torch 2.2 no prefix gives the global rank, and only in the default group is it the same as `member`.
        """
        if line.rank is not None:
            return self.job.of_rank(line.rank)
        if group in (None, DEFAULT_GROUP):
            if "what():" not in line.text:
                self.job.heard(line.stream, member)
            return self.job.of_rank(member)
        return self.job.of_key((line.stream, group, member))

    def _work(self, line: LogLine, owner: ProcessDraft, member: int, group: str | None, work: re.Match[str]) -> None:
        seq, name = int(work["seq"] or 0), operation_name(work["name"])
        for key, membership in owner.memberships.items():
            if owner.members.get(key) == member and any((op.seq, op.name) == (seq, name) for op in membership.pending):
                if group:
                    self._place(owner, member, group, seq)
                return
        if line.rank is None and "what():" in line.text and (seq, name, member) in self._said:
            return  # the C++ runtime repeats it without the rank's prefix
        put(self._said, (seq, name, member), None, MOST_RANKS)
        operation = _operation(line, work)
        assumed = group or (DEFAULT_GROUP if owner.rank == member else UNNAMED_GROUP)
        self._add(owner, member, assumed, operation)
        if not group:
            put(self._unplaced, owner, (assumed, operation), MOST_RANKS)
        gathered, given = int(work["output"] or 0), int(work["input"] or 0)
        if name == "all_gather" and given and not gathered % given:
            put(self._gathered, owner, (operation, gathered // given), MOST_RANKS)

    def _counters(self, line: LogLine, owner: ProcessDraft, member: int, group: str, found: re.Match[str]) -> None:
        issued, done = max(0, int(found["issued"])), int(found["done"])
        done = done if 0 <= done <= issued else 0  # -1, or uninitialised, before the first has completed
        seq = int(found["seq"]) if found["seq"] else done + 1
        if found["seq"]:
            self._place(owner, member, group, seq)
        membership = self._membership(owner, member, group)
        membership.issued = issued
        membership.quotes = membership.quotes or (line.quote(),)
        if not membership.pending and (found["seq"] or done < issued):
            membership.pending = (Operation(seq, "", timed_out=bool(found["seq"]), quotes=membership.quotes),)

    def _place(self, owner: ProcessDraft, member: int, group: str, seq: int) -> None:
        """Move a rank's timed-out collective number `seq` from the process group assumed for it to `group`."""
        holder = owner if owner.rank is not None else self.job.named.get(member, owner)
        assumed, operation = self._unplaced.get(holder, ("", None))
        if not operation or operation.seq != seq:
            return
        del self._unplaced[holder]
        if assumed != group and (before := holder.memberships.get(assumed)):
            before.pending = tuple(other for other in before.pending if other is not operation)
            if not before.pending and before.issued is None:
                del holder.memberships[assumed]
            self._add(owner, member, group, operation)

    def _add(self, owner: ProcessDraft, member: int, group: str, operation: Operation) -> None:
        membership = self._membership(owner, member, group)
        others = [other for other in membership.pending if other.name or other.seq != operation.seq]
        membership.pending = tuple(sorted([*others[1 - KEPT :], operation], key=lambda pending: pending.seq))

    def _membership(self, owner: ProcessDraft, member: int, group: str) -> Membership:
        owner.joined = True
        put(owner.members, group, member, MOST_GROUPS)
        return put(owner.memberships, group, owner.memberships.get(group) or Membership(group), MOST_GROUPS)


def _operation(line: LogLine, work: re.Match[str]) -> Operation:
    name = operation_name(work["name"])
    return Operation(
        int(work["seq"] or 0),
        name,
        sizes=f"{work['input']} elements" if work["input"] and not name.startswith(_UNEQUAL_BY_DESIGN) else "",
        p2p=name in ("send", "recv"),
        age_s=int(work["age"]) / 1000 if work["age"] else None,
        timeout_s=int(work["limit"]) / 1000,
        timed_out=bool(work["age"]) or "timed out" in line.text,
        quotes=(line.quote(),),
    )
