"""Coordinates one supervisor with the others during an attempt: who leads, and how the whole job is examined.

A turn runs from `take_turn` to `end_turn`. A node that has nobody to ask, because it is the whole job or because the
run folder has failed, takes the same steps without a log, and its own look is then the evidence.
"""

import contextlib
import random
from collections.abc import Callable, Collection, Iterator
from math import inf

from msgspec.structs import replace

from ..model.evidence import Evidence
from ..model.nodes import name_nodes
from ..model.packing import EvidenceUnpacker
from ..model.report import Action
from .identity import NodeIdentity
from .messages import Answer, AnyEntry, End, KeepLead, Rest, RollTaken, Suspend
from .muster import Waiting
from .pooling import Pool
from .shared_log import ANSWER_S, IDLE_POLL_S, NODES_PER_S, LostLead, ReceivedEntry, SharedLog

LEAST_PAUSE_S = 2.0
BETWEEN_TURNS_S = 1.0
WAIT_S = 0.05
REPLACED = "the job has gone on without this node"
CROWDED = "another job uses the same run folder"


class Abandoned(Exception):
    """Raised to stop diagnosing a stall, because the job has made progress or another node has taken over."""


class Moving(Abandoned):
    """Raised when another node answers that its part of the job is making progress."""

    def __init__(self, answer: Answer) -> None:
        self.answer = answer


