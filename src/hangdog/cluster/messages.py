"""Defines the messages between supervisors. The one that leads writes entries in the log, and the others answer."""

import msgspec

from ..model.causes import Cause
from ..model.grades import Grade
from ..model.report import Action, Verdict

Failure = tuple[str, int]  # the cause and line of the last failure, and the step that it came at


class Told(msgspec.Struct, frozen=True):
    """A record of the diagnoses reported and the remedies tried since the job last made progress."""

    reports: tuple[tuple[Grade, Cause], ...] = ()
    remedied: bool = False  # the remedies that were asked for have been tried
    rescue: Action | None = None  # one that succeeded

    @property
    def grade(self) -> Grade:
        return max((grade for grade, _ in self.reports), default=Grade.NONE)


class LeaderEntry(msgspec.Struct, tag=True, kw_only=True):
    by: str = ""
    starts: int = 0  # of attempts, in the log before it: a node that has missed one has lost its place


class Look(LeaderEntry):
    thorough: bool = False
    stalled: bool = False
    crashed: bool = False  # a node that is still moving should look too
    recall: bool = False  # give the last look from before the crash instead


class Heal(LeaderEntry):
    pass


class Suspend(LeaderEntry):
    """A request that each node stop its ranks where they are, since the job is about to be killed."""


class KeepLead(LeaderEntry, tag="Hold"):
    """A message to the other nodes that its author still leads the diagnosis. It asks for nothing."""


class Rest(LeaderEntry):
    """A message to all nodes that the diagnosis is over, the job goes on, and no node leads any more."""

    told: Told = Told()
    headline: str = ""  # of the incident that was just written
    quiet_s: float = 0.0  # of the whole job
    limit_s: float = 0.0
    worked_s: float | None = None  # as in `Report`
    took_s: float = 0.0
    crashed: bool = False  # the failure of this attempt has been looked into
    healing: bool = False
    crowded: bool = False  # more nodes answered than the job has, so two jobs share the folder


class End(LeaderEntry):
    """A message that tells every node to end its processes. For a restart, each then answers whether it is ready."""

    verdict: Verdict
    headline: str
    restart: bool
    requeue: bool = False  # the node that leads does that, if there is no restart
    attempt: int = 0
    failure: Failure | None = None
    in_a_row: int = 0  # restarts since an attempt last got further
    furthest: int = 0  # the step that an attempt must pass for that
    halted: bool = False  # the job must not go on: it is killed at once, and nothing is saved
    lost: list[str] = []  # nodes that are not waited for, and that must save nothing
    faulty: list[str] = []  # hosts that are to be left out this time
    faults: dict[str, int] = {}  # by host, how often it was lost or faulty in this launch
    waits_for: str = ""  # a line for the user, while a place is empty


class Start(LeaderEntry):
    """A message that says whether the job starts again, and on which nodes."""

    go: bool
    places: dict[str, int | None] = {}
    head: str = ""  # the address of the rendezvous, unless it is the one in the command


class RollCall(LeaderEntry):
    """A request, from a node that stands by, that each other node show that it is there."""


class RollTaken(LeaderEntry):
    """The end of a roll call, with the nodes that have missed it and whose place its author has come for."""

    nodes: list[str]


AnyEntry = Look | Heal | Suspend | KeepLead | Rest | End | Start | RollCall | RollTaken


def frees_lead(entry: AnyEntry) -> bool:
    return isinstance(entry, Rest | Start | RollTaken) or (isinstance(entry, End) and not entry.restart)


def starts_after(entry: AnyEntry) -> int:
    return entry.starts + 1 if isinstance(entry, Start) and entry.go else entry.starts


class Answer(msgspec.Struct, omit_defaults=True):
    evidence: msgspec.Raw = msgspec.Raw()  # packed; empty from a node that is moving
    quiet_s: float = 0.0
    limit_s: float = 0.0
    progress: int = 0  # differs between two answers if the node has moved
    attempt: int = 0
    saved: bool = False
    timed_out: bool = False  # the time-out of one of its collectives has just passed
    actions: list[Action] = []
    was_stopped: bool = False  # of a node that leaves: it was told to, as when it is pre-empted
    is_busy: bool = False  # it cannot say yet whether it is ready
    ready: bool = False  # to start again
    stands_by: bool = False
    place: int | None = None  # that it has had
    index: int | None = None  # that it was started with
    is_head: bool = False  # the rendezvous address in the command leads to it
    address: str = ""
    asked_at: float = 0.0  # these two by its own clock
    sent_at: float = 0.0
