"""Whoever can look at the job and act on it. For a job on one node that is this supervisor alone."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ..deadline import within
from ..model.evidence import Evidence
from ..model.report import Action, Verdict
from . import remedies
from .lookout import Lookout
from .restarts import Restarts

CRASH_LOOK_S = 15.0


@dataclass
class Ending:
    """The decision to end this attempt."""

    verdict: Verdict
    headline: str
    restart: bool
    requeue: bool = False  # if it is not restarted


class Abandoned(Exception):
    """The examination has lost its point: the job has moved, or another node has taken it over."""


class Crew:
    """An examination runs from `take_turn` to `adjourn`. `Delegate` does the same for a job on several nodes."""

    def __init__(self, lookout: Lookout, restarts: Restarts, rescue_file: Path) -> None:
        self.lookout = lookout
        self.restarts = restarts
        self.ending: Ending | None = None
        self.heals_asked = 0
        self.interrupted: Callable[[], bool] = lambda: False  # asked during any long wait
        self._rescue_file = rescue_file

    def serve(self) -> None:
        """Do what other nodes have asked for."""

    def take_turn(self, urgent: bool) -> bool:
        return True

    def wait_for_turn(self, crashed: bool) -> bool:
        """After a crash, or when asked to stop. False: another node has seen to it."""
        return True

    def look(self, thorough: bool = False, stalled: bool = False, crashed: bool = False) -> Evidence:
        return within(CRASH_LOOK_S, self.lookout.look) if crashed else self.lookout.look(thorough, stalled)

    def confirm_turn(self) -> None:
        """Before an incident is written."""

    def heal(self, evidence: Evidence) -> list[Action]:
        actions = remedies.heal(self.lookout.node.probes, evidence)
        self.heals_asked = sum(action.done for action in actions)
        return actions

    def rescue(self, evidence: Evidence) -> Action:
        return remedies.rescue(self.lookout.node.probes, evidence, self._rescue_file)

    def has_saved(self) -> bool:
        return self.lookout.node.probes.saved

    def why_not_end(self) -> str | None:
        return None

    def why_not_restart(self) -> str | None:
        return None

    def adjourn(self, ending: Ending | None, headline: str, took_s: float) -> None:
        """`headline` is that of the incident, if one was written."""
        self.ending = ending

    def agree_to_restart(self, ready: bool) -> bool:
        """`ready`: every process of the last attempt on this node is gone."""
        return ready

    def leave(self, may_look: bool) -> None:
        """After the last attempt."""
