"""This supervisor as one of several: it looks at its node when asked, and examines the whole job in its turn."""

import contextlib
import random
import time
from collections.abc import Collection, Iterator
from pathlib import Path

from msgspec.structs import replace

from ..cluster.messages import Answer, AnyEntry, End, Heal, Hold, Look, Rescue, Rest, Start
from ..cluster.pooling import FULL_DETAIL_NODES, Pool, share
from ..cluster.shared_log import IDLE_POLL_S, Heard, LostLead, SharedLog
from ..deadline import within
from ..diagnose import diagnose
from ..diagnose.essentials import essentials
from ..model.evidence import Evidence
from ..model.nodes import name_nodes
from ..model.packing import Unpacker
from ..model.report import Action
from . import remedies
from .crew import CRASH_LOOK_S, Abandoned, Crew, Ending
from .ending import KILL_WAIT_S
from .lookout import Lookout
from .restarts import Restarts
from .suspension import awake_time

ANSWER_S = IDLE_POLL_S + 10
HURRIED_ANSWER_S, HURRIED_TURN_S = 3.0, 8.0  # once the scheduler's grace period is running
RESCUE_S = 1800.0
NODES_PER_S = 100  # a larger job is given longer to answer, and left alone through longer pauses
LEAST_PAUSE_S = 2.0
BETWEEN_TURNS_S = 1.0
WAIT_S = 0.05


