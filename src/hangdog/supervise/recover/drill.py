"""Follows `--drill`, which saves and restarts the job once on purpose, and words its outcome."""

from collections.abc import Callable

from ...model.report import Action
from ...model.status import Resume
from ...model.units import duration
from ...remedy.state.store import DRILL

STEPS_TO_PASS = 2  # after the drill's: by then every check of the resume has been made


class Drill:
    """Knows whether the drill is still to come or under way, across the attempts of one run."""

    def __init__(self, step: int | None, now: Callable[[], float], tell: Callable[[str, bool], None]) -> None:
        """`tell` is given the outcome, and whether it is the same on every node."""
        self._step, self._now, self._tell = step or 0, now, tell
        self.is_due = bool(step)
        self._saved_at: float | None = None  # until the outcome is known

    def variables(self) -> dict[str, str]:
        """Return the variable that tells the job at which step to wait for the drill."""
        return {DRILL: str(self._step) if self.is_due else ""} if self._step else {}

    def note_save(self, action: Action | None) -> bool:
        """Take note of the drill's save, and return whether the job can be restarted from it."""
        self.is_due = False
        if action and action.done:
            self._saved_at = self._now()
            return True
        self.fail(f"{action.text if action else 'Nothing was saved.'} The job goes on, and a fault would cost its work")
        return False

    def fail(self, reason: str) -> None:
        self._saved_at = None
        self._tell(f"the drill has failed: {reason}", True)

    def follow(self, resumes: list[Resume], step: int, has_finished: bool = False) -> None:
        """Tell the outcome once a later attempt, which has reported these resumes, has trained past the drill."""
        if self._saved_at is None or not (has_finished or (resumes and step >= self._step + STEPS_TO_PASS)):
            return None
        if not resumes:
            return self.fail("the job has not loaded the state that was saved")
        took, self._saved_at = duration(self._now() - self._saved_at), None
        done = f"the job was saved and restarted, and had trained on from step {resumes[-1].step} within {took}"
        if differences := resumes[-1].differences:
            return self._tell(f"the drill is over: {done}, but not exactly: {differences[0]}", False)
        return self._tell(f"the drill has passed: {done}, with no difference found", True)

    def close(self) -> None:
        """Tell the outcome of a drill that the end of the run has cut short."""
        if self._saved_at is not None:
            self.fail("the job has ended without training on from the state that was saved")
        elif self.is_due:
            self._tell(f"there was no drill, since no optimizer took step {self._step} in this run", True)
