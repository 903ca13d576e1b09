"""Holds this node's place in the job from one attempt to the next, or stands by for one."""

import contextlib
import logging
import os
from collections.abc import Callable
from dataclasses import replace

from msgspec import structs

from ...cluster import muster, relaunch
from ...cluster.identity import NodeIdentity, plan_of
from ...cluster.messages import Answer, End
from ...cluster.shared_log import SharedLog
from ...deadline import CallAbandoned, within
from ...fs import DEADLINE_S
from ..lifecycle import Lifecycle, Phase
from ..options import REPLACE_WITHIN_S, Options
from ..output.messenger import Messenger
from ..process.job import Job
from ..process.scheduler import Requeues

NodeCheck = Callable[[], str | None]  # returns what is wrong with this machine

log = logging.getLogger(__name__)


class Crew:
    """Agrees with the other nodes on each restart, and fits the job's command to the place that this node gets."""

    def __init__(
        self,
        options: Options,
        job: Job,
        identity: NodeIdentity,
        shared_log: SharedLog | None,
        *,
        life: Lifecycle,
        messenger: Messenger,
        requeues: Requeues,
        check_node: NodeCheck,
    ) -> None:
        self.identity = identity  # with the place of the present attempt as its index
        self.variables: dict[str, str] = {}  # to change for the job
        self._job, self._log, self._life = job, shared_log, life
        self._messenger, self._requeues, self._check_node = messenger, requeues, check_node
        self._first, self._command = identity, job.command
        self._may_replace = identity.stands_by and (identity.index or 0) < identity.size
        # Under a scheduler's launcher no node comes later.
        limit_s = options.replace_within_s or (
            REPLACE_WITHIN_S if identity.may_change and not identity.shares_log else 0.0
        )
        self._terms = muster.Terms(limit_s, self._say, self._refuse)

    @property
    def stands_by(self) -> bool:
        return bool(self._log and self._log.stands_by)

    def agree(self, end: End, *, is_ready: bool) -> bool:
        """Return whether the job starts again, here or without this node. `is_ready`: its processes here are gone."""
        if not (self._log or is_ready or self._job.stop_signal):
            self._refuse(end, "the job's processes are not gone")
        if not self._log or self.stands_by:  # It may have been replaced while it was frozen.
            return is_ready
        with contextlib.suppress(CallAbandoned):
            return self._muster(end, is_ready) and is_ready
        return False

    def stand_by(self) -> End | None:
        """Wait for a place, and return the decision that gave one or that ended the job. None: it ended by itself."""
        assert self._log
        self._life.enter(Phase.AGREEING)
        self._say(f"{self._first.node} stands by, and runs the job if another node is lost")
        self._is_sound()
        while end := muster.stand_by(self._log, self._life, self._may_replace):
            self._may_replace = False
            if not (end.restart and self._muster(end, self._is_sound())):
                return structs.replace(end, restart=False)
            if not self.stands_by:
                return end
        return None

    def _is_sound(self) -> bool:
        if problem := self._life.finish(self._check_node):
            self._messenger.say_once(f"warning: {self._first.node} takes no place in the job: {problem}")
        return not problem

    def _muster(self, end: End, is_ready: bool) -> bool:
        shared_log, first = self._log, self._first
        assert shared_log
        self._life.enter(Phase.AGREEING)
        own = Answer(ready=is_ready, index=first.index, is_head=first.is_static and first.index == 0)
        if first.may_change:
            with contextlib.suppress(OSError):
                own.is_head = own.is_head or self._life.finish(within, DEADLINE_S, self._hosts_rendezvous)
                own.address = self._life.finish(within, DEADLINE_S, relaunch.own_address)
        shared_log.offer(own)
        start = muster.Muster(shared_log, self._life, self._terms).run(end)
        if start.go and not self.stands_by:
            place = start.places[first.node]
            self._job.command, self.variables = relaunch.fitted(
                self._command, os.environ, first.index, place, start.head
            )
            plan = plan_of({**os.environ, **self.variables}, self._job.command)
            self.identity = replace(first, index=None if first.index is None else place, plan=plan)
        return start.go

    def _hosts_rendezvous(self) -> bool:
        """Return whether this node can serve the address in the command, or no node has to, as with etcd."""
        return not self._first.needs_head or relaunch.is_this_machine(self._first.plan.address)

    def _say(self, text: str) -> None:
        log.info("%s", text)
        self._messenger.say(text)

    def _refuse(self, end: End, reason: str) -> None:
        self._say(f"no node is restarted: {reason}")
        if end.requeue and (failure := self._requeues.request(end.faults)):
            self._say(failure)
