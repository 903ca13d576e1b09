"""Attempts of the job, one after another, until one ends for good. `run` and `watch()` differ only in their `Job`."""

import contextlib
import dataclasses
import logging
import os
import shutil
import socket
from collections.abc import Callable, Iterator

from ..cluster import places
from ..cluster.coordinator import Coordinator
from ..cluster.identity import NodeIdentity, identify
from ..cluster.messages import Answer, End
from ..cluster.shared_log import SharedLog
from ..cluster.stacks import StackRequests
from ..collect.gpu.nvml import GpuWatcher
from ..deadline import CallAbandoned, within
from ..fs import DEADLINE_S
from ..model import status
from ..model.base import UsageError
from ..model.notices import Notice
from ..runfolder.folder import open_run_folder
from .attempt import Attempt
from .detect.member import Member
from .detect.tracker import StallTracker
from .lifecycle import Clock, Lifecycle, Phase
from .node import LocalNode
from .options import Options
from .output.messenger import Messenger
from .output.notice_board import NoticeBoard
from .output.own_log import OwnLog
from .output.publisher import Publisher
from .process import scheduler
from .process.job import CannotStart, Job
from .recover.crew import Crew, NodeCheck
from .recover.drill import Drill
from .recover.responder import Responder
from .recover.restarts import Restarts
from .recover.save_policy import SavePolicy
from .recover.state_folder import StateFolder

WE_ENDED_IT, WE_FAILED = 124, 125

Outcome = tuple[status.State, int | None]

log = logging.getLogger(__name__)


