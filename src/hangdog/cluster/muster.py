"""Gathers the nodes between two attempts, so that the job starts again on all of them or on none.

The leader repeats its `End`, which each node's log answers with whether that node is ready. So a node that comes late
hears it too, and any node can take over from a leader that is lost. The one `Start` that follows begins the attempt.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

from msgspec.structs import replace

from ..model.nodes import host_of, name_nodes
from ..model.units import duration
from . import places
from .messages import Answer, End, KeepLead, RollCall, RollTaken, Start
from .shared_log import LostLead, SharedLog

T = TypeVar("T")

WAIT_S = 0.05
ROUND_S = 3.0  # between two posts of the `End`; a node that stands by answers within it
LONGEST_ENDING_S = 900.0  # for a node that answers, to save its state and end its processes
FIRST_ROLL_CALL_S, ROLL_CALL_S = 2.0, 300.0
STANDBY_POLL_S = 1.0


class Waiting(Protocol):
    def now(self) -> float: ...
    def sleep(self, seconds: float) -> None: ...
    def finish(self, function: Callable[..., T], *args: Any) -> T: ...


class Terms(NamedTuple):
    """Says how long a muster waits for an empty place to be taken, and whom it tells."""

    replace_within_s: float
    say: Callable[[str], None]
    on_refusal: Callable[[End, str], None]  # is called before the others hear, as a scheduler may end all if one exits


class Muster:
    """One node's part in starting the job again."""

    def __init__(self, log: SharedLog, waiting: Waiting, terms: Terms) -> None:
        self._log, self._waiting, self._terms, self._identity = log, waiting, terms, log.identity
        self._heard_at: dict[str, float] = {}
        self._said, self._began = "", waiting.now()

    def run(self, end: End) -> Start:
        """Wait for the outcome of this decision to restart, leading whenever no other node does."""
        log, waiting = self._log, self._waiting
        failing_since = None
        while True:
            for heard in log.news():
                if isinstance(heard.entry, Start):
                    return heard.entry
                if heard.entry.starts > end.starts:  # This node was frozen, and the `Start` has been cleared away.
                    return Start(True)
                if isinstance(heard.entry, End):
                    if not (end := heard.entry).restart:
                        return Start(False)
                    self._say(end.waits_for, is_own=False)
            try:
                if waiting.finish(log.may_lead) and (start := self._lead(end)):
                    return start
                failing_since = None
            except LostLead:
                self._heard_at.clear()
            except OSError as error:
                failing_since = waiting.now() if failing_since is None else failing_since
                if waiting.now() > failing_since + log.answer_s:
                    self._terms.on_refusal(end, f"the run folder failed ({error.strerror or error})")
                    return Start(False)
            waiting.sleep(WAIT_S)

    def _say(self, text: str, is_own: bool) -> None:
        if text and text != self._said and (is_own or not self._identity.shares_log):
            self._terms.say(text)
        self._said = text

    def _lead(self, end: End) -> Start | None:
        """Ask all nodes once, and post the outcome if there is one yet."""
        log, waiting, answers = self._log, self._waiting, dict[str, Answer]()
        waiting.finish(log.post, replace(end, waits_for=self._said))
        members, began = waiting.finish(log.others), waiting.now()
        for node in members.difference(end.lost):
            self._heard_at.setdefault(node, began)
        while True:
            new = waiting.finish(log.answers, {node for node, answer in answers.items() if not answer.is_busy})
            answers |= {**new, self._identity.node: log.standing}
            self._heard_at |= dict.fromkeys(new, now := waiting.now())
            is_over = now > began + ROUND_S + self._identity.size / 100
            start = self._decide(end, answers, members, is_settled=is_over)
            if start:
                waiting.finish(log.post, start)
                self._announce(start, answers, end)
            if start or is_over:
                return start
            waiting.sleep(max(WAIT_S, self._identity.size / 2000))

    def _decide(self, end: End, answers: dict[str, Answer], members: set[str], is_settled: bool) -> Start | None:
        identity, now = self._identity, self._waiting.now()
        unheard = {
            node for node in members - answers.keys() if now < self._heard_at.get(node, -1e9) + self._log.answer_s
        }
        busy = {node for node, answer in answers.items() if answer.is_busy}
        roster = places.assign(answers, end, identity.size, identity.fewest)
        at_fault = [node for node in roster if host_of(node) in end.faulty]
        is_sound = len(roster) == identity.size and not at_fault
        # A node that stands by may be slow to check itself, and is not needed if all places are taken.
        if is_sound and not (unheard or any(not answers[node].stands_by for node in busy)):
            return self._start(roster, answers, end)
        if not is_settled or ((unheard or busy) and now < self._began + LONGEST_ENDING_S):
            return None
        if len(roster) >= identity.fewest and not (end.requeue and at_fault):
            return self._start(roster, answers, end)
        missing = sorted({*end.lost, *members} - roster.keys()) or at_fault
        whose = f"the place of {name_nodes(missing)}" if missing else "an empty place"
        count = f"{len(roster) - len(at_fault if end.requeue else ())} of {identity.fewest} nodes are ready"
        if not end.requeue and now < self._began + self._terms.replace_within_s:
            self._say(f"waiting up to {duration(self._terms.replace_within_s)} for a node to take {whose}", is_own=True)
            return None
        self._waiting.finish(self._log.post, KeepLead())  # Only the node that still leads may requeue.
        self._terms.on_refusal(end, f"no node has taken {whose}; {count}")
        return Start(False)

    def _start(self, roster: places.Roster, answers: dict[str, Answer], end: End) -> Start:
        return Start(True, roster, places.head_of(roster, answers, end, self._identity.is_static))

    def _announce(self, start: Start, answers: dict[str, Answer], end: End) -> None:
        if newcomers := [node for node in start.places if answers[node].stands_by and end.attempt >= 0]:
            self._terms.say(f"the job goes on with {name_nodes(newcomers)}")
        if 0 < len(start.places) < self._identity.size:
            self._terms.say(f"the job goes on with {len(start.places)} of at most {self._identity.size} nodes")


