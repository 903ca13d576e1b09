"""Looks after the saved states of a run between its attempts: what the next one is told, and what is removed."""

import contextlib
import json
import os
from pathlib import Path

from ...cluster.identity import NodeIdentity
from ...deadline import within
from ...fs import why_no_renames
from ...model.base import UsageError
from ...remedy.state.store import ALLOW_INEXACT, exports, records, shards, states
from ...runfolder.folder import STATES, WRITE_S
from ..options import Options
from .endings import TrainingEndings

REMOVE_S = 60.0


class StateFolder:
    """Knows where a run's saved checkpoints are, and from which of them the job may resume when it starts again."""

    def __init__(self, options: Options, run_folder: Path, identity: NodeIdentity) -> None:
        self._options, self._launch, self._is_first_node = options, identity.launch, not identity.index
        self.root = run_folder.resolve() / STATES
        self.export_file = self.root.with_name(exports.name_for(identity.launch))
        own = os.urandom(6).hex()
        name = f"{identity.job}-{identity.launch}" if identity.size > 1 else own
        job = identity.job if identity.is_scheduled else own
        is_shared = bool(options.dir and options.dir_is_shared)
        self._run = records.RunIdentity(str(self.root), name, job, is_shared, identity.is_elastic)
        self._lock: int | None = None
        self._foreign_export: int | None = None  # when an exported file that is not this run's was written

    def take_over(self) -> list[str]:
        """Adopt the checkpoints that an earlier run left in the folder, and return warnings of unfinished ones."""
        with contextlib.suppress(OSError):
            return within(WRITE_S, self._take_over) if self._options.rescue else []
        return []

    def _take_over(self) -> list[str]:
        if reason := why_no_renames(self.root.parent):
            raise UsageError(f"no state can be saved in {self.root.parent}, where a rename fails ({reason}): use --dir")
        self.export_file = exports.path_for(self.root.parent, self._launch)
        self._lock = records.lock(self._run) if self._is_first_node else None
        if not self._options.resume:
            self._foreign_export = self.export_file.stat().st_mtime_ns if self.export_file.exists() else None
            return []
        (self.root / states.CROWDED).unlink(missing_ok=True)
        with contextlib.suppress(FileNotFoundError):  # Another node was first.
            for newest in exports.find(self.export_file)[:1]:
                newest.rename(self.export_file)
        ended = {states.MANIFEST, states.OUTCOME}
        saves = (folder for folder in states.folders(self.root) if not folder.name.endswith(("-copy", "-journals")))
        unfinished = [folder for folder in saves if ended.isdisjoint(states.names(folder))]
        return [f"{folder} is passed over: the run that was saving it did not finish" for folder in unfinished]

    def become_first_node(self) -> None:
        """Show that the run is alive, and tidy up at its end, in the place of a first node that was lost."""
        with contextlib.suppress(OSError):
            if self._options.rescue and self._lock is None:
                self._lock = within(WRITE_S, records.lock, self._run)

    def _exported_step(self) -> int | None:
        """Return the step of the single-file checkpoint from which this run may resume, or None if there is none."""
        file = self.export_file
        if file.name not in states.names(file.parent) or file.stat().st_mtime_ns == self._foreign_export:
            return None
        return exports.step_of(file)

    def variables(self) -> dict[str, str]:
        """Return the environment variables that tell the job, at its next start, where its saved state is."""
        found = {ALLOW_INEXACT: "1"} if self._options.allow_inexact else {}
        with contextlib.suppress(OSError):
            if self._options.rescue and within(WRITE_S, self._exported_step) is not None:
                found[exports.VARIABLE] = str(self.export_file)
        if self._options.rescue:
            found[records.VARIABLE] = json.dumps(self._run)
        if self._options.resume:
            found[states.VARIABLE], every = str(self.root), self._options.snapshot_every
            found[states.EVERY_VARIABLE] = "" if every is None else str(every)
        return found

    def withdraw_export(self, checkpoint_step: int) -> bool:
        """Delete hangdog's single-file checkpoint if its step is below `checkpoint_step`, and return whether it was."""
        step = within(WRITE_S, self._exported_step)
        if step is None or step >= checkpoint_step:
            return False
        within(WRITE_S, self.export_file.unlink)
        return True

    def remove_finished(self, endings: TrainingEndings) -> list[str]:
        """Delete the checkpoints of training loops that have finished, and return a message if any other is kept."""
        with contextlib.suppress(OSError, shards.DamagedState):
            if self._options.resume and (endings.finished or endings.unfinished):
                return within(REMOVE_S, self._remove_finished, endings)
        return []

    def _remove_finished(self, endings: TrainingEndings) -> list[str]:
        known = records.read_all(self.root)
        last = {each.number: each for each in known}.values()  # An earlier attempt may have finished some trials.
        earlier = {each.number for each in last if each.has_finished and each.job == self._run.job}
        finished = (earlier | endings.finished) - endings.unfinished
        tokens = [each.token for each in known if each.number in finished]
        if not (endings.unfinished or self._is_export_anothers(known)):
            for path in exports.find(self.export_file):
                path.unlink(missing_ok=True)
            states.remove_trainings(self.root, {*finished, states.DISCOVERED}, tokens)
        elif finished:
            states.remove_trainings(self.root, finished - {states.DISCOVERED}, tokens)
        unfinished = endings.unfinished - {states.DISCOVERED}
        kept = [folder for folder, manifest in states.complete(self.root) if manifest["training"] in unfinished]
        why = "nothing shows that its training has run to its end. The next run with this --dir goes on from it"
        found = [] if endings.has_crashed or not endings.unfinished else kept + exports.find(self.export_file)
        return [f"{path} is kept, since {why}" for path in found[:1]]

    def _is_export_anothers(self, known: list[records.TrainingRecord]) -> bool:
        """Return whether the exported file is of a training that did not begin in this run, but in another job's."""
        own = {each.number for each in known if each.run == self._run.name}
        tokens = [records.token_of(folder) for folder, _ in states.complete(self.root, states.DISCOVERED)[:1]]
        return any(each.token in tokens and each.number not in own for each in known)

    def close(self, has_finished: bool) -> None:
        """Show that this run is over, and remove the records of its trainings unless a state needs them."""
        if self._lock is not None:
            os.close(self._lock)
            with contextlib.suppress(OSError, shards.DamagedState):
                within(WRITE_S, records.tidy, self.root, self._run.name, has_finished)
