"""Talks to the training processes of this node, which put off their exit until their state is saved."""

import contextlib
import os
import shutil
import signal
from collections.abc import Collection
from enum import Enum, auto
from pathlib import Path

from ...collect.kernel import procfs
from ...collect.probe_client.probes import Page, Probes
from ...model.report import Action
from ...probe import wire
from ...remedy.state.store import SIGNALS, states
from .backups import Backups, LocalRanks
from .endings import TrainingEndings, judge
from .forecast import StateSize
from .save_round import ANSWER_S, SaveOutcome, SaveRound, next_folder
from .stragglers import Stragglers

SIGNALS_KEPT = 1 << 12


class SaveTrigger(Enum):
    """Why the training state must be saved now: another node is saving, a trainer here is ending, or it need not be."""

    NONE = auto()
    ELSEWHERE = auto()  # another node is saving
    ENDING = auto()  # a trainer here has raised, died or been sent TERM


class PausedTrainers:
    """Pauses this node's training processes, has them save, and releases them. Any of its methods can block."""

    def __init__(self, probes: Probes, node: str = "") -> None:
        self._probes, self._node, self._backups = probes, node, Backups(probes)
        self._noticed_dead: set[int] = set()
        self._saved_at: dict[int, int] = {}  # each trainer's steps when saving was last tried
        self._checkpoint_at_save = 0
        self._one_was_silent = False
        self._sent_term: set[int] = set()
        self.stragglers = Stragglers(probes, lambda pid: self._has_term(pid) or pid in self._sent_term)
        self._seen: dict[int, Page] = {}  # every trainer of this attempt, by pid, in the order of their starts

    def _trainers(self) -> list[Page]:
        """Return the status record of each process that has set up to save its training state, the dead ones first."""
        departed = sorted(self._probes.departed, key=lambda page: page.gone_at or 0)
        found = [page for page in (*departed, *self._probes.pages.values()) if page.notes.get("armed")]
        self._seen.update({page.pid: page for page in found})
        return found

    def endings(self) -> TrainingEndings:
        """Return which training loops on this node finished, and if one crashed. Call it after the job's exit."""
        self._probes.refresh()
        self._trainers()
        pages = list(self._seen.values())
        # An elastic launcher ends its ranks when a node joins, and the ranks of the new size go on for them.
        if pages and (size := pages[-1].notes.get("world_size")):
            pages = [page for page in pages if page.notes.get("world_size", size) == size]
        found, was_stopped = judge(pages, self._probes), any(page.pid in self._sent_term for page in pages)
        return TrainingEndings(unfinished=found.finished | found.unfinished) if was_stopped else found

    def _living(self) -> list[int]:
        return [page.pid for page in self._trainers() if not page.gone_at and page.is_attended]

    def ranks(self) -> LocalRanks | None:
        """Return the ranks and pids on this node of the job's latest training loop, or None if none has begun."""
        noted = [(page.pid, page.notes["training"]) for page in self._trainers() if "training" in page.notes]
        if not noted:
            return None
        latest, living = noted[-1][1], self._living()
        if latest["number"] == states.DISCOVERED and latest["world"] == 1 and len(living) > 1:
            # They may be replicas with no process group, as under Horovod or MPI. Their weights will tell.
            return LocalRanks(latest["token"], len(living), dict(enumerate(living)), is_discovered=True)
        pids = {each["rank"]: pid for pid, each in noted if each["token"] == latest["token"]}
        return LocalRanks(latest["token"], latest["world"], pids, is_discovered=latest["number"] == states.DISCOVERED)

    def notices(self) -> list[tuple[str, bool]]:
        """Return the messages that the job's processes have left for the user, each with whether all nodes have it."""
        pages = (*self._probes.departed, *self._probes.pages.values())
        said = [notice for page in pages for notice in page.notes.get("said", ())]
        return [*said, *((text, False) for text in self._backups.failures)]

    def state_size(self) -> StateSize | None:
        """Return how much a save would write, once every rank on this node has taken a step and has said."""
        ranks, pages = self.ranks(), {page.pid: page for page in self._trainers()}
        shares = [pages[pid].notes.get("state_bytes") for pid in ranks.pids.values()] if ranks else []
        if not ranks or not all(shares):
            return None
        first, frozen = map(sum, zip(*filter(None, shares), strict=True))
        return StateSize(first, frozen, ranks.world / len(shares), ranks.is_discovered)

    def _own_checkpoint(self) -> int:
        return max((page.notes.get("checkpoint_step", 0) for page in self._trainers()), default=0)

    def checkpoint_since_save(self) -> int:
        """Return the step of the checkpoint that the job has written itself since our last save, or 0 if none."""
        self._probes.refresh()
        return 0 if (step := self._own_checkpoint()) == self._checkpoint_at_save else step

    def trigger(self, root: Path, is_quiet: bool) -> SaveTrigger:
        """Return why to save now, if at all: a trainer here is ending, or the job is stalled and another node saves.

        Otherwise the ranks' snapshots and journals are copied to `root`, as that falls due.
        """
        living, trainers = self._living(), self._trainers()
        gone = [page for page in trainers if page.pid not in living and page.pid not in self._noticed_dead]
        for page in gone:  # It may have ended well since it was last read.
            page.refresh(alive=False)
        dead = {page.pid for page in gone if "ended" not in page.notes}
        self._noticed_dead |= dead
        if dead or any(page.notes.get("held") or self._has_term(page.pid) for page in trainers if page.pid in living):
            return SaveTrigger.ENDING
        if is_quiet and self._is_awaited(root):
            return SaveTrigger.ELSEWHERE
        if (ranks := self.ranks()) and set(ranks.pids.values()) <= set(living) and self.state_size():
            self._backups.tick(ranks, root)
        return SaveTrigger.NONE

    def has_failure(self) -> bool:
        """Return whether a trainer on this node has raised or died, unlike one that has only been asked to stop."""
        return bool(self._noticed_dead) or any(page.notes.get("held") == "failure" for page in self._trainers())

    def _has_term(self, pid: int) -> bool:
        with contextlib.suppress(OSError), open(self._probes.file(pid, SIGNALS), "r+b", buffering=0) as file:
            if signal.SIGTERM in (received := file.read()):
                self._sent_term.add(pid)
                return True
            if len(received) > SIGNALS_KEPT:
                file.truncate(0)
        return False

    def _is_awaited(self, root: Path) -> bool:
        ranks = self.ranks()
        return bool(ranks and ranks.has_others and states.names(next_folder(root, ranks.token)))

    def _steps(self) -> dict[int, int]:
        self._probes.refresh()
        return {page.pid: page.counters[wire.STEPS] for page in self._trainers()}

    def has_unsaved_work(self, root: Path, wake_suspended: bool) -> bool:
        """Return whether to save again: a rank has stepped since the last save or can be woken, or a node waits."""
        steps, ranks = self._steps(), self.ranks()
        # Discovered objects are in no journal and no snapshot, so only a living rank can save them.
        is_lost = not ranks or (ranks.is_discovered and not ranks.has_others and not self._living())
        if is_lost or not any(steps.values()):
            return self._is_awaited(root)
        return (
            not steps.items() <= self._saved_at.items()
            or (wake_suspended and self._one_was_silent)
            or self._is_awaited(root)
        )

    def save(
        self, root: Path, export_file: Path, *, is_moving: bool, wake_suspended: bool, lost: Collection[int] = ()
    ) -> SaveOutcome:
        """Save the training state into a new folder in `root`, together with the other nodes, and return the outcome.

        With `wake_suspended`, the job is about to be ended, so a rank that is suspended is continued to save first.
        """
        self._saved_at, ranks, living = self._steps(), self.ranks(), self._living()
        if not ranks:
            return _not_saved("no process on this node has finished an optimizer step")
        others = [page for page in self._trainers() if page.pid in living and page.pid not in ranks.pids.values()]
        if ranks.is_discovered and any(page.notes.get("world_size", 1) > 1 for page in others):
            return _not_saved("several process groups train side by side, and one file cannot stand for them all")
        if wake_suspended and (suspended := list(filter(_is_suspended, living))):
            self._probes.ask({pid: {"ask": "hold"} for pid in living}, 0)
            for pid in suspended:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGCONT)
        outcome = SaveRound(self._node, self._probes, self._backups, ranks, root, export_file).run(is_moving, lost)
        self._saved_at, self._one_was_silent = self._steps(), outcome.lacks_silent_rank
        if outcome.action.done:
            self._checkpoint_at_save = self._own_checkpoint()
        for pid in set(ranks.pids.values()).difference(self._living()) if not self._one_was_silent else ():
            shutil.rmtree(self._probes.file(pid, states.SNAPSHOTS), ignore_errors=True)
        return outcome

    def release(self, *, is_final: bool, until_term: bool = False) -> None:
        """Let the training processes that paused for a save go on, or exit. After `is_final`, they pause no more."""
        request: wire.Request = {"ask": "release", "final": is_final, "parked": until_term}
        if is_final:
            self._backups.stop()
        (self._probes.folder / wire.WRITERS).unlink(missing_ok=True)
        asleep = list(filter(_is_suspended, self._living()))
        self._probes.ask(dict.fromkeys(asleep, request), 0)  # they read it when they are continued
        answers = self._probes.ask({pid: request for pid in self._living() if pid not in asleep}, ANSWER_S)
        for pid in answers if is_final else ():
            self._has_term(pid)  # This remembers what is about to be cleared.
            with contextlib.suppress(OSError):
                os.truncate(self._probes.file(pid, SIGNALS), 0)
        self._probes.refresh()


def _is_suspended(pid: int) -> bool:
    main = procfs.read_stat(f"/proc/{pid}")
    return main is not None and main.state == "T"


def _not_saved(reason: str) -> SaveOutcome:
    return SaveOutcome(Action("rescue", False, f"Nothing was saved: {reason}."), is_ours=True)
