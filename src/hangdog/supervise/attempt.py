"""One attempt of the job, from its start until its last process is gone."""

import contextlib
import logging
import signal
from collections.abc import Callable

from msgspec.structs import replace

from ..cluster.coordinator import Abandoned, Coordinator
from ..cluster.messages import Answer, End, Look
from ..cluster.stacks import StackRequests
from ..deadline import CallAbandoned
from ..diagnose import diagnose
from ..model.samples import NodeSamples
from .detect.examiner import Examiner
from .detect.member import Member
from .detect.tracker import TICK_S, StallTracker
from .lifecycle import Lifecycle, Phase
from .node import LocalNode
from .options import Options
from .output.messenger import Messenger
from .output.notice_board import NoticeBoard
from .output.publisher import Publisher
from .process import pytest_shutdown
from .process.job import Job
from .recover.drill import Drill
from .recover.endings import TrainingEndings
from .recover.responder import Responder
from .recover.resumes import ResumeMonitor
from .recover.save_policy import SavePolicy

SAMPLE_S = 5.0
WORK_WATCHED_FROM = 1 / 6  # of the stall limit
AFTER_A_FAULT_S, FAILING_TICK_S = 5.0, 0.15
FAILING_S = 60.0  # A job that lives longer than this after a failure has dealt with it.
ORPHANS_GRACE_S = 5.0
SAME_SIGNAL_S = 0.3  # Slurm signals every process of a step, and may reach the job before us

log = logging.getLogger(__name__)


