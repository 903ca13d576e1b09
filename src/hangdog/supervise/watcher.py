"""Watches one attempt of the job from a thread of its own, and looks closer when it goes quiet."""

import os
import threading
import traceback
from collections.abc import Callable

from ..cluster.stacks import StackRequests
from ..collect.notes import read_progress
from ..diagnose import diagnose
from ..model.grades import Grade
from ..model.status import RankStatus, State
from ..probe import wire
from .crew import Crew
from .examiner import Examiner
from .lookout import TICK_S
from .publisher import Publisher
from .responder import Responder
from .suspension import awake_time

SAMPLE_S = 5.0
AFTER_A_FAULT_S = 5.0


class Watcher:
    def __init__(
        self,
        crew: Crew,
        responder: Responder,
        publisher: Publisher,
        stacks: StackRequests,
        on_ending: Callable[[], None],
    ) -> None:
        self._crew = crew
        self._lookout = crew.lookout
        self._node = crew.lookout.node
        self._responder = responder
        self._examiner = Examiner(crew, responder, self._publish)
        self._publisher = publisher
        self._stacks = stacks
        self._on_ending = on_ending
        self._heals_seen = self._next_sample = 0.0
        self._stopping = threading.Event()
        self._last_look = False
        crew.interrupted = self._stopping.is_set
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def stop(self, deadline_s: float, last_look: bool = False) -> bool:
        """False if it is still busy after the deadline."""
        self._last_look = last_look
        self._stopping.set()
        self._thread.join(deadline_s)
        return not self._thread.is_alive()

    def _watch(self) -> None:
        while not self._crew.ending:
            if self._stopping.wait(TICK_S):
                if self._last_look:
                    self._crew.interrupted = lambda: False
                    self._guarded(self._examiner.look_before_the_end)
                return
            # Apart, so that a fault in the book-keeping does not keep a hang from being examined.
            went_well = [self._guarded(step) for step in (self._take_stock, self._tick, self._publish)]
            if not all(went_well):
                self._stopping.wait(AFTER_A_FAULT_S)
        self._on_ending()

    def _guarded(self, step: Callable[[], None]) -> bool:
        try:
            step()
        except Exception as error:
            self._responder.messenger.say_once(f"internal error, which does not affect the job: {_where(error)}")
            return False
        return True

    def _take_stock(self) -> None:
        now, node, lookout = awake_time(), self._node, self._lookout
        lookout.poll()
        if now >= self._next_sample:
            self._next_sample = now + min(SAMPLE_S, lookout.own_limit_s / 3)
            node.sample()
            if not node.activity.ever_progressed and node.activity.works_unseen(node.pids()):
                lookout.moved(now)
        for warning in node.health.warnings(node.activity.trainers()) if node.activity.ever_progressed else ():
            lookout.messenger.say_once(f"warning: {warning}")
            self._publisher.warn(warning)
        self._record_heals()
        if self._stacks.wanted:
            self._stacks.answer(lookout.look())

    def _tick(self) -> None:
        self._crew.serve()
        if not self._crew.ending:
            self._examine_if_due()

    def _examine_if_due(self) -> None:
        lookout, node = self._lookout, self._node
        if lookout.must_insist():
            self._examiner.examine(insist=True)
        elif lookout.quiet.look_is_due(awake_time() + TICK_S) and (
            lookout.told or node.activity.someone_sleeps(node.top)
        ):
            self._examiner.examine(insist=False)

    def _record_heals(self) -> None:
        """A dead worker is replaced inside the job at once, so its incident is written afterwards."""
        notes = (note for page in self._node.probes.pages.values() for note in page.notes.get("remedies", ()))
        new = [note for note in notes if note["kind"] == "heal" and note["time"] > self._heals_seen]
        self._heals_seen = max((note["time"] for note in new), default=self._heals_seen)
        expected = min(self._crew.heals_asked, sum(note["done"] for note in new))  # those have their incident already
        self._crew.heals_asked -= expected
        if len(new) > expected:
            evidence = self._lookout.look()
            evidence.healed = True
            self._responder.record(diagnose(evidence), evidence)

    def _publish(self) -> None:
        node, grade = self._node, self._lookout.grade
        moving: State = "running" if node.activity.ever_progressed else "starting"
        ranks = [
            RankStatus(
                rank=page.notes.get("rank"),
                pid=page.pid,
                steps=page.counters[wire.STEPS],
                batches=page.counters[wire.BATCHES],
                rate=node.history.rate(page.pid),
                phase=read_progress(page.notes, page.counters).current_phase,
                waiting=self._lookout.waiting.get(page.notes.get("rank")),
            )
            for page in node.activity.trainers()
        ]
        state: State = "hung" if grade is Grade.HUNG else "stalled" if grade else moving
        self._publisher.update(state, self._lookout.quiet_s, ranks, grade)


def _where(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} at {os.path.basename(frame.filename)}:{frame.lineno}"
