"""Decides when the state of one attempt is saved: at a hang, when a trainer is ending, and before we end the job."""

import contextlib
import logging
import math
from collections.abc import Collection, Iterator

from ...cluster.coordinator import Coordinator
from ...deadline import CallAbandoned, within
from ...model.report import Action
from ..detect.tracker import StallTracker
from ..lifecycle import Lifecycle, Phase
from ..node import LocalNode
from ..options import Options
from ..output.messenger import Messenger
from .endings import TrainingEndings
from .forecast import forecast
from .paused_trainers import SaveTrigger
from .save_round import SaveOutcome
from .state_folder import StateFolder

PAUSE_S = 5.0  # well within the roll call of a save
TRIAL_S = 15.0  # for the trial write by which the time to save is estimated

log = logging.getLogger(__name__)


class SavePolicy:
    """Has this node's ranks save their training state at a hang, a crash or SIGTERM, and then lets them go on."""

    def __init__(
        self,
        options: Options,
        life: Lifecycle,
        node: LocalNode,
        tracker: StallTracker,
        cluster: Coordinator,
        messenger: Messenger,
        folder: StateFolder,
    ) -> None:
        self.last: Action | None = None  # what came of the latest save
        self.failure_saved_at = -math.inf  # when a save last ended for which a trainer had raised or died
        self.endings = TrainingEndings()  # known once the job has exited by itself with status 0
        self._is_wanted, self._life, self._node, self._tracker = options.rescue, life, node, tracker
        self._cluster, self._messenger, identity = cluster, messenger, cluster.identity
        self._next_listing = 0.0
        self._trainers, self._folder = node.paused_trainers, folder
        self._time_to_save_s, self._may_forecast = options.time_to_save_s, not (life.attempt or identity.index)

    def tick(self) -> None:
        """Save the state if a trainer is ending, or if another node has begun saving."""
        if not self._is_wanted:
            return
        self._print_notices()
        trigger = self._life.ask(self._trainers.trigger, self._folder.root, self._may_be_awaited())
        if trigger is SaveTrigger.NONE:
            self._print_forecast()
        else:
            with self._saving():
                try:
                    self._save_if_due(wake_suspended=False)
                    if self.last and self.last.done and self._life.ask(self._trainers.has_failure):
                        self.failure_saved_at = self._life.now()
                finally:
                    self._life.ask(lambda: self._trainers.release(is_final=trigger is SaveTrigger.ENDING))

    def _may_be_awaited(self) -> bool:
        """Return whether to look for a save that another node has begun. A long pause may be usual in this job."""
        now = self._life.now()
        if is_due := self._tracker.quiet.since_progress(now) > PAUSE_S and now >= self._next_listing:
            self._next_listing = now + PAUSE_S
        return is_due or not self._tracker.is_moving

    def save_hung(self, lost: Collection[int]) -> Action:
        """Save the state of a job that has hung or stalled, unless it is saved already, and return the result."""
        with self._saving():
            try:
                if self.last and not self._has_unsaved_work(wake_suspended=False):
                    return self.last
                outcome = self._save(is_moving=False, wake_suspended=False, lost=lost)
                self._finish(outcome)
                return outcome.action
            finally:
                self._life.ask(lambda: self._trainers.release(is_final=False))

    def judge_clean_exit(self) -> None:
        """Record whether training really finished in a job that exited with 0, and warn if a trainer crashed."""
        if self._is_wanted:
            with contextlib.suppress(CallAbandoned), self._saving():
                self.endings = self._life.ask(self._trainers.endings)
        if self.endings.has_crashed:
            self._messenger.say("a training process has failed, although the command exited with status 0")

    def save_at_end(self, is_ending_badly: bool) -> None:
        """Save the training state if the job has failed or is to be killed. Its ranks stay paused afterwards."""
        if self._is_wanted:
            with contextlib.suppress(CallAbandoned), self._saving():
                if is_ending_badly:
                    self._save_if_due(wake_suspended=True)
                self._life.ask(self._node.poll)
                self._print_notices()

    def release(self, until_term: bool) -> None:
        """Let the ranks that paused for a save exit. With `until_term`, they take no more steps before SIGTERM."""
        if self._is_wanted:
            with contextlib.suppress(OSError):
                self._life.ask(lambda: self._trainers.release(is_final=True, until_term=until_term))

    def withdraw_stale_export(self) -> None:
        """Delete the checkpoint that hangdog saved if the job has since written a later one, so that it loads that."""
        with contextlib.suppress(OSError):
            step = self._life.ask(self._trainers.checkpoint_since_save) if self._is_wanted else 0
            if step and self._life.finish(self._folder.withdraw_export, step):
                text = f"the job's own checkpoint of step {step} is newer, so HANGDOG_RESUME_FROM will not be set"
                self._messenger.say(text)

    @contextlib.contextmanager
    def _saving(self) -> Iterator[None]:
        before = self._life.state
        self._life.enter(Phase.SAVING)
        try:
            yield
        finally:
            self._life.enter(before)

    def _print_notices(self) -> None:
        identity = self._cluster.identity
        for text, is_routine in self._life.ask(self._trainers.notices):
            if not (is_routine and identity.shares_log and identity.index):
                self._messenger.say_once(text)

    def _print_forecast(self) -> None:
        """Say once in a run, on its first node, how large the state is and whether there will be time to write it."""
        if self._may_forecast and (size := self._life.ask(self._trainers.state_size)):
            self._may_forecast = False
            folder = self._folder.root.parent
            try:
                text = self._life.compute(within, TRIAL_S, forecast, size, folder, self._time_to_save_s)
            except OSError as error:
                text = f"warning: a trial write to {folder} has failed ({error.strerror or error}), and so may a save"
            self._messenger.say(text)

    def _has_unsaved_work(self, *, wake_suspended: bool) -> bool:
        return self._life.ask(self._trainers.has_unsaved_work, self._folder.root, wake_suspended)

    def _save(self, *, is_moving: bool, wake_suspended: bool, lost: Collection[int] = ()) -> SaveOutcome:
        root, export = self._folder.root, self._folder.export_file
        outcome = self._life.ask(
            lambda: self._trainers.save(root, export, is_moving=is_moving, wake_suspended=wake_suspended, lost=lost)
        )
        self._cluster.expect_only(outcome.nodes_left)
        self.last = outcome.action
        return outcome

    def _save_if_due(self, *, wake_suspended: bool) -> None:
        if self._has_unsaved_work(wake_suspended=wake_suspended) and not self._cluster.is_barred():
            outcome = self._save(is_moving=True, wake_suspended=wake_suspended)
            if outcome.is_ours:
                log.info("%s", outcome.action.text)
                self._messenger.say_action(outcome.action)
            self._finish(outcome)

    def _finish(self, outcome: SaveOutcome) -> None:
        if warning := self._life.ask(outcome.finish):
            self._messenger.say(warning)
