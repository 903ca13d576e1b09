"""Parses the line that NCCL prints for each collective with `NCCL_DEBUG_SUBSYS=COLL`."""

import re

from ....model.events import NcclCall
from ..job import Parser
from ..lines import LogLine
from .nccl import ORIGIN

CALLS_KEPT = 16
_CALL = re.compile(
    r"(AllReduce|Broadcast|Reduce|AllGather|ReduceScatter): opCount ([\da-f]{1,15}) .{0,100}?count (\d{1,18}) "
    r".{0,100}?comm (0x[\da-f]{1,16}) \[nranks=(\d{1,7})\]"
)


class NcclCalls(Parser):
    TRIGGERS = (b": opcount ",)
    ROUTINE = True

    def feed(self, line: LogLine) -> None:
        if not (found := _CALL.search(line.text)) or not (origin := ORIGIN.search(line.text)):
            return
        line.claimed = True
        owner, seq = self.job.of_pid(line, int(origin[2]), origin[1]), int(found[2], 16)
        key = (found[4], seq % CALLS_KEPT)
        before = self.job.earlier(NcclCall, key, owner)
        # The calls of a batch share one number, and some versions leave it at 0 within a node.
        if seq and not (before and before.seq == seq):
            call = NcclCall(seq, found[1], int(found[3]), int(found[5]), found[4], quotes=(line.quote(),))
            self.job.add(call, key, owner)
