"""Works out, from the order of a log's lines, which errors and waits the job recovered from."""

from msgspec.structs import replace

from ...model.events import (
    AnyEvent,
    Cancelled,
    Complaint,
    Event,
    KernelStall,
    Milestone,
    NcclCall,
    NcclInit,
    NcclTrouble,
    OomKill,
    ProgressBar,
    Prompt,
    Step,
    StoreTimeout,
    TaskExit,
)
from ...model.evidence import Evidence, Snapshot
from ...model.processes import Error, Exit, Process

NEVER = float("-inf")
RECENT_STEPS = 3  # an error that this many step lines follow did not stop the job
BUFFERED_LINES = 400  # that a process may have held back, and printed only after its traceback
STALE_S = 24 * 3600  # what the kernel logged this long before its last line is of another job


class LogOrder:
    """Holds the log line numbers of a job's last step, restart and finish, to tell which errors it outlived.

    A step comes before any message that was printed onto its line, as onto a progress bar's.
    """

    def __init__(self, evidence: Evidence, now: Snapshot) -> None:
        steps = [event for event in evidence.events if isinstance(event, Step)]
        lines = list({(step.unit, step.count): step.order for step in reversed(steps)}.values())[::-1]
        self.stale_s = STALE_S + (evidence.quiet_s or 0)
        self.last_step = max((step.order for step in steps), default=NEVER)
        self.recent = min(lines[-RECENT_STEPS:]) if len(lines) >= RECENT_STEPS else NEVER
        # A bar that is full is drawn again when it is closed, which may be after the job's last word.
        moved = max((step.order for step in steps if not (step.unit == "bar" and step.final)), default=NEVER)
        said = max((line for line in _said_done(evidence, steps) if line >= moved), default=NEVER)
        self.finished = max(said, self.last_step) if said > NEVER else NEVER
        ended_on_a_step = said == self.last_step and _ends_with_final_step(steps)
        self.connected = _connected(evidence)
        self.restart = _last_exit_before(now, min(lines[-2:], default=NEVER)) + 1  # The last attempt's first line.
        self.restarted = self.restart > NEVER
        if self.restarted or ended_on_a_step:
            self.restart = max(self.restart, self.recent)

    def recovered_from(self, event: AnyEvent) -> bool:
        if isinstance(event, OomKill | KernelStall) and (event.age_s or 0) > self.stale_s:
            return True
        return event.order < self._outdated_before(event)

    def _outdated_before(self, event: AnyEvent) -> float:
        went_on = max(self.last_step, self.finished)
        match event:
            case StoreTimeout() | NcclTrouble(kind="retry"):
                return max(went_on, self.connected)
            case Complaint(grave=False) if self.finished > NEVER:
                return float("inf")
            case NcclTrouble() | Prompt() | Complaint() | NcclInit(state="started"):
                return went_on
            case OomKill() | KernelStall() | Milestone() | ProgressBar() | NcclCall() | TaskExit(tasks=()):
                return self.recent
            case TaskExit() | Cancelled():
                return self.restart
        return NEVER

    def without_outdated(self, process: Process) -> Process:
        interrupted = any(thread.signalled for thread in process.threads)
        stale = process.seen < self.restart if interrupted else process.seen < max(self.last_step, self.finished)
        return replace(
            process,
            errors=tuple(filter(self._still_matters, process.errors)),
            exit=self._exit_that_matters(process),
            threads=() if stale else process.threads,
            memberships=tuple(
                replace(each, pending=tuple(map(replace, each.pending)))
                for each in process.memberships
                if not any(op.timed_out and op.order < self.restart for op in each.pending)
            ),
        )

    def _still_matters(self, error: Error) -> bool:
        if error.kind == "uncaught":
            return error.order >= max(self.restart, self.recent - BUFFERED_LINES)
        # A thread or a worker can be dead for some steps before it is missed.
        return error.order >= max(self.finished, self.restart if error.kind in ("thread", "feeder") else self.recent)

    def _exit_that_matters(self, process: Process) -> Exit | None:
        ending = process.exit
        if not ending or ending.order < self.restart:
            return None
        untidy = process.multiprocessing and ending.order >= self.finished > NEVER  # as workers often are at exit
        return None if untidy else ending


def when(fact: Event | Error | Exit) -> tuple[float, int]:
    """Return a key that sorts events, exceptions and exits from first to last, in a live job and a log alike."""
    return fact.time, fact.order


def _ends_with_final_step(steps: list[Step]) -> bool:
    return bool(steps) and steps[-1].final and steps[-1].unit != "bar"


def _said_done(evidence: Evidence, steps: list[Step]) -> list[int]:
    """Return the positions in the log at which the job said that it was done, or printed its final step."""
    done = [step.order for step in steps[-1:] if _ends_with_final_step(steps)]
    return done + [each.order for each in evidence.events if isinstance(each, Milestone) and each.kind == "finished"]


def _connected(evidence: Evidence) -> float:
    done = (each for each in evidence.events if isinstance(each, NcclInit) and each.state == "complete")
    return max((each.order for each in done), default=NEVER)


def _last_exit_before(now: Snapshot, steps: float) -> float:
    """Return the log line of the last process exit before line `steps`, which marks a restart, or -inf.

    A traceback does not mark one, because output is buffered.
    """
    exits = (process.exit.order for process in now.processes if process.exit and not process.multiprocessing)
    return max((line for line in exits if line < steps), default=NEVER)