class Coordinator:
    def __init__(self, identity: NodeIdentity, log: SharedLog | None, waiting: Waiting) -> None:
        self.identity = identity
        self.end: End | None = None  # the decision to end this attempt, whoever took it
        self.rested_at = -inf  # when the last turn of any node ended
        self.crash_told = self.crowded = False
        self.has_newcomer = False  # a node has come for the place of one that no longer answers
        self.answer_s = ANSWER_S + identity.size / NODES_PER_S
        self.answers: dict[str, Answer] = {}  # to the last look of this turn, without their evidence
        self._log, self._waiting = log, waiting
        self._led: SharedLog | None = None  # the log, while this node leads
        # Node 0 goes first, so that the verdict is in the output that people read, and the rest do not all try at once.
        self._courtesy_s = 0.0 if identity.index == 0 else 1 + random.uniform(0, 1 + identity.size / NODES_PER_S)
        self._wanted_at = inf
        self._begin_turn()

    def _begin_turn(self, alone: str = "") -> None:
        self._unpacker, self.answers = EvidenceUnpacker(), {}
        self._pool: Pool | None = None  # of the last pass
        self._silent: set[str] = set()
        self._left: dict[str, Answer] = {}  # with their last words
        self._alone = alone  # why a node that is one of several must go by its own view

    # While another node leads.

    def listen(self, every_s: float | None) -> None:
        """Set how often to poll for other nodes' messages. None means that the job runs well here, so poll rarely."""
        if every_s is None:
            self._wanted_at = inf
        if self._log:
            self._log.listen(IDLE_POLL_S if every_s is None else every_s)

    def news(self) -> Iterator[ReceivedEntry]:
        """Yield the outcomes of diagnoses that other nodes led, and then the leading node's request if one is open."""
        heard = None
        if self._log and self._log.stands_by:
            self.end = self.end or End("crashed", REPLACED, restart=True, halted=True)
            yield ReceivedEntry(0, self.end, 0.0)
            return
        for heard in self._log.news() if self._log else ():
            self._wanted_at = inf
            if isinstance(entry := heard.entry, Rest):
                self.rested_at, self.crowded = self._waiting.now(), self.crowded or entry.crowded
                if not self.crowded:
                    self.crash_told |= entry.crashed
                    yield heard
            elif isinstance(entry, End) and not self.crowded:
                self.end = entry
                yield heard
                return
            elif isinstance(entry, RollTaken) and entry.nodes and self._log:
                self.has_newcomer = True
                self._log.note_silent(entry.nodes)
        if heard and not isinstance(heard.entry, Rest | End):
            yield heard

    def is_barred(self) -> bool:
        """Return whether the others have given this node up, by the latest entries. It may have been frozen."""
        if self._log:
            with contextlib.suppress(OSError, ValueError):
                self._waiting.finish(self._log.catch_up)
        return bool(self._log and self._log.is_barred)

    def expect_only(self, nodes: Collection[str]) -> None:
        """Wait only briefly for the answers of other nodes than these, which have just missed a save."""
        if self._log and nodes:
            with contextlib.suppress(OSError):
                self._log.note_silent(self._waiting.finish(self._log.others).difference(nodes))

    def answer(self, asked: ReceivedEntry, answer: Answer) -> None:
        assert self._log
        self._log.answer(asked, answer)

    # While this node leads.

    def may_try(self, pause_s: float, usual_pause_s: float) -> bool:
        """Return whether this node may try to lead a diagnosis: `pause_s` without progress is enough, and it is due."""
        if not self._log:
            return True
        now, least_s = self._waiting.now(), max(LEAST_PAUSE_S, usual_pause_s, self.identity.size / NODES_PER_S)
        if now < self.rested_at + BETWEEN_TURNS_S or pause_s <= least_s:
            return False
        self._wanted_at = min(self._wanted_at, now)
        return now >= self._wanted_at + self._courtesy_s

    def take_turn(self) -> bool:
        """Try to become the one node that leads the diagnosis of the whole job. Return False if another leads."""
        self._begin_turn(CROWDED if self.crowded else "")
        self._led = None if self.crowded else self._log
        with contextlib.suppress(Abandoned):
            with self._leading():
                if self._led and not self._waiting.finish(self._led.lead_is_free):
                    raise LostLead
            self.post(KeepLead())
            return True
        return False

    @contextlib.contextmanager
    def _leading(self) -> Iterator[None]:
        try:
            yield
        except LostLead:
            self._led = None
            raise Abandoned from None
        except OSError as error:
            self._led = None
            self._begin_turn(f"the run folder failed ({error.strerror or error})")

    def post(self, entry: AnyEntry) -> None:
        """Write a message to the other nodes. Raises Abandoned if another node has taken the lead."""
        if self._led:
            with self._leading():
                self._waiting.finish(self._led.post, entry)

    def _gather(
        self,
        nodes: Collection[str],
        seconds: float,
        take: Callable[[str, Answer], object],
        meanwhile: Callable[[], None] = lambda: None,
    ) -> None:
        if self._led and nodes:
            rounds = self._led.gather(nodes, seconds, take)
            with self._leading():
                while (pause_s := self._waiting.finish(next, rounds, None)) is not None:
                    self._waiting.sleep(pause_s)
                    meanwhile()

    def pool(self, own: Answer, own_look: Evidence, crashed: bool, meanwhile: Callable[[], None]) -> Evidence:
        """Return this node's evidence merged with what the other nodes send in answer to the request just posted."""
        me, size, before = self.identity.node, self.identity.size, self.answers
        pool = self._pool = Pool(self._unpacker, self._pool)
        answers, log = {me: own}, self._led

        def take(node: str, answer: Answer) -> None:
            if not crashed and (not answer.evidence or before.get(node, answer).progress != answer.progress):
                raise Moving(answer)
            pool.add(node, answer.evidence, log.ahead_s.get(node, 0.0) if log else 0.0)
            answers[node] = replace(answer, evidence=Answer().evidence)

        if log:
            pool.add(me, own.evidence)
            with self._leading():
                self._gather(self._waiting.finish(log.others) - self._silent, self.answer_s, take, meanwhile)
                self.answers = {node: answers[node] for node in pool.nodes}
                is_whole = len(pool.nodes) >= size or (self.identity.is_elastic and pool.has_every_rank(own_look))
                if self._led and not is_whole:
                    self._waiting.finish(self._account_for_the_rest, log, pool)
                else:
                    self._silent, self._left = set(), {}
        if not self._led:
            self.answers = {me: own}
            gaps = (*self._partial_view(), *own_look.snapshots[-1].gaps)
            return replace(own_look, snapshots=(replace(own_look.snapshots[-1], gaps=gaps, absent_nodes=size - 1),))
        if len(self.answers) > size:
            self.crowded = True
            raise Abandoned
        absent = max(0, self.identity.fewest - len(pool.nodes) - len(self._silent))
        unmet = "no other has reported in the run folder, so they have not started or do not share it"
        self._alone = unmet if absent and len(pool.nodes) == 1 and not self._silent else ""
        return pool.evidence(self._silent, absent, self._partial_view())

    def _partial_view(self) -> list[str]:
        return [f"The view is partial, 1 of {self.identity.size} nodes: {self._alone}."] if self._alone else []

    def _account_for_the_rest(self, log: SharedLog, pool: Pool) -> None:
        """Sort the nodes that did not answer into unresponsive and exited, leaving out pods that were replaced."""
        size, members = self.identity.size, log.others()
        self._silent, self._left = set(sorted(members - pool.nodes)[: size - len(pool.nodes)]), {}
        for node, farewell in log.farewells().items():
            if node not in members | pool.nodes and len(pool.nodes) + len(self._silent) < size:
                pool.add(node, farewell.evidence, log.ahead_s[node])
                self._left[node] = farewell

    @property
    def others(self) -> set[str]:
        """Return the other nodes that answered the last request for evidence."""
        return self.answers.keys() - {self.identity.node}

    def order(self, entry: AnyEntry, nodes: Collection[str], seconds: float) -> list[Action]:
        """Ask some nodes to apply a remedy, and return the actions that they report within `seconds`."""
        actions: list[Action] = []
        if nodes:
            self.post(entry)
            self._gather(nodes, seconds, lambda _, answer: actions.extend(answer.actions))
        return actions

    def suspend_others(self) -> None:
        """Have all other nodes stop their ranks, and wait until they have."""
        if self._led:
            with self._leading():
                self.order(Suspend(), self._waiting.finish(self._led.others), self.answer_s)

    def why_not_end(self) -> str | None:
        return f"the other nodes cannot be told, as {self._alone}" if self._alone else None

    @property
    def silent(self) -> set[str]:
        return self._silent

    @property
    def lost(self) -> set[str]:
        """The nodes that did not answer the last request for evidence, or that have been told to leave."""
        return self._silent | {node for node, farewell in self._left.items() if farewell.was_stopped}

    def why_not_restart(self) -> str | None:
        gone = self._left.keys() - self.lost if self.identity.may_change else self._left.keys()
        if self._silent and not self.identity.may_change:
            return f"no answer from {name_nodes(self._silent)}"
        if gone:
            return f"{name_nodes(gone)} has left"
        absent = self.identity.fewest - 1 - len(self.others | self.lost)
        return self.why_not_end() or (
            f"{absent} of {self.identity.size} nodes have not reported" if absent > 0 else None
        )

    def end_turn(self, outcome: End | Rest) -> None:
        """Stop leading the diagnosis, and tell all nodes to end the job or go on. Only a leader's end takes effect."""
        self.rested_at, self._wanted_at, self._pool = self._waiting.now(), inf, None
        with contextlib.suppress(Abandoned):
            self.post(outcome)
            self.end = outcome if isinstance(outcome, End) else None
        if not (self.end and self.end.restart):
            self._led = None
