"""Parses NCCL's own INFO, ATTN and WARN lines, and the errors of NCCL that torch passes on."""

import re

from ....model.events import NcclInit, NcclInterface, NcclTransport, NcclTrouble, NcclTroubleKind
from ..job import LoggedJob, Parser, ProcessDraft
from ..lines import LogLine, shorten

LAST_ERROR_LINES = 8  # within which torch adds NCCL's own words to such an error
ORIGIN = re.compile(
    r"(?<![\w.-])([\w.-]{1,80}):(\d{1,9}):\d{1,9} \[(\d{1,3})\] "
    r"(?:\S{1,100} (?:\([^()]{1,200}(?:\(\))?\) )?)?"  # file and line; from 2.30.7, the function too
    r"NCCL (?:INFO|WARN|ATTN) "
)
_INTERFACE = re.compile(r"(?:Bootstrap ?|NET ): Using (?:interface )?(?:\[0\])?([\w.@-]{1,32}):([^<\s]{1,64})")
_COMMUNICATOR = re.compile(
    r"comm (0x[\da-f]+) rank (\d{1,7}) nranks (\d{1,7}) .{0,200}?"
    r"- (Init START|Init COMPLETE|(?:Abort|Destroy) COMPLETE)"
)
_IDENTITY = re.compile(r"commId (0x[\da-f]{1,16})")
_DEVICE = re.compile(r"nvmlDev (\d{1,3})")
_TRANSPORT = re.compile(r" via (P2P|SHM|NET/\w{1,20}|direct shared memory)")
_PEER = re.compile(r"(?:peer|[Cc]onnect(?:ing)? to) ([\w.:%-]{1,80})<\d+>")
_TWINS = re.compile(r"rank (\d{1,7}) and rank (\d{1,7})")
_TROUBLES: tuple[tuple[NcclTroubleKind, str], ...] = (
    ("retry", r"[Cc]onnect.{0,120}, retrying"),
    ("duplicate-gpu", r"Duplicate GPU detected|Multiple Ranks are using the same GPU"),
    ("no-interface", r"[Nn]o (?:socket|usable listening) interface found|NET/Socket : no interface found"),
    ("connect", r"[Cc]onnect(?:ing)? to \S{1,100} (?:failed|returned)|[Cc]onnect returned|ibv_modify_qp failed"),
    ("peer-closed", r"Connection (?:closed|reset) by (?:remote )?peer|remote process exited or there was a network"),
    ("link", r"NET/\w+ ?: Got completion|async (?:fatal )?event.{0,40}(?:error|fatal)|(?:recv|send).{0,80}timed out"),
    ("shared-memory", r"/dev/shm/nccl|Error while creating shared memory|posix_fallocate failed"),
    ("locked-memory", r"ibv_(?:reg_mr\w*|create_[qc][pq]) failed"),
    ("gpu-memory", r"Cuda failure.{0,20}out of memory|Failed to CUDA \w*alloc"),
    ("cuda", r"Cuda failure"),
    ("mismatch", r"[Mm]essage truncated|collective mismatch"),
)
_TROUBLE = re.compile("|".join(f"({pattern})" for _, pattern in _TROUBLES))


class Nccl(Parser):
    PRIORITY_TRIGGERS = (b"nccl warn", b"nccl attn")
    # Not "nccl info", whose lines for each collective can fill a log and would use up the allowance.
    TRIGGERS = (b"nccl error", b" : using ", b"bootstrap:", b" nranks ", b"] via ", b", retrying")

    def __init__(self, job: LoggedJob) -> None:
        super().__init__(job)
        self._reported: int | None = None  # the line on which torch last passed on an error of NCCL

    def feed(self, line: LogLine) -> bool:
        origin = ORIGIN.search(line.text) if "NCCL " in line.text else None
        if origin:
            owner = self.job.of_pid(line, int(origin[2]), origin[1])
            owner.joined = line.claimed = True
            owner.device = int(origin[3]) if owner.device is None else owner.device
            self._read(line, owner)
        elif line.text.startswith(("NCCL INFO", "NCCL WARN", "NCCL ATTN")) or "NCCL error" in line.text:
            self._read(line, self.job.of_line(line))
            self._reported = line.number
            return "NCCL error" in line.text
        elif self._reported and line.number - self._reported <= LAST_ERROR_LINES and "gloo" not in line.text:
            self._trouble(line, self.job.of_line(line))
        return False

    def _read(self, line: LogLine, owner: ProcessDraft) -> None:
        if found := _INTERFACE.search(line.text):
            self.job.add(NcclInterface(found[1], shorten(found[2]), quotes=(line.quote(),)), owner=owner)
        elif found := _COMMUNICATOR.search(line.text):
            self._communicator(line, owner, found)
        elif found := _TRANSPORT.search(line.text):
            kind = "SHM" if found[1].startswith("direct") else found[1]
            if not self.job.earlier(NcclTransport, kind, owner):
                self.job.add(NcclTransport(kind, quotes=(line.quote(),)), kind, owner)
        else:
            self._trouble(line, owner)

    def _communicator(self, line: LogLine, owner: ProcessDraft, found: re.Match[str]) -> None:
        member, size, identity = int(found[2]), int(found[3]), _IDENTITY.search(line.text)
        event = NcclInit("closed", member, size, identity[1] if identity else "", quotes=(line.quote(),))
        if found[4].startswith("Init"):
            event.state = "started" if found[4] == "Init START" else "complete"
        self.job.add(event, (found[1], event.state), owner)
        # Only in the largest communicator is a member's number its global rank.
        if owner.pid is not None and size > owner.communicator:
            owner.communicator, owner.rank, owner.quotes = size, member, [event.quotes[0]]
            self.job.world(size)
        if device := _DEVICE.search(line.text):
            owner.device = int(device[1])

    def _trouble(self, line: LogLine, owner: ProcessDraft) -> None:
        found = _TROUBLE.search(line.text)
        if not found or not found.lastindex:
            return
        kind = "retry" if ", retrying" in line.text else _TROUBLES[found.lastindex - 1][0]
        peer, twins = _PEER.search(line.text), _TWINS.search(line.text)
        event = NcclTrouble(kind, peer[1] if peer else "", quotes=(line.quote(),))
        event.ranks = (int(twins[1]), int(twins[2])) if twins else ()
        if before := self.job.earlier(NcclTrouble, kind, owner):
            event.count, event.quotes = before.count + 1, (*event.quotes, before.quotes[-1])
        self.job.add(event, kind, owner)
        self.job.note_time(line)
