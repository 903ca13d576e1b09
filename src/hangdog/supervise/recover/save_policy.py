"""Decides when the state of one attempt is saved: at a hang, when a trainer is ending, and before we end the job."""

import contextlib
import logging
from collections.abc import Iterator

from ...cluster.messages import Look
from ...deadline import CallAbandoned
from ...model.report import Action
from ...runfolder.folder import STATES
from ..detect.member import Member
from ..lifecycle import Phase
from ..options import Options
from .endings import TrainingEndings
from .paused_trainers import Alarm

_ROUTINE = ("--resume saves", "resuming after", "the weights, optimizer")  # which the first node says for all

log = logging.getLogger(__name__)


class Keeper:
    def __init__(self, options: Options, member: Member) -> None:
        self.last: Action | None = None  # what came of the latest saving
        self.endings = TrainingEndings()  # known once the job has exited by itself with status 0
        self._is_wanted, self._member, self._life = options.rescue, member, member.life
        self._root = member.rescue_file.with_name(STATES)

    @property
    def has_session(self) -> bool:
        """Whether the ranks save a share each, and not one of them a file."""
        return self._is_wanted and bool(self._life.ask(self._member.node.held.ranks))

    def attend(self) -> None:
        """For each tick."""
        if not self._is_wanted:
            return
        held = self._member.node.held
        self._pass_on_sayings()
        alarm = self._life.ask(held.alarm, self._root, not self._member.tracker.is_moving)
        if alarm is not Alarm.NONE:
            with self._saving():
                try:
                    self._save_if_due(is_moving=True, wakes=False)
                finally:
                    self._life.ask(held.release, alarm is Alarm.ENDING)

    def save_hung(self) -> Action:
        with self._saving():
            held = self._member.node.held
            try:
                if not self.last or self._life.ask(held.has_news, self._root, False):
                    self.last = self._life.ask(held.save, self._root, False, False).action
            finally:
                self._life.ask(held.release, False)
        return self.last

    def judge_clean_exit(self) -> None:
        """Find out how the trainings have ended, in a job that has exited with status 0."""
        if self._is_wanted:
            with contextlib.suppress(CallAbandoned), self._saving():
                self.endings = self._life.ask(self._member.node.held.endings)
        if self.endings.has_crashed:
            self._member.messenger.say("a training process has failed, although the command exited with status 0")

    def wind_up(self, is_ending_badly: bool) -> None:
        """Once the watching is over. The trainers then stay where they are until `release`."""
        if self._is_wanted:
            with contextlib.suppress(CallAbandoned), self._saving():
                if is_ending_badly:
                    self._save_if_due(is_moving=True, wakes=True)
                self._life.ask(self._member.node.poll)
                self._pass_on_sayings()

    def release(self, until_term: bool) -> None:
        if self._is_wanted:
            with contextlib.suppress(OSError):
                self._life.ask(self._member.node.held.release, True, until_term)

    @contextlib.contextmanager
    def _saving(self) -> Iterator[None]:
        before = self._life.state
        self._life.enter(Phase.SAVING)
        try:
            yield
        finally:
            self._life.enter(before)

    def _pass_on_sayings(self) -> None:
        member = self._member
        for text in self._life.ask(member.node.held.sayings):
            if not (member.cluster.identity.shares_log and member.cluster.identity.index and text.startswith(_ROUTINE)):
                member.messenger.say_once(text)

    def _save_if_due(self, is_moving: bool, wakes: bool) -> None:
        member, held = self._member, self._member.node.held
        if not self._life.ask(held.has_news, self._root, wakes):
            return
        if self.has_session:
            self.last, is_ours = self._life.ask(held.save, self._root, is_moving, wakes)
        elif member.tracker.told.rescue or member.cluster.end or self._life.ask(self._is_being_written):
            return
        else:
            self._life.ask(held.stop)
            member.look(Look(crashed=True))
            self.last, is_ours = member.rescue()[0], True
            member.restarts.rescued |= self.last.done
        if is_ours:
            log.info("%s", self.last.text)
            member.messenger.say(self.last.text)

    def _is_being_written(self) -> bool:
        """By another node, whose replica is as good as ours."""
        file = self._member.rescue_file
        return self._member.cluster.identity.size > 1 and any(file.parent.glob(f"{file.name}.*.partial"))
