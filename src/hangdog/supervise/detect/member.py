"""This node's part in an examination, whichever node leads it: it looks, answers, tries remedies and takes note."""

import contextlib
from collections.abc import Iterable

from msgspec.structs import replace

from ...cluster.coordinator import Coordinator
from ...cluster.messages import Answer, AnyEntry, End, Heal, Look, Rest, Suspend
from ...cluster.pooling import FULL_DETAIL_NODES, pack_for_leader
from ...deadline import CallAbandoned
from ...diagnose import diagnose
from ...diagnose.trim_evidence import trim_evidence
from ...model.evidence import FORMAT, Evidence, Snapshot, joined
from ...model.report import Action
from ..lifecycle import Lifecycle, Phase
from ..node import LocalNode
from ..output.messenger import Messenger
from ..process.ending import suspend_ranks
from ..recover.restarts import Restarts
from .tracker import TICK_S, StallTracker

TOO_SLOW = "Its processes could not be read in time."


def living(evidence: Evidence) -> int:
    return sum(not process.exit for process in evidence.snapshots[-1].processes)


class Member:
    """Takes snapshots of this node's processes, and answers the requests of whichever node leads a diagnosis."""

    def __init__(
        self,
        life: Lifecycle,
        node: LocalNode,
        tracker: StallTracker,
        cluster: Coordinator,
        restarts: Restarts,
        messenger: Messenger,
    ) -> None:
        self._life, self._node, self._tracker, self._cluster = life, node, tracker, cluster
        self._restarts, self._messenger = restarts, messenger
        self._seen: Evidence | None = None  # in the examination that is under way

    def poll(self) -> int:
        """Return a count that changes when a trainer on this node makes progress."""
        self._tracker.note(self._life.ask(self._node.poll))
        return self._tracker.pulse.progress

    def look(self, request: Look) -> Evidence:
        """Return one snapshot of this node's processes, threads and collectives, as evidence for a diagnosis."""
        tracker, identity, last = self._tracker, self._cluster.identity, self._tracker.last_seen
        if request.recall and last:
            return last
        began = self._life.now()
        try:
            own, collective_s = self._life.ask(self._node.look, request.thorough, request.stalled)
        except TimeoutError:
            if not request.crashed:
                raise
            return Evidence(FORMAT, "run", (Snapshot(gaps=(TOO_SLOW,)),))  # The job must still be restarted.
        if collective_s is not None and collective_s < tracker.own_quiet_s - TICK_S and not tracker.has_timed_out:
            tracker.moved(self._life.now() - collective_s, "a collective finished")
        own.snapshots[-1].launches = {identity.node: identity.plan} if identity.size > 1 else {}
        if self._life.is_watching and not request.crashed:
            tracker.saw(own, began)
        elif self._life.state is Phase.LAST_LOOK and last and not request.thorough and living(own) < living(last):
            own = last  # the scheduler is signalling the job's processes itself, so the look before has to do
        own = replace(own, quiet_s=tracker.own_quiet_s, overdue=tracker.due().overdue)
        self._seen = joined(self._seen, own) if request.thorough and self._seen else own
        return own

    def answer(self, request: Look, own: Evidence | None) -> Answer:
        tracker, size = self._tracker, self._cluster.identity.size
        answer = Answer(attempt=self._restarts.attempt, timed_out=tracker.has_timed_out)
        if own and size > 1:
            own, digest = self._life.compute(trim_evidence, own) if size > FULL_DETAIL_NODES else (own, None)
            answer.evidence = self._life.compute(
                pack_for_leader, own, size, request.thorough or request.crashed, digest
            )
        with contextlib.suppress(TimeoutError) if request.crashed else contextlib.nullcontext():
            self.poll()
        answer.progress = tracker.pulse.progress
        answer.quiet_s, answer.limit_s, answer.saved = tracker.own_quiet_s, tracker.own_limit_s, tracker.pulse.saved
        return answer

    def adopt_attempt_number(self, answers: Iterable[Answer]) -> None:
        """Set this node's restart count to the highest in the nodes' answers, since a new pod counts from 0."""
        self._restarts.attempt = max(each.attempt for each in answers)

    def heal(self) -> list[Action]:
        return self._life.ask(self._node.heal, self._seen) if self._seen else []

    def follow(self) -> None:
        """Handle the new messages of the node that leads a diagnosis: send snapshots, heal loaders, note outcomes."""
        for heard in self._cluster.news():
            if isinstance(heard.entry, Rest | End):
                self._take_note(heard.entry)
                continue
            if self._life.is_watching:  # an answer that is half made is finished, or this node would seem silent
                self._life.enter(Phase.RESPONDING)
            with contextlib.suppress(CallAbandoned):
                if answer := self._answer_to(heard.entry):
                    self._cluster.answer(heard, answer)

    def _answer_to(self, entry: AnyEntry) -> Answer | None:
        if isinstance(entry, Heal):
            return Answer(actions=self.heal())
        if isinstance(entry, Suspend):
            self._life.ask(suspend_ranks, self._node.probes)
            return Answer()
        if not isinstance(entry, Look):
            return None
        self.poll()
        if self._tracker.is_moving and not entry.crashed and self._life.state is not Phase.POST_MORTEM:
            return self.answer(entry, None)
        own = self.look(entry)
        if not entry.thorough:
            self._tracker.note_waits(self._life.compute(diagnose, own, False))
        return self.answer(entry, own)

    def _take_note(self, entry: Rest | End) -> None:
        tracker = self._tracker
        if isinstance(entry, End):
            self._restarts.adopt_counts(entry)
        else:
            tracker.quiet.looked(self._life.now(), entry.took_s)
            if entry.healing:
                tracker.start_afresh()
            else:
                tracker.heard(entry.quiet_s, entry.limit_s)
                tracker.tell(entry.told)
                tracker.note_work(entry.worked_s)
        if entry.headline:
            self._messenger.headline = entry.headline
            if not self._cluster.identity.shares_log:
                is_whole = isinstance(entry, End) and (entry.halted or entry.verdict == "healthy")
                where = "" if is_whole else f" (the report is in the output of {entry.by})"
                self._messenger.say(entry.headline + where)
