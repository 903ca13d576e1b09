"""Reads the lines that no other parser knows: those that sound like an error, and the job's last output."""

import re

from ....model.events import Complaint
from ..job import KEPT, STAMPS_KEPT, Parser, keep
from ..lines import LogLine, shorten
from ..stamps import find_stamp

READ = 200  # characters: further on, the words are a sample's or a setting's
_GRAVE = re.compile(
    r"\bFATAL\b|[Ff]atal error|^F\d{4} |terminate called|Segmentation fault|core dumped|Caught signal \d|panicked at"
    r"|double free or corruption|(?:free|malloc|munmap_chunk)\(\): |Assertion .{1,200} failed|Check failed: |LLVM ERROR"
    r"|(?i:loss is (?:nan|inf).{0,20}stopping)"
)
_ERROR = re.compile(
    r"\b(?:ERROR|CRITICAL|FAILED|PANIC)\b|(?:^|[:\]|-] )(?:\w+ ){0,2}(?i:error|fatal|exception)(?: \w+){0,3}[:!]"
    r"|^E\d{4} |^\[E\d* |(?i:^(?:error|failed|aborting)\b|\bout of memory|\bunrecoverable\b)|command not found"
    r"|can't open file|No module named|: (?:No such file or directory|Permission denied|No space left|Disk quota exc)"
)
# A warning, a metric, a setting, or what healthy jobs are known to print.
_HARMLESS = re.compile(
    r"(?i:warn|\bretry|\berror\w*(?: \w+){0,3}['\"]? ?[:=] *(?:-?[\d.]+(?:e-?\d+)?(?:\W*$|[%,\s])|none|false|true))"
    r"|^\[?W\d* |Unable to register cu|pip's dependency|not a git repo|Exception ignored|Logging error|atexit"
    r"|\b0 (?:FAILED|ERROR)|^\+ |^\S+\.\w+ FAILED$|^error_file:|^traceback :"
)
_OF_THE_SCHEDULER = re.compile(r"(?:srun|slurmstepd[\w.-]*|sbatch): |=>> PBS")


class Complaints(Parser):
    TRIGGERS = (
        b"error", b"fatal", b"critical", b"failed", b"panic", b"exception", b"abort", b"terminate called", b"dumped",
        b"segmentation", b"caught signal", b"corruption", b"(): ", b"loss is ", b"out of memory", b"unrecoverable",
        b"not found", b"open file", b"no module", b"no such file", b"denied", b"no space", b"quota", b".cc:", b".cpp:",
    )  # fmt: skip
    ROUTINE = True

    def feed(self, line: LogLine) -> None:
        text = line.text.strip()[:READ]
        if line.claimed or line.mentioned or _HARMLESS.search(text):
            return
        if (grave := bool(_GRAVE.search(text))) or _ERROR.search(text):
            # The first few since the last step say the most, and the last one says how near the end they are.
            file = self.job.file
            file.complaints += 1
            complaint = Complaint(shorten(line.text), grave, quotes=(line.quote(),))
            self.job.add(complaint, (file.name, grave, min(file.complaints, KEPT)))


class LastOutput(Parser):
    """Finds when the job last printed anything, in a log that ends with a scheduler's cancellation."""

    TRIGGERS = (b"cancelled at", b"death signal")
    LOOKS_BACK = True

    def feed(self, line: LogLine) -> None:
        file = self.job.file
        if line.claimed or file.cancelled or not line.text.strip() or _OF_THE_SCHEDULER.match(line.text):
            return
        if stamp := (None if line.bar else find_stamp(line.text)) or find_stamp(line.stamp):
            keep(file.own_stamps, stamp, STAMPS_KEPT)
        file.last_own = line.quote(), stamp
