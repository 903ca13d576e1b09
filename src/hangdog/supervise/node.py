"""All that one supervisor can see of, and do to, one attempt of the job on its own node.

Any of this can block, so it is called through `Lifecycle.ask`. It returns plain values, and decides nothing.
"""

import contextlib
import logging
import os
import time
from dataclasses import dataclass, field

import psutil

from ..collect.activity.progress import Activity
from ..collect.activity.sampler import Sampler
from ..collect.activity.work import WorkMeter
from ..collect.collectives.groups import RecorderCheck
from ..collect.gpu.nvml import GpuWatcher
from ..collect.kernel import cgroup, procfs
from ..collect.look import JobReader
from ..collect.observer import NodeObserver
from ..collect.probe_client import answers, unprobed
from ..collect.probe_client.injection import probe_folder
from ..collect.probe_client.notes import read_progress
from ..collect.probe_client.probes import Page
from ..collect.probe_client.training import TrainingReader
from ..libraries import is_daemon
from ..libraries.cpython import is_between_cells
from ..model.events import AnyEvent, OomKill
from ..model.evidence import Evidence
from ..model.gpus import load_of
from ..model.notices import Notice
from ..model.pace import CostlyLine, Part
from ..model.report import Action
from ..model.samples import RankSample
from ..model.status import RankStatus
from ..notices import blind_spot
from ..notices.monitor import HealthMonitor
from ..probe import wire
from .options import Options
from .process import leaks, pytest_shutdown
from .process.job import Job
from .ray.client import RayClient
from .recover import healing
from .recover.paused_trainers import PausedTrainers

IDLE_ANSWER_S = 0.5
RAREST_CENSUS_S = 60.0

log = logging.getLogger(__name__)


@dataclass
class Pulse:
    """A reading of this node's progress counters. They only ever grow, so a reading that is dropped loses nothing."""

    progress: int = 0  # polls that found a step, batch or mark in a trainer
    life: int = 0  # polls that found one in any process
    patience_s: float = 0.0
    saved: bool = False  # some process has called torch.save
    trainers: list[int] = field(default_factory=list)
    moved: list[int] = field(default_factory=list)  # the pids whose counters the last poll found changed


@dataclass
class TickResult:
    """The result of one routine check of this node: each rank's status, new notices, and any other activity."""

    ranks: list[RankStatus] = field(default_factory=list)
    notices: list[Notice] = field(default_factory=list)  # that are new
    samples: list[RankSample] = field(default_factory=list)  # only when a sample is due, or the job has ended
    costliest: dict[Part, CostlyLine] = field(default_factory=dict)  # only until there is a rank to hold it
    works_unseen: bool = False
    healed_itself: bool = False


