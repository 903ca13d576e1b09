"""The processes of this node that hold their ending until the state is saved. Any of this can block."""

import contextlib
import os
import shutil
import signal
from enum import Enum, auto
from pathlib import Path

from ...collect.kernel import procfs
from ...collect.probe_client.probes import Page, Probes
from ...probe import wire
from ...remedy.state.store import SIGNALS, states
from .endings import TrainingEndings, judge
from .save_round import ANSWER_S, SILENT, Outcome, Ranks, Saving, next_folder

SIGNALS_KEPT = 1 << 12


class Alarm(Enum):
    NONE = auto()
    ELSEWHERE = auto()  # another node is saving
    ENDING = auto()  # a trainer here has raised, died or been sent TERM


class Held:
    def __init__(self, probes: Probes) -> None:
        self._probes = probes
        self._mourned: set[int] = set()
        self._saved_at: dict[int, int] = {}  # each trainer's steps when saving was last tried
        self._one_was_silent = self._has_seen_term = False
        self._seen: dict[int, Page] = {}  # every trainer of this attempt, by pid, in the order of their starts

    def _trainers(self) -> list[Page]:
        """The living ones last."""
        departed = sorted(self._probes.departed, key=lambda page: page.gone_at or 0)
        found = [page for page in (*departed, *self._probes.pages.values()) if page.notes.get("armed")]
        self._seen.update({page.pid: page for page in found})
        return found

    def endings(self) -> TrainingEndings:
        """Return how the trainings on this node have ended. Call it once the job has exited."""
        self._probes.refresh()
        self._trainers()
        found = judge(self._seen.values(), self._probes)
        return TrainingEndings(unfinished=found.finished | found.unfinished) if self._has_seen_term else found

    def _living(self) -> list[int]:
        return [page.pid for page in self._trainers() if not page.gone_at and page.is_attended]

    def ranks(self) -> Ranks | None:
        """Those of the latest session, if the job has begun one."""
        sessions = [(page.pid, page.notes["session"]) for page in self._trainers() if page.notes.get("session")]
        if not sessions:
            return None
        latest, _, world = sessions[-1][1]
        return Ranks(latest, world, {rank: pid for pid, (session, rank, _) in sessions if session == latest})

    def sayings(self) -> list[str]:
        """What the job's processes want the user to know."""
        notes = [page.notes for page in (*self._probes.departed, *self._probes.pages.values())]
        return [text for each in notes for text in (*each.get("said", ()), each.get("outlook")) if text]

    def alarm(self, root: Path, is_quiet: bool) -> Alarm:
        living, trainers = self._living(), self._trainers()
        dead = {page.pid for page in trainers if page.pid not in living and "ended" not in page.notes} - self._mourned
        self._mourned |= dead
        if dead or any(page.notes.get("held") or self._has_term(page.pid) for page in trainers if page.pid in living):
            return Alarm.ENDING
        return Alarm.ELSEWHERE if is_quiet and self._is_awaited(root) else Alarm.NONE

    def _has_term(self, pid: int) -> bool:
        with contextlib.suppress(OSError), open(self._probes.file(pid, SIGNALS), "r+b", buffering=0) as file:
            if signal.SIGTERM in (received := file.read()):
                self._has_seen_term = True
                return True
            if len(received) > SIGNALS_KEPT:
                file.truncate(0)
        return False

    def _is_awaited(self, root: Path) -> bool:
        ranks = self.ranks()
        return bool(ranks and len(ranks.pids) < ranks.world and states.names(next_folder(root, ranks.session)))

    def _steps(self) -> dict[int, int]:
        self._probes.refresh()
        return {page.pid: page.counters[wire.STEPS] for page in self._trainers()}

    def has_news(self, root: Path, wakes: bool) -> bool:
        """Whether saving could give anything that it has not given yet."""
        steps = self._steps()
        if not (self.ranks() or self._living()) or not any(steps.values()):
            return self._is_awaited(root)
        return not steps.items() <= self._saved_at.items() or (wakes and self._one_was_silent) or self._is_awaited(root)

    def stop(self) -> None:
        """Keep the trainers from their next update, for a rescue of one file."""
        self._probes.ask({pid: {"ask": "hold"} for pid in self._living()}, ANSWER_S)
        self._saved_at = self._steps()

    def save(self, root: Path, is_moving: bool, wakes: bool) -> Outcome:
        """`wakes`: the job is to be ended, so a rank that is suspended may as well save its share first."""
        ranks = self.ranks()
        assert ranks
        for pid in self._living() if wakes else ():
            if (main := procfs.read_stat(f"/proc/{pid}")) and main.state == "T":
                self._probes.ask({each: {"ask": "hold"} for each in self._living()}, 0)
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGCONT)
                is_moving = True
        outcome = Saving(self._probes, ranks, root).run(is_moving)
        self._saved_at, self._one_was_silent = self._steps(), not outcome.action.done and SILENT in outcome.action.text
        for pid in set(ranks.pids.values()).difference(self._living()) if not self._one_was_silent else ():
            shutil.rmtree(self._probes.file(pid, states.SNAPSHOTS), ignore_errors=True)
        return outcome

    def release(self, is_final: bool, until_term: bool = False) -> None:
        """Let them end, or go on. After one that `is_final` they hold nothing more."""
        request = {"ask": "release", "final": is_final, "parked": until_term}
        asleep = [pid for pid in self._living() if (main := procfs.read_stat(f"/proc/{pid}")) and main.state == "T"]
        self._probes.ask(dict.fromkeys(asleep, request), 0)  # they read it when they are continued
        answers = self._probes.ask({pid: request for pid in self._living() if pid not in asleep}, ANSWER_S)
        for pid in answers if is_final else ():
            with contextlib.suppress(OSError):
                os.truncate(self._probes.file(pid, SIGNALS), 0)
        self._probes.refresh()