def stand_by(log: SharedLog, waiting: Waiting, may_replace: bool) -> End | None:
    """Wait, without a place, until the job is to be restarted or ended. Return None once it has ended by itself.

    A node that `may_replace` another has found its place taken, and asks at once whether that one is still there.
    """
    due = waiting.now() + (FIRST_ROLL_CALL_S if may_replace else ROLL_CALL_S)
    log.listen(STANDBY_POLL_S)
    while True:
        for heard in log.news():
            if isinstance(heard.entry, End):
                return heard.entry
            due = due if may_replace else waiting.now() + ROLL_CALL_S
        with contextlib.suppress(OSError, LostLead):
            members, has_ended = waiting.finish(log.others), waiting.finish(log.has_farewells)
            if has_ended and not members:
                return None
            if waiting.now() >= due and waiting.finish(log.may_lead):
                silent = _call_roll(log, waiting, members)
                if silent == members and not has_ended:  # What is in the folder is all that is left of a launch.
                    return End("crashed", "", restart=True, attempt=-1, lost=sorted(silent), starts=log.starts)
                # Where only a supervisor has died, the job may be well.
                waiting.finish(log.post, RollTaken(sorted(silent) if may_replace else []))
                if silent == members:
                    return None
                due, may_replace = waiting.now() + ROLL_CALL_S, False
        waiting.sleep(STANDBY_POLL_S)


def _call_roll(log: SharedLog, waiting: Waiting, members: set[str]) -> set[str]:
    """Take the lead, and return those of these nodes that do not answer."""
    waiting.finish(log.post, RollCall())
    silent, deadline = set(members), waiting.now() + log.answer_s
    while (silent := silent - waiting.finish(log.answers, members - silent).keys()) and waiting.now() < deadline:
        waiting.sleep(STANDBY_POLL_S / 4)
    return silent