class LocalNode:
    """Inspects and acts on the job's processes on this machine, from one start of the job to its exit."""

    def __init__(self, name: str, job: Job, gpus: GpuWatcher, options: Options) -> None:
        self._name, self._job, self._gpus = name, job, gpus
        started = time.time()
        self._cleanup = contextlib.ExitStack()
        self.probes = probes = self._cleanup.enter_context(probe_folder(options.remedies))
        self.paused_trainers = PausedTrainers(probes, name)
        self._reader = JobReader(name, probes, started, procfs.channels(os.getpid()).union(job.shared_channels))
        self._observer = NodeObserver(self._reader, gpus, self.pids, started)
        self._gpu_use, self._history = self._observer.gpu_use, self._observer.history
        self._activity = Activity(probes, self._gpu_use)
        self._work = WorkMeter(probes)
        self._sampler = Sampler(probes)
        self._cleanup.callback(self._sampler.close)
        self._ray = RayClient(probes)
        self._recorder_check = RecorderCheck(probes)
        self._training = TrainingReader(probes)
        self._health = HealthMonitor(probes, self._history)
        self.texts = self._reader.texts
        self._progress_sampled = self._heals_asked = 0
        self._heals_seen = 0.0
        self._last_trainers: list[Page] = []
        self._blind_reasons: set[str] = set()
        self._first_life = self._next_census = 0.0
        memory = cgroup.memory(os.getpid())
        self._oom_kills_before = memory.oom_kills if memory else None

    def close(self) -> None:
        self._cleanup.close()

    def pids(self) -> list[int]:
        """List the job's processes. This is the one method that any thread may call."""
        return self._job.pids(self._gpus.pid)

    def _watched(self) -> list[int]:
        """List the job's processes without its libraries' daemons, which poll for ever and are never to blame."""
        return [pid for pid in self.pids() if not is_daemon(procfs.command_line(pid))]

    def poll(self) -> Pulse:
        self._activity.poll()
        self._ray.poll()
        return self._pulse()

    def _pulse(self) -> Pulse:
        here, away = self._activity, self._ray
        trainers, patience_s = [page.pid for page in here.trainers], max(here.patience_s(), away.patience_s)
        progress, life = here.progress + away.progress, here.life + away.life
        return Pulse(progress, life, patience_s, self.probes.saved, trainers, sorted(here.moved))

    def tick(self, sample: bool) -> tuple[Pulse, TickResult]:
        """Return this node's progress counts, rank statuses and notices. With `sample`, record memory and GPU use."""
        if not (sample or self._job.ended) and self._activity.glance():
            return self._pulse(), TickResult(self._ranks())
        pulse, result, activity = self.poll(), TickResult(), self._activity
        try:
            self._sampler.follow(activity.trainers)
            if sample:
                self._sample()
                result.works_unseen = not pulse.life and activity.works_unseen(self._watched())
            result.ranks, result.healed_itself = self._ranks(), self._has_healed_itself()
            result.notices = self._health.notices(activity.trainers) if activity.life else []
            result.notices += self._new_blind_spots() if sample else []
            result.ranks += self._ray.ranks
            result.costliest = {} if result.ranks else self._sampler.startup_line()
            result.notices += self._ray.notices()
            if sample or self._job.ended:
                result.samples = [*map(self._sample_of, self._trainers()), *self._ray.samples]
        except Exception:  # a fault in the book-keeping must not keep a hang from being examined
            log.exception("the book-keeping failed")
        return pulse, result

    def _new_blind_spots(self) -> list[Notice]:
        """Return a notice for each new reason why collectives are not recorded, or a Python of the job has no probe.

        A process that began before `watch()` is known to have none.
        """
        found = {text: text for text in self._recorder_check.warnings()}
        if self._job.command and self._census_is_due():
            found.update(unprobed.blind_spots(self.probes, self._watched()).values())
        new = [blind_spot.notice(reason, told) for reason, told in found.items() if reason not in self._blind_reasons]
        self._blind_reasons.update(found)
        return new

    def _census_is_due(self) -> bool:
        """Return whether to list the job's processes now. That reads the whole host's, so it gets rarer over time."""
        now = time.monotonic()
        if now < self._next_census:
            return False
        if self._activity.life:
            self._first_life = self._first_life or now
            self._next_census = now + min(now - self._first_life, RAREST_CENSUS_S)
        return True

    def _sample(self) -> None:
        trainers = self._activity.trainers
        before, self._progress_sampled = self._progress_sampled, sum(page.progress for page in trainers)
        moved = self._progress_sampled > before
        gpus = self._observer.read_gpus(insist=moved and not before).gpus
        if moved or not self._activity.life:
            self._history.note_healthy(gpu for gpu in gpus if moved or load_of(gpu) == "working")
        self._sampler.note_gpus(gpus if moved else (), self._gpu_use.in_use())
        self._health.sample(trainers, gpus, self._gpu_use.in_use(), moved)

    def _ranks(self) -> list[RankStatus]:
        return [self._rank_status(page) for page in self._trainers()]

    def _trainers(self) -> list[Page]:
        """Return the page of each trainer, and of each rank that has exited and has not been replaced."""
        running, last = self._activity.trainers, self._last_trainers
        # A trainer without a rank counts as replaced once another process makes progress.
        gone = [] if self._activity.moved else [page for page in last if page.gone_at and "rank" not in page.notes]
        trainers = self._last_trainers = [*gone, *running] if running else last
        listed = {None, *(page.notes.get("rank") for page in trainers)}
        exited = [page for page in self.probes.departed if page.notes.get("rank") not in listed]
        return [*trainers, *exited]

    def _sample_of(self, page: Page) -> RankSample:
        resumed_at = page.notes.get("resumed_at", 0)
        return RankSample(
            node=self._name,
            pid=page.pid,
            rank=page.notes.get("rank"),
            world_size=page.notes.get("world_size"),
            steps=resumed_at + page.counters[wire.STEPS],
            resumed_at=resumed_at,
            pace=self._sampler.pace_of(page.pid),
            training=self._training.read(page),
        )

    def _rank_status(self, page: Page) -> RankStatus:
        progress = read_progress(page.notes, page.counters)
        split, costliest = self._sampler.time_of(page.pid)
        return RankStatus(
            rank=page.notes.get("rank"),
            pid=page.pid,
            steps=progress.resumed_at + progress.steps,
            batches=progress.batches,
            rate=None if page.gone_at else self._history.rate(page.pid),
            phase="exited" if page.gone_at else progress.current_phase,
            time=split,
            costliest=costliest,
        )

    def _has_healed_itself(self) -> bool:
        """Return whether the job has replaced a dead DataLoader worker since the last call, without being asked to."""
        notes = (note for page in self.probes.pages.values() for note in page.notes.get("remedies", ()))
        new = [note for note in notes if note["done"] and note["time"] > self._heals_seen]
        self._heals_seen = max((note["time"] for note in new), default=self._heals_seen)
        expected = min(self._heals_asked, len(new))  # those have their incident already
        self._heals_asked -= expected
        return len(new) > expected

    def watch_work(self, limit_s: float) -> None:
        self._ray.watch_work(limit_s)
        self._work.sample(self._watched(), self._activity.life, limit_s)

    def someone_sleeps(self) -> bool:
        return self._activity.someone_sleeps(self._job.pid)

    def is_between_cells(self) -> bool:
        top = self._job.pid
        survey = self.probes.ask({top: {"ask": "survey", "modules": []}}, IDLE_ANSWER_S).get(top)
        if not survey or "failed" in survey:
            return False
        stacks = zip(survey["threads"], answers.stacks_in(survey), strict=True)
        return is_between_cells(next((stack for thread, stack in stacks if thread["tid"] == top), ()))

    def look(self, thorough: bool, stalled: bool) -> tuple[Evidence, float | None]:
        """Return a snapshot of this node's processes, and the seconds since a rank issued a now finished collective."""
        self._ray.order_a_look(thorough, stalled)
        evidence, collective_s = self._look_here(thorough, stalled)
        evidence, ages = self._ray.pool_with(self._name, evidence)
        return evidence, min((age for age in (collective_s, *ages) if age is not None), default=None)

    def _look_here(self, thorough: bool, stalled: bool) -> tuple[Evidence, float | None]:
        self._reader.exits = dict(self._job.reaped)
        snapshot = self._observer.look(self._watched(), thorough=thorough)
        self._work.add_to(snapshot, self._activity.life)
        self._reader.describe_calls(snapshot, thorough)
        if self._job.command:
            unprobed.add_to(snapshot, self.probes)
        for thread in (thread for process in snapshot.processes for thread in process.threads):
            if thread.syscall and thread.syscall.semaphore in self._job.shared_semaphores:
                thread.syscall.semaphore = None
        evidence = self._observer.evidence([snapshot], ask_nccl=stalled)
        evidence.events += self._oom_kills()
        return evidence, self._activity.last_collective_s(snapshot)

    def _oom_kills(self) -> tuple[AnyEvent, ...]:
        memory = cgroup.memory(os.getpid())
        if not memory or self._oom_kills_before is None or (memory.oom_kills or 0) <= self._oom_kills_before:
            return ()
        return (OomKill(time=time.time(), node=self._name, limit=memory.limit),)

    def heal(self, evidence: Evidence) -> list[Action]:
        actions = healing.heal(self.probes, evidence)
        self._heals_asked = sum(action.done for action in actions)
        return actions

    def interrupt_tests(self) -> list[psutil.Process]:
        return pytest_shutdown.interrupt(self.probes)

    def shared_memory(self) -> set[str]:
        return leaks.in_use_by(self.pids())

    def clear_leaks(self, used: set[str]) -> None:
        self.probes.refresh()
        leaks.clear(used, self.probes.has_seen, self._job.started)