class Attempt:
    """Watches the job from one start to its exit, diagnoses it when it stalls or crashes, and ends its processes."""

    def __init__(
        self,
        options: Options,
        job: Job,
        *,
        life: Lifecycle,
        node: LocalNode,
        tracker: StallTracker,
        cluster: Coordinator,
        member: Member,
        responder: Responder,
        saves: SavePolicy,
        messenger: Messenger,
        publisher: Publisher,
        notices: NoticeBoard,
        stacks: StackRequests,
        drill: Drill,
    ) -> None:
        self._options, self._job, self._member, self._responder = options, job, member, responder
        self._life, self._node, self._tracker, self._cluster = life, node, tracker, cluster
        self._messenger, self._publisher, self._stacks, self._saves = messenger, publisher, stacks, saves
        self._examiner = Examiner(options, member, responder, life, tracker, cluster, messenger, publisher)
        self._resumes = ResumeMonitor(life, node, cluster, messenger, publisher)
        self._drill, self._follows_drill = drill, not drill.is_due
        self._notices = notices
        self._next_sample = 0.0

    @property
    def endings(self) -> TrainingEndings:
        """Which training loops ran to their last step, and whether a trainer crashed. Empty unless the job exited 0."""
        return self._saves.endings

    def watch(self) -> End | None:
        """Watch the job until it has ended or is to be ended. Return the decision to end it, if one was taken."""
        life, job, cluster, pause_s = self._life, self._job, self._cluster, TICK_S
        with contextlib.suppress(CallAbandoned):
            while not (cluster.end or cluster.has_newcomer):
                life.enter(Phase.WATCHING)
                life.sleep(pause_s)
                steps = (self._take_stock, self._recover, self._examine_if_due, self._publish)
                went_well = [self._try(step) for step in steps]
                pause_s = (FAILING_TICK_S if self._is_failing else TICK_S) if all(went_well) else AFTER_A_FAULT_S
        if self._options.rescue:
            life.enter(Phase.ENDING)
            self._try(self._member.poll)
            self._try(self._resumes.tick)
        if cluster.end and cluster.end.halted:
            return cluster.end
        if job.status == -signal.SIGTERM:
            life.wait(lambda: job.terminated, SAME_SIGNAL_S)
        if job.status == 0 and not (cluster.end or job.stop_signal):
            self._try(self._saves.judge_clean_exit)
        status = 1 if self.endings.has_crashed or (cluster.has_newcomer and not job.ended) else job.status
        self._follow_drill(has_finished=status == 0)
        self._try(lambda: self._saves.save_at_end(bool(cluster.end or job.terminated or status)))
        with contextlib.suppress(CallAbandoned):
            if job.terminated and not cluster.end:
                life.enter(Phase.LAST_LOOK)
                self._try(self._examiner.take_last_look)
            elif status and not (cluster.end or job.stop_signal):
                life.enter(Phase.POST_MORTEM)
                self._try(lambda: self._examiner.look_into_crash(status))
        return cluster.end

    def _try(self, step: Callable[[], object]) -> bool:
        try:
            step()
        except Abandoned:
            pass
        except Exception:  # a fault of ours costs a report, and never the job
            log.exception("a step failed in the state %s", self._life.state.name.lower())
            return False
        return True

    def _take_stock(self) -> None:
        life, tracker, now = self._life, self._tracker, self._life.now()
        if sample := now >= self._next_sample:
            self._next_sample = now + min(SAMPLE_S, tracker.own_limit_s / 3)
        pulse, result = life.ask(self._node.tick, sample)
        tracker.note(pulse)
        self._publisher.ranks, self._publisher.status.costliest = result.ranks, result.costliest
        if self._job.interactive and tracker.own_quiet_s > TICK_S and life.ask(self._node.is_between_cells):
            tracker.quiet.excuse(now)
            tracker.moved(now, "the interpreter is back at its prompt")
        if result.works_unseen:
            tracker.moved(now, "a process used the CPU, a GPU or a file")
        if sample and tracker.own_quiet_s > tracker.own_limit_s * WORK_WATCHED_FROM:
            life.ask(self._node.watch_work, tracker.own_limit_s)
        self._notices.post(result.notices, NodeSamples(life.attempt, tuple(result.samples)))
        if result.healed_itself:
            life.enter(Phase.RESPONDING)
            evidence = replace(self._member.look(Look()), healed=True)
            self._responder.record(life.compute(diagnose, evidence), evidence)
        if self._stacks.wanted:
            self._stacks.answer(self._member.look(Look()))

    def _recover(self) -> None:
        if not self._options.rescue or self._resumes.tick():
            return
        if self._drill.is_due and self._resumes.awaits_drill:
            self._hold_drill()
        else:
            self._saves.tick()
            self._follow_drill()
            if self._is_failing:
                self._end_stragglers()

    @property
    def _is_failing(self) -> bool:
        """Whether a trainer has failed and been saved, so that only the job's exit stands before a restart."""
        is_recent = self._life.now() < self._saves.failure_saved_at + FAILING_S
        return self._options.on_hang == "restart" and is_recent

    def _end_stragglers(self) -> None:
        if self._saves.last and self._saves.last.done and not self._job.stop_signal:
            with contextlib.suppress(OSError):
                self._life.ask(self._node.paused_trainers.stragglers.end_idle)

    def _hold_drill(self) -> None:
        self._saves.save_at_end(is_ending_badly=True)
        if self._drill.note_save(self._saves.last):
            self._life.enter(Phase.POST_MORTEM)
            self._examiner.restart_for_drill()
            if not self._cluster.end:
                self._drill.fail("the state was saved, but not every node could be asked to restart. The job goes on")
        if not self._cluster.end:
            self._life.enter(Phase.WATCHING)
            self._life.ask(lambda: self._node.paused_trainers.release(is_final=False))

    def _follow_drill(self, has_finished: bool = False) -> None:
        if self._follows_drill:
            step = max((rank.steps for rank in self._publisher.ranks), default=0)
            self._drill.follow(self._resumes.resumes, step, has_finished)

    def _examine_if_due(self) -> None:
        life, tracker = self._life, self._tracker
        if self._cluster.end:
            return
        self._cluster.listen(None if tracker.is_moving else tracker.quiet.since_progress(life.now()) / 10)
        self._member.follow()
        if self._cluster.end or self._job.ended or self._job.terminated:
            return
        if tracker.must_insist():
            self._examiner.examine(insist=True)
        elif tracker.quiet.look_is_due(life.now() + TICK_S) and (
            tracker.told.reports or life.ask(self._node.someone_sleeps)
        ):
            self._examiner.examine(insist=False)

    def _publish(self) -> None:
        self._publisher.follow(self._tracker)

    def _publish_last_counts(self) -> None:
        """Put in the status the steps that the ranks took between the last tick and their exit, and judge those too."""
        _, result = self._life.ask(self._node.tick, False)
        self._publisher.note_ranks(result.ranks)
        self._notices.post(result.notices, NodeSamples(self._life.attempt, tuple(result.samples), is_last=True))

    def end(self, end: End | None) -> bool:
        """End the job's processes if that has been decided or asked for. Return whether all are seen to be gone."""
        life, job, node, grace_s = self._life, self._job, self._node, self._options.grace_s
        life.enter(Phase.ENDING)
        if end and (end.halted or self._cluster.is_barred()):
            survivors = job.end(node.pids, 0.0, gently=False)
            with contextlib.suppress(OSError):
                life.ask(node.clear_leaks, set())
            return not survivors
        self._saves.release(until_term=bool(end or job.terminated))
        if job.ended:
            self._try(self._publish_last_counts)
        if not (end or job.terminated):
            self._saves.withdraw_stale_export()
            return False
        hung, used = [], set()
        if end:
            with contextlib.suppress(OSError):
                used = life.ask(node.shared_memory)
                if testing := life.ask(node.interrupt_tests):
                    life.wait(lambda: pytest_shutdown.have_ended(testing), pytest_shutdown.WRAP_UP_S)
            if end.verdict == "hung":
                hung = self._tracker.pulse.trainers or [job.pid]
            elif job.ended:
                grace_s = min(grace_s, ORPHANS_GRACE_S)
        meanwhile = self._end_stragglers if end and end.restart else lambda: None
        if survivors := job.end(node.pids, grace_s, gently=not end, hung=hung, meanwhile=meanwhile):
            log.warning("processes %s survived SIGKILL", survivors)
            self._messenger.say(f"processes {survivors} survived SIGKILL: they are stuck in the kernel or a driver")
        elif end:
            with contextlib.suppress(OSError):
                life.ask(node.clear_leaks, used)
        self._saves.withdraw_stale_export()  # Every node must see the result when the next attempt starts.
        return not survivors

    def farewell(self) -> Answer:
        """Return a last snapshot of this node's processes for the other nodes; empty if hangdog ended the job."""
        answer = Answer()
        if not self._cluster.end:
            with contextlib.suppress(Exception):  # the job's status must still get through
                answer = self._member.answer(Look(), self._member.look(Look()))
        return replace(answer, was_stopped=bool(self._job.stop_signal))
