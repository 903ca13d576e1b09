"""What an attempt is told of the states in the run folder, and when they are removed."""

import contextlib
from pathlib import Path

from ...deadline import within
from ...remedy.state.store import exports, shards, states
from ...runfolder.folder import STATES, WRITE_S
from ..options import Options
from .endings import TrainingEndings
from .restarts import Restarts

REMOVE_S = 60.0


class Resuming:
    def __init__(self, options: Options, rescue_file: Path, restarts: Restarts) -> None:
        self._options, self._rescue_file, self._restarts = options, rescue_file, restarts
        self._root = rescue_file.with_name(STATES)

    def take_over(self) -> list[str]:
        """Adopt what an earlier run has left. Gives lines for the user."""
        with contextlib.suppress(OSError):
            return within(WRITE_S, self._take_over) if self._options.resume else []
        return []

    def _take_over(self) -> list[str]:
        (self._root / states.CROWDED).unlink(missing_ok=True)
        if files := exports.find(self._rescue_file):
            with contextlib.suppress(FileNotFoundError):  # another node was first
                files[0].rename(self._rescue_file)
            self._restarts.rescued = True
        folders = states.folders(self._root)
        unfinished = [each for each in folders if not {states.MANIFEST, states.OUTCOME} & set(states.names(each))]
        return [f"{folder} is passed over: the run that was saving it did not finish" for folder in unfinished]

    def variables(self) -> dict[str, str]:
        found = {"HANGDOG_RESUME_FROM": str(self._rescue_file)} if self._restarts.rescued else {}
        if self._options.resume:
            found[states.VARIABLE] = str(self._root)
            found[states.EVERY_VARIABLE] = str(self._options.snapshot_every or "")
        return found

    def drop_stale(self) -> None:
        """Remove a single rescued file that is behind the job's own checkpoint, which a later run could not know."""
        self._restarts.rescued = False
        with contextlib.suppress(OSError):
            if within(WRITE_S, exports.step_of, self._rescue_file) is not None:
                within(WRITE_S, self._rescue_file.unlink)

    def remove_finished(self, endings: TrainingEndings) -> list[str]:
        """Remove the states of the trainings that have run to their end. Return lines for the user about the rest."""
        with contextlib.suppress(OSError, shards.Damaged):
            if self._options.resume and (endings.finished or endings.unfinished):
                return within(REMOVE_S, self._remove_finished, endings)
        return []

    def _remove_finished(self, endings: TrainingEndings) -> list[str]:
        is_all = not endings.unfinished
        if endings.finished:
            states.remove_trainings(self._root, {*endings.finished, *([states.DISCOVERED] if is_all else [])})
        for path in exports.find(self._rescue_file) if is_all else ():
            path.unlink(missing_ok=True)
        kept = [folder for folder, _ in states.complete(self._root)] + exports.find(self._rescue_file)
        why = "nothing shows that its training has run to its end. The next run with this --dir goes on from it"
        return [f"{path} is kept, since {why}" for path in kept[:1] if not endings.has_crashed]
