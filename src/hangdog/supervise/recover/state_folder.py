"""What an attempt is told of the states in the run folder, and when they are removed."""

import contextlib
import shutil
from pathlib import Path

from ...deadline import within
from ...remedy.store import states
from ...runfolder.folder import STATES, WRITE_S
from ..options import Options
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
        if files := self._rescued_files():
            with contextlib.suppress(FileNotFoundError):  # another node was first
                max(files, key=lambda file: file.stat().st_mtime).rename(self._rescue_file)
            self._restarts.rescued = True
        folders = [self._root / name for name in states.names(self._root) if (self._root / name).is_dir()]
        unfinished = [each for each in folders if not {states.MANIFEST, states.OUTCOME} & set(states.names(each))]
        return [f"{folder} is passed over: the run that was saving it did not finish" for folder in unfinished]

    def _rescued_files(self) -> list[Path]:
        return list(self._rescue_file.parent.glob("rescued*.pt"))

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
            within(WRITE_S, self._rescue_file.unlink)

    def clear(self) -> None:
        """The job has finished."""
        if self._options.resume:
            with contextlib.suppress(OSError):
                within(REMOVE_S, self._clear)

    def _clear(self) -> None:
        for path in (*self._root.glob(f"*/{states.MANIFEST}"), *self._rescued_files()):
            path.unlink(missing_ok=True)
        shutil.rmtree(self._root, ignore_errors=True)
