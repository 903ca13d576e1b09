"""Parses the messages with which PBS, LSF, HTCondor, Kubernetes and Ray end a job."""

import re

from ....model.events import Cancelled, OomKill
from ..job import Parser
from ..lines import LogLine

_REASONS = {
    "time limit": re.compile(r"PBS: job killed: (?:walltime|cput)|^TERM_(?:RUN|CPU)LIMIT|Reason: +DeadlineExceeded"),
    "preemption": re.compile(r"^TERM_PREEMPT"),
    "": re.compile(r"^TERM_(?:FORCE_)?(?:OWNER|ADMIN)"),
}
_OOM = re.compile(
    r"PBS: job killed: v?mem|^TERM_MEMLIMIT|\bOOMKilled\b|has gone over (?:cgroup )?memory limit"
    r"|killed due to (?:the node running low on memory|memory pressure)"
)


class Schedulers(Parser):
    TRIGGERS = (b"job killed", b"term_", b"deadlineexceeded", b"oomkilled", b"memory limit", b"killed due to")

    def feed(self, line: LogLine) -> None:
        if _OOM.search(line.text):
            self.job.add(OomKill(quotes=(line.quote(),)))
            line.claimed = True
        for reason, pattern in _REASONS.items():
            if pattern.search(line.text):
                self.job.cancel(line, Cancelled(reason))
                line.claimed = True