class Delegate(Crew):
    def __init__(self, lookout: Lookout, restarts: Restarts, rescue_file: Path, meeting: SharedLog) -> None:
        super().__init__(lookout, restarts, rescue_file)
        self._meeting = meeting
        self._seat = meeting.identity
        self._answer_s = ANSWER_S + self._seat.size / NODES_PER_S
        # Node 0 goes first, so that the verdict is in the log that people read, and the rest do not all try at once.
        self._courtesy_s = 0.0 if self._seat.index == 0 else 1 + random.uniform(0, 1 + self._seat.size / NODES_PER_S)
        self._wanted_since: float | None = None
        self._rested = 0.0
        self._crashed = self._crash_told = self._crowded = self._in_chair = self._healing = False
        self._own: Evidence | None = None  # the last look at this node
        self._end: Heard | None = None  # another node's decision
        self._begin_examination()

    def _begin_examination(self) -> None:
        self._unpacker = Unpacker()
        self._answers: dict[str, Answer] | None = None  # to the last pass, without their evidence
        self._silent: set[str] = set()
        self._left: set[str] = set()
        self._alone = "the other nodes could not be asked"  # why this node must act on its own view, if it must

    # What any node does.

    def serve(self) -> None:
        if self._is_moving():
            self._wanted_since = None
        pause_s = self.lookout.quiet.since_progress(awake_time())
        self._meeting.listen(IDLE_POLL_S if self._is_moving() else pause_s / 10)
        self._hear()

    def _is_moving(self) -> bool:
        quiet = self.lookout.quiet
        return quiet.since_progress(awake_time()) < min(quiet.usual_pause_s, self.lookout.own_limit_s)

    def _hear(self) -> None:
        latest = None
        for latest in self._meeting.news():
            self._wanted_since = None
            if isinstance(latest.entry, Rest):
                self._note(latest.entry)
            elif isinstance(latest.entry, End) and not self._crowded:
                return self._obey(latest, latest.entry)
        if latest and (answer := self._answer_to(latest.entry)):
            self._meeting.answer(latest, answer)
        return None

    def _note(self, rest: Rest) -> None:
        self._rested = awake_time()
        self._crowded |= rest.crowded
        if self._crowded:
            return
        self._crash_told |= rest.crashed
        self.lookout.quiet.looked(self._rested, rest.took_s)
        if rest.healing:
            self.lookout.start_afresh()
        elif rest.quiet_s is not None:
            self.lookout.heard(rest.quiet_s, rest.limit_s)
            self.lookout.tell(rest.told)
        self.restarts.rescued |= rest.rescued
        self._relay(rest.headline, rest.by)

    def _obey(self, heard: Heard, end: End) -> None:
        self.restarts.attempt, self.restarts.last, self.restarts.rescued = end.attempt, end.failure, end.rescued
        self._end, self.ending = heard, Ending(end.verdict, end.headline, end.restart)
        self._relay(end.headline, end.by)

    def _relay(self, headline: str, by: str) -> None:
        if headline:
            self.lookout.messenger.headline = headline
            if not self._seat.shares_log:
                self.lookout.messenger.say(f"{headline} (the report is in the output of {by})")

    def _answer_to(self, entry: AnyEntry) -> Answer | None:
        if isinstance(entry, Look):
            answer = self._own_answer(entry)
            if answer.evidence and self._own and not entry.thorough:
                self.lookout.note_waits(diagnose(self._own, two_looks=False))
            return answer
        if isinstance(entry, Heal):
            return Answer(actions=super().heal(self._own) if self._own else [])
        if isinstance(entry, Rescue) and entry.node == self._seat.node and self._own:
            return Answer(actions=[super().rescue(self._own)])
        return None

    def _own_answer(self, look: Look) -> Answer:
        lookout = self.lookout
        lookout.poll()
        answer = Answer(attempt=self.restarts.attempt, saved=super().has_saved())
        if look.crashed or self._crashed or not self._is_moving():
            self._own = own = super().look(look.thorough, look.stalled, look.crashed)
            own.snapshots[-1].launches = {self._seat.node: self._seat.plan}
            own = essentials(own) if self._seat.size > FULL_DETAIL_NODES else own
            answer.evidence = share(own, self._seat.size, history=look.thorough or look.crashed)
            lookout.poll()
        answer.quiet_s, answer.limit_s, answer.progress = lookout.own_quiet_s, lookout.own_limit_s, lookout.progress
        return answer

    # What the node in the chair does.

    def take_turn(self, urgent: bool) -> bool:
        now, quiet = awake_time(), self.lookout.quiet
        least_s = max(LEAST_PAUSE_S, quiet.usual_pause_s, self._seat.size / NODES_PER_S)
        if now < self._rested + BETWEEN_TURNS_S or not (urgent or quiet.since_progress(now) > least_s):
            return False
        self._wanted_since = self._wanted_since or now
        return now >= self._wanted_since + self._courtesy_s and self._take_chair()

    def wait_for_turn(self, crashed: bool) -> bool:
        self._crashed, told = crashed, self.lookout.told
        if not crashed:
            self._answer_s = HURRIED_ANSWER_S
        began = awake_time()
        self._meeting.listen(0)
        while not self.interrupted() and (crashed or awake_time() < began + HURRIED_TURN_S):
            self._hear()
            if self.ending or (self._crash_told if crashed else self.lookout.told != told or self._rested > began):
                break
            if self._take_chair():
                return True
            time.sleep(WAIT_S)
        return False

    def _take_chair(self) -> bool:
        """Also true where there is no chair to take, and this node has to go by its own view."""
        self._begin_examination()
        if self._crowded:
            self._alone = "another job uses the same run folder"
            return True
        try:
            if not self._meeting.lead_is_free():
                return False
            self._meeting.post(Hold())
        except LostLead:
            return False
        except OSError as error:
            self._lose_folder(error)
        else:
            self._in_chair = True
        return True

    def _lose_folder(self, error: OSError) -> None:
        self._in_chair, self._answers, self._silent = False, None, set()
        self._alone = f"the run folder failed ({error.strerror or error})"

    @contextlib.contextmanager
    def _chairing(self) -> Iterator[None]:
        try:
            yield
        except LostLead:
            self._in_chair = False
            raise Abandoned from None
        except OSError as error:
            self._lose_folder(error)

    def look(self, thorough: bool = False, stalled: bool = False, crashed: bool = False) -> Evidence:
        if self._in_chair:
            with self._chairing():
                return self._look_everywhere(Look(thorough, stalled, crashed))
        own = super().look(thorough, stalled, crashed)
        (snapshot,) = own.snapshots
        snapshot.gaps, snapshot.absent_nodes = (self._partial_view(), *snapshot.gaps), self._seat.size - 1
        snapshot.launches, self._own = {self._seat.node: self._seat.plan}, own
        return own

    def _partial_view(self) -> str:
        return f"The view is partial, 1 of {self._seat.size} nodes: {self._alone}."

    def _look_everywhere(self, look: Look) -> Evidence:
        meeting, lookout, me, before = self._meeting, self.lookout, self._seat.node, self._answers
        meeting.post(look)
        members, pool, answers = meeting.others(), Pool(self._unpacker), {}
        answers[me] = own = self._own_answer(look)

        def moved() -> bool:
            return not look.crashed and (lookout.poll() or lookout.progress != own.progress)

        def take(node: str, answer: Answer) -> None:
            if not look.crashed and (
                not answer.evidence or (before or {}).get(node, answer).progress != answer.progress
            ):
                lookout.heard(answer.quiet_s, answer.limit_s)
                raise Abandoned
            pool.add(node, answer.evidence, meeting.ahead_s.get(node, 0.0))
            answers[node] = replace(answer, evidence=Answer().evidence)

        take(me, own)
        for node, answer in meeting.gather(
            members - self._silent, self._answer_s, lambda: self.interrupted() or moved()
        ):
            take(node, answer)
        if moved() or (self.interrupted() and not look.crashed):
            raise Abandoned
        self._answers = answers = {node: answers[node] for node in pool.nodes}
        if len(answers) > self._seat.size:
            self._crowded = True
            lookout.messenger.say_once("another job uses the same run folder: give each its own --dir")
            raise Abandoned
        self._account_for_the_rest(pool)
        absent = self._seat.size - len(pool.nodes) - len(self._silent)
        met = absent < self._seat.size - 1
        self._alone = (
            "" if met else "no other has reported in the run folder, so they have not started or do not share it"
        )
        evidence = pool.evidence(self._silent, absent, [] if met else [self._partial_view()])
        evidence.quiet_s = min(answer.quiet_s for answer in answers.values())
        limit_s = max(answer.limit_s for answer in answers.values())
        evidence.overdue = evidence.quiet_s > limit_s
        lookout.heard(evidence.quiet_s, limit_s)
        self.restarts.attempt = max(answer.attempt for answer in answers.values())  # a new pod counts from 0
        return evidence

    def _account_for_the_rest(self, pool: Pool) -> None:
        """Names beyond the job's size are those of pods that have been replaced."""
        self._silent, self._left = set(), set()
        if len(pool.nodes) < self._seat.size:
            members = self._meeting.others()
            self._silent = set(sorted(members - pool.nodes)[: self._seat.size - len(pool.nodes)])
            for node, farewell in self._meeting.farewells().items():
                if node not in members | pool.nodes and len(pool.nodes) + len(self._silent) < self._seat.size:
                    pool.add(node, farewell.evidence, self._meeting.ahead_s[node])
                    self._left.add(node)

    def confirm_turn(self) -> None:
        if self._in_chair:
            with self._chairing():
                self._meeting.post(Hold())

    @property
    def _others(self) -> set[str]:
        return set(self._answers or ()) - {self._seat.node}

    def _ask(self, entry: AnyEntry, nodes: Collection[str], seconds: float) -> list[Action]:
        actions = []
        if self._in_chair and nodes:
            with self._chairing():
                self._meeting.post(entry)
                for _, answer in self._meeting.gather(nodes, seconds, self.interrupted):
                    actions += answer.actions
        return actions

    def heal(self, evidence: Evidence) -> list[Action]:
        actions = super().heal(self._own or evidence) + self._ask(Heal(), self._others, self._answer_s)
        self._healing = any(action.done for action in actions)
        return actions

    def rescue(self, evidence: Evidence) -> Action:
        """One node at a time, so that there is one state."""
        action = Action("rescue", False, "Nothing was saved: no node with a trained model answered.")
        for node in remedies.best_nodes(evidence):
            if node == self._seat.node:
                action = super().rescue(self._own or evidence)
            elif answers := self._ask(Rescue(node), [node], RESCUE_S):
                action = answers[0]
            else:
                break  # it may yet write the file
            if action.done:
                break
        return action

    def has_saved(self) -> bool:
        return super().has_saved() or any(answer.saved for answer in (self._answers or {}).values())

    def why_not_end(self) -> str | None:
        return f"the other nodes cannot be told, as {self._alone}" if self._alone else None

    def why_not_restart(self) -> str | None:
        if self._silent or self._left:
            return (
                f"no answer from {name_nodes(self._silent)}" if self._silent else f"{name_nodes(self._left)} has left"
            )
        absent = self._seat.size - 1 - len(self._others)
        return self.why_not_end() or (f"{absent} of {self._seat.size} nodes have not reported" if absent else None)

    def adjourn(self, ending: Ending | None, headline: str, took_s: float) -> None:
        lookout, restarts = self.lookout, self.restarts
        self._rested, self._wanted_since = awake_time(), None
        entry: End | Rest
        if ending:
            entry = End(
                ending.verdict, ending.headline, ending.restart, restarts.attempt, restarts.last, restarts.rescued
            )
        else:
            entry = Rest(lookout.told, headline, lookout.quiet_s, lookout.limit_s, took_s)
            entry.crashed, entry.crowded = self._crashed, self._crowded
            entry.healing, entry.rescued, self._healing = self._healing, restarts.rescued, False
        if self._in_chair:
            try:
                with self._chairing():
                    self._meeting.post(entry)
            except Abandoned:
                return
            if ending and not self._in_chair:  # the others may not have heard
                ending.restart = False
        self._in_chair, self.ending = False, ending

    # Between attempts, and after the last.

    def agree_to_restart(self, ready: bool) -> bool:
        seconds = self.lookout.options.grace_s + KILL_WAIT_S + self._answer_s
        with contextlib.suppress(LostLead, OSError):
            if not self._end:
                answers = self._meeting.gather(self._others if ready else (), seconds, self.interrupted)
                unready = self._others - {node for node, answer in answers if answer.ready}
                self._meeting.post(Start(ready and not unready))
                if ready and unready:
                    self.lookout.messenger.say(
                        f"no node is restarted: the job was not seen to end on {name_nodes(unready)}"
                    )
                return ready and not unready
        if self._end:
            self._meeting.answer(self._end, Answer(ready=ready))
        return self._hear_start(2 * seconds) and ready

    def _hear_start(self, seconds: float) -> bool:
        deadline = awake_time() + seconds
        while awake_time() < deadline and not self.interrupted():
            for heard in self._meeting.news():
                return isinstance(heard.entry, Start) and heard.entry.go
            with contextlib.suppress(LostLead, OSError):
                if self._meeting.lead_is_free():
                    self._meeting.post(Start(False))
                    self.lookout.messenger.say("no node is restarted: the one that led the restart has fallen silent")
                    break
            time.sleep(WAIT_S)
        return False

    def leave(self, may_look: bool) -> None:
        farewell = Answer()
        with contextlib.suppress(Exception):  # the job's status must still get through
            if may_look and not self.ending:
                farewell.evidence = share(within(CRASH_LOOK_S, self.lookout.look), self._seat.size, history=False)
        self._meeting.leave(farewell)
