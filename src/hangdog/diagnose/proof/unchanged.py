"""Checks a blocked thread against the kernel's view: asleep with no time-out, and the same in two looks."""

from ...model.threads import Thread
from ..job import Actor, JobIndex
from .graph import Wait


def why_it_may_wake(job: JobIndex, actor: Actor, wait: Wait, two_looks: bool) -> str | None:
    """Return why a blocked thread could wake unaided, such as a time-out, or has already woken. None if it cannot."""
    thread, call = actor.thread, actor.thread.syscall
    if actor.process.probe == "silent" and not (actor.process.exiting and wait.on_gpu):
        return "its process did not answer"
    if actor.process.alarm:
        return "an alarm or timer is set in its process"
    if not wait.on_gpu:
        if thread.state != "S":
            return "it is not asleep" if thread.state else "its state is not known"
        if call is None or (call.timed is None and not wait.retries):
            return "its system call could not be read, and may have a time-out"
        if wait.retries and call.kind not in ("poll", "futex") and wait.kind == "loader":
            return "it is not in the poll that its stack suggests"
        if call.kind == "futex" and call.shared is None:
            return "other processes may share what it waits on"
        # A collective's own deadline has been checked already.
        if call.timed and not wait.retries and wait.kind not in ("collective", "p2p", "rendezvous"):
            return "its wait has a time-out"
    if two_looks and not _unchanged(job.earlier(actor), actor, wait):
        return "it has moved since the look before"
    return None


def _unchanged(earlier: Actor | None, actor: Actor, wait: Wait) -> bool:
    if earlier is None:
        return False
    then, now = earlier.thread, actor.thread
    if actor.is_main and _steps(earlier) != _steps(actor):
        return False
    if wait.on_gpu:
        return then.stack == now.stack and _issued(earlier) == _issued(actor)
    if then.state != "S":
        return False
    if wait.retries:
        return then.io_bytes == now.io_bytes and then.subjects == now.subjects and then.stack == now.stack
    return has_slept(then, now)


def has_slept(then: Thread, now: Thread) -> bool:
    """Return whether two snapshots of one thread show that it did not run between them."""
    return now.switches is not None and then.switches == now.switches and then.syscall == now.syscall


def _steps(actor: Actor) -> int:
    return actor.process.progress.steps if actor.process.progress else 0


def _issued(actor: Actor) -> list[tuple[int | None, int]]:
    return [(membership.issued, len(membership.pending)) for membership in actor.process.memberships]
