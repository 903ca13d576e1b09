"""Whether a job moves, where nobody has counted its steps and only samples of its stacks can tell."""

import re
from collections.abc import Iterable

from ..libraries import users
from ..libraries.torch_data import is_loader_worker
from ..model.base import Stack
from ..model.report import Finding, Report
from .job import Actor, JobIndex

LONG_QUIET_S = 120
BRIEFLY = "The job was watched for {:.0f} s, and a step that takes longer looks like a stall: raise `--watch` to tell."

_COMPUTING = re.compile(r"(^|/)torch/(optim/|autograd/|_tensor\.py|nn/modules/)")
_PART_OF_A_STEP = re.compile(rf"{_COMPUTING.pattern}|(^|/)torch/(utils/data/dataloader\.py|distributed/\w*c10d)")


def _part(stack: Stack) -> Stack:
    """The outermost call that fetches a batch, runs the model, steps or communicates: its callers and its file."""
    inward = stack[::-1]
    depth = next((index for index, frame in enumerate(inward) if _PART_OF_A_STEP.search(frame.file)), 0)
    return inward[:depth]


def passes_through_steps(stacks: Iterable[Stack]) -> bool:
    """A thread that enters or leaves such a call is training. A loop inside one of them, or outside all, is not."""
    return len({_part(stack) for stack in stacks if stack}) > 1


def is_moving(job: JobIndex) -> bool:
    working = [process for process in job.now.processes if not process.exit and not is_loader_worker(process)]
    mains = job.roots if job.ranks else [job.main(process) for process in working]
    return any(_has_counted(job, main) or passes_through_steps(_seen_at(job, main)) for main in mains)


def _has_counted(job: JobIndex, main: Actor) -> bool:
    earlier = job.earlier(main)
    then, now = earlier and earlier.process.progress, main.process.progress
    return bool(then and now and (then.steps, then.batches, then.marks) != (now.steps, now.batches, now.marks))


def _seen_at(job: JobIndex, actor: Actor) -> list[Stack]:
    earlier = job.earlier(actor)
    stacks = [earlier.thread.stack if earlier else (), *actor.thread.visited]
    # A sample of a running thread can be torn, and then it does not lead back to the program's start.
    start = [(frame.file, frame.function) for frame in actor.thread.stack[-1:]]
    return [actor.thread.stack, *(each for each in stacks if [(f.file, f.function) for f in each[-1:]] == start)]


def temper(job: JobIndex, report: Report) -> None:
    """A few seconds without a step are a stall only if something is visibly wrong, or a rank has slept for long."""
    if (job.evidence.quiet_s or 0) >= LONG_QUIET_S:
        return
    first = report.findings[0]
    culprits = [job.main(p) for each in first.processes if (p := job.processes.get(each.key))]
    slow = first.cause in ("busy-loop", "blocked-io") and any(_gets_on(job, main, first) for main in culprits)
    if first.cause == "unknown" or slow:
        report.verdict, first.cause = "inconclusive", "unknown"
    report.unseen.append(BRIEFLY.format(job.now.time - job.evidence.snapshots[0].time))


def _gets_on(job: JobIndex, main: Actor, finding: Finding) -> bool:
    earlier, thread = job.earlier(main), main.thread
    if earlier is None or (earlier.thread.switches == thread.switches and thread.state != "R"):
        return False
    if not thread.stack or any(_COMPUTING.search(frame.file) for frame in thread.stack):
        return True
    if finding.cause == "blocked-io":
        return bool(thread.syscall and thread.syscall.kind in ("read", "write"))  # woken by data, not by a timer
    lines = {users(stack)[0] for stack in _seen_at(job, main) if users(stack)}
    return len(lines) > 1 and not _part(thread.stack) and earlier.thread.io_bytes != thread.io_bytes
