"""Judges from samples of its stacks whether a job moves, where nobody has counted its steps."""

from collections.abc import Iterable

from ..libraries import c10d, torch_core, torch_data, users
from ..model.base import Stack
from ..model.causes import Cause
from ..model.processes import Process
from .job import Actor, JobIndex

LONG_QUIET_S = 120
BRIEFLY = "The job was watched for {:.0f} s, and a step that takes longer looks like a stall: raise `--watch` to tell."

_PARTS_OF_A_STEP = (*torch_core.COMPUTING, torch_data.DATALOADER, c10d.C10D)


def _part(stack: Stack) -> Stack:
    """Return the frames that lead to a stack's outermost call of a loader, model, optimizer or collective."""
    inward = stack[::-1]
    depth = next((index for index, frame in enumerate(inward) if any(frame in code for code in _PARTS_OF_A_STEP)), 0)
    return inward[:depth]


def passes_through_steps(stacks: Iterable[Stack]) -> bool:
    """Return whether a thread's sampled stacks are in different stages of a training step, unlike a stuck loop's."""
    return len({_part(stack) for stack in stacks if stack}) > 1


def is_moving(job: JobIndex) -> bool:
    working = [
        process for process in job.now.processes if not process.exit and not torch_data.is_loader_worker(process)
    ]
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


def is_brief(job: JobIndex) -> bool:
    """Return whether the job was only sampled briefly, and is not known to have been stalled for two minutes."""
    return job.evidence.sampled_only and (job.evidence.quiet_s or 0) < LONG_QUIET_S


def may_only_be_slow(job: JobIndex, process: Process, cause: Cause) -> bool:
    """Return whether a briefly sampled process is making progress, though it seems to busy-loop or block on I/O."""
    return cause in ("busy-loop", "blocked-io") and is_brief(job) and _gets_on(job, job.main(process), cause)


def _gets_on(job: JobIndex, main: Actor, cause: Cause) -> bool:
    earlier, thread = job.earlier(main), main.thread
    if earlier is None or (earlier.thread.switches == thread.switches and thread.state != "R"):
        return False
    if not thread.stack or any(code.on(thread.stack) for code in torch_core.COMPUTING):
        return True
    if cause == "blocked-io":
        return bool(thread.syscall and thread.syscall.kind in ("read", "write"))  # woken by data, not by a timer
    lines = {users(stack)[0] for stack in _seen_at(job, main) if users(stack)}
    return len(lines) > 1 and not _part(thread.stack) and earlier.thread.io_bytes != thread.io_bytes