class Supervisor:
    """Runs and watches a job, restarting it as the options say."""

    def __init__(
        self,
        options: Options,
        job: Job,
        clock: Clock | None = None,
        open_node: Callable[[str, Job, GpuWatcher, Options], LocalNode] = LocalNode,
        check_node: NodeCheck = lambda: None,
    ) -> None:
        self._options, self._job, self._open_node = options, job, open_node
        self._life = Lifecycle(job, clock or Clock(job))
        identity = identify(os.environ, job.command, socket.gethostname(), options.nodes, options.on_hang == "restart")
        self._folder, elsewhere = open_run_folder(
            options.dir, identity.job, job.command, is_shared=options.dir_is_shared, saves_state=options.rescue
        )
        path = self._folder.path
        try:
            identity = within(DEADLINE_S, places.take_place, path, identity) if identity.places else identity
        except OSError:  # Without the folder no node restarts, and a spare has nothing to wait for.
            identity = dataclasses.replace(identity, places="")
        self._messenger = Messenger(options.notify, path.resolve().name)
        self._own_log = OwnLog(path, identity.node, options.notify, self._messenger.say_once)
        self._publisher = Publisher(self._folder, identity, options.metrics)
        self._notices = NoticeBoard(path, identity, self._messenger, self._publisher)
        self._stacks = StackRequests(path, identity)
        self._shared_log = SharedLog(path, identity) if identity.size > 1 else None
        self._restarts = Restarts(options.max_restarts, lambda: job.stop_signal)
        self._drill = Drill(options.drill, self._life.now, self._tell_of_drill)
        self._states = StateFolder(options, path, identity)
        self._requeues = scheduler.Requeues(path, options.requeue, lambda: job.stop_signal)
        self._crew = Crew(
            options,
            job,
            identity,
            self._shared_log,
            life=self._life,
            messenger=self._messenger,
            requeues=self._requeues,
            check_node=check_node,
        )
        self._gpus = GpuWatcher(identity.node)
        # A thousand healthy nodes have nothing to add to what the first one says.
        self._routine = logging.INFO if identity.size == 1 or identity.index == 0 else logging.DEBUG
        if elsewhere:
            self._messenger.say(elsewhere)

    @property
    def _identity(self) -> NodeIdentity:
        return self._crew.identity

    def run(self) -> int:
        """Watch the job to its end, and return its exit status (negative for a signal) or one of our own."""
        outcome: Outcome = ("crashed", WE_FAILED)
        try:
            log.log(self._routine, "watching as 1 of %d, with %s", self._identity.size, self._options)
            self._check_folder()
            for line in self._life.finish(self._states.take_over):
                self._messenger.say(line)
            outcome = self._attempts()
            self._drill.close()
        except CannotStart as error:
            self._messenger.say(str(error))
            outcome = ("crashed", error.status)
        except UsageError:
            raise
        except Exception:
            log.exception("the supervisor failed, and no longer watches")
            outcome = self._outlast() if self._job.pid else outcome
        finally:
            self._close(*outcome)
        return outcome[1] or 0

    def _check_folder(self) -> None:
        if self._shared_log and (obstacle := self._life.finish(self._shared_log.obstacle)):
            self._notices.post(
                [Notice("run-folder", f"{obstacle}.", "Give `--dir` a folder on NFS, Lustre or the like.")]
            )

    def _tell_of_drill(self, text: str, is_routine: bool) -> None:
        log.log(self._routine, "%s", text)
        self._publisher.note_drill(text)
        if not (is_routine and self._identity.shares_log and self._identity.index):
            self._messenger.say(text)

    def _close(self, state: status.State, code: int | None) -> None:
        log.log(self._routine, "%s, with status %s", state, code)
        if code and self._messenger.headline:
            scheduler.leave_termination_message(self._messenger.headline)
        with contextlib.ExitStack() as each:  # in reverse, and all of them whichever fails
            each.callback(self._messenger.close)
            each.callback(self._own_log.close)
            each.callback(self._publisher.close, state, code if self._job.command else None)
            each.callback(self._notices.close)
            each.callback(self._gpus.close)
            each.callback(self._states.close, state == "finished")
            if self._shared_log:
                self._shared_log.leave(Answer())  # unless an attempt has said more

    def _outlast(self) -> Outcome:
        """Wait for a job that we can no longer watch, and return how it ended."""
        job = self._job
        self._life.wait(lambda: job.ended or job.terminated)
        if job.terminated:
            job.end(lambda: job.pids(self._gpus.pid), self._options.grace_s, gently=True)
        return self._outcome(None, False)

    def _attempts(self) -> Outcome:
        life, job = self._life, self._job
        while True:
            if self._crew.stands_by and (outcome := self._stand_by()):
                return outcome
            began = life.now()
            with self._attempt() as attempt:
                end, running = attempt.watch(), not job.ended
                # A process that is not gone still holds its GPU or its port.
                is_ready = attempt.end(end) and not job.stop_signal
                if not (end and end.restart and self._crew.agree(end, is_ready=is_ready)):
                    if self._shared_log:
                        life.enter(Phase.ENDING)
                        life.finish(self._shared_log.leave, attempt.farewell())
                    if not (self._identity.index or self._crew.stands_by):
                        for line in life.finish(self._states.remove_finished, attempt.endings):
                            self._messenger.say(line)
                    outcome = self._outcome(end, running)
                    return ("crashed", outcome[1]) if attempt.endings.has_crashed else outcome
            life.enter(Phase.BACKING_OFF)
            self._publisher.update("restarting")
            with contextlib.suppress(CallAbandoned):
                life.sleep(self._restarts.next_delay(life.now() - began))
            if job.stop_signal:
                return "stopped", -job.stop_signal
            self._publisher.status.attempt = self._restarts.attempt

    def _stand_by(self) -> Outcome | None:
        """Wait until this node gets a place in the job. Return how the job ended, if it does so first."""
        self._publisher.stand_by(True)
        try:
            end = self._crew.stand_by()
        except CallAbandoned:
            return "stopped", -(self._job.stop_signal or 0)
        if not (end and end.restart):
            return ("killed", WE_ENDED_IT) if end else ("finished", 0)
        self._restarts.adopt_counts(end)
        self._restarts.next_delay(0.0)
        if self._identity.index == 0:
            self._life.finish(self._states.become_first_node)
        self._publisher.status.attempt = self._restarts.attempt
        self._publisher.stand_by(False)
        return None

    @contextlib.contextmanager
    def _attempt(self) -> Iterator[Attempt]:
        life, options, messenger = self._life, self._options, self._messenger
        life.begin(self._restarts.attempt)
        life.enter(Phase.STARTING)
        try:
            node = self._open_node(self._identity.node, self._job, self._gpus, options)
        except OSError as error:
            raise UsageError(f"could not set up the probe: {error}") from error
        variables = {"HANGDOG_ATTEMPT": str(self._restarts.attempt), **life.finish(self._states.variables)}
        variables |= self._drill.variables() | self._crew.variables
        if self._gpus.pid:  # unnamed, NCCL's threads could be anyone's, and would stand in the way of proofs
            variables["NCCL_SET_THREAD_NAME"] = os.environ.get("NCCL_SET_THREAD_NAME", "1")
        try:
            self._job.start(node.probes, variables)
            tracker = StallTracker(options, life.now, messenger.say_recovered)
            cluster = Coordinator(self._identity, self._shared_log, life)
            member = Member(life, node, tracker, cluster, self._restarts, messenger)
            saves = SavePolicy(options, life, node, tracker, cluster, messenger, self._states)
            responder = Responder(
                options,
                self._folder,
                life=life,
                tracker=tracker,
                cluster=cluster,
                member=member,
                saves=saves,
                restarts=self._restarts,
                requeues=self._requeues,
                messenger=messenger,
            )
            yield Attempt(
                options,
                self._job,
                life=life,
                node=node,
                tracker=tracker,
                cluster=cluster,
                member=member,
                responder=responder,
                saves=saves,
                messenger=messenger,
                publisher=self._publisher,
                notices=self._notices,
                stacks=self._stacks,
                drill=self._drill,
            )
        finally:
            life.enter(Phase.ENDING)
            try:
                life.ask(node.close)
            except TimeoutError:  # a look is stuck for good, and its descriptors must stay open
                shutil.rmtree(node.probes.folder, ignore_errors=True)

    def _outcome(self, end: End | None, was_running: bool) -> Outcome:
        job = self._job
        if end and end.restart and job.stop_signal:  # as if it had come a moment later, in the back-off
            return "stopped", -job.stop_signal
        if end and end.halted:
            return "killed", WE_ENDED_IT
        if (end and (was_running or end.verdict != "crashed")) or not job.ended:
            self._messenger.say_why_ended()
            return "killed", WE_ENDED_IT
        if job.stop_signal or job.status is None:
            return "stopped", job.status
        return "crashed" if job.status else "finished", job.status
