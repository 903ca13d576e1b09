"""`hangdog run`: attempts of the job, one after another, until one ends for good."""

import contextlib
import os
import signal
import socket
import time
from collections.abc import Sequence

from ..cluster.identity import identify
from ..cluster.messages import Answer
from ..cluster.shared_log import SharedLog
from ..cluster.stacks import StackRequests
from ..collect.nvml import GpuWatcher
from ..collect.probes import Probes, injecting, probe_folder
from ..deadline import within
from ..model.status import State
from . import leaks, scheduler
from .child import CannotStart, Parent, job_environment
from .crew import Crew, Ending
from .delegate import Delegate
from .ending import end_job
from .examiner import Examiner
from .folder import open_run_folder
from .lookout import Lookout
from .messenger import Messenger
from .node import Node
from .options import Options
from .publisher import Publisher
from .responder import Responder
from .restarts import Restarts
from .watcher import Watcher

WE_ENDED_IT = 124
LAST_LOOK_S = 10.0  # well inside the 30 s that Slurm and Kubernetes leave between TERM and KILL
WATCHER_STOP_S = 15.0
ORPHANS_GRACE_S = 5.0
SAME_SIGNAL_S = 0.3  # Slurm signals every process of a step, and may reach the job before us


class Supervisor:
    def __init__(self, options: Options, command: Sequence[str]) -> None:
        self._options = options
        self._command = command
        self._parent = Parent()
        seat = identify(os.environ, command, socket.gethostname(), options.nodes)
        self._name = seat.node
        folder, moved = open_run_folder(options.dir, seat.job)
        path = folder.path
        self._messenger = Messenger(options.notify, path.resolve().name)
        if moved:
            self._messenger.say(moved)
        self._responder = Responder(options, folder, self._messenger)
        self._publisher = Publisher(folder, seat, options.metrics)
        self._stacks = StackRequests(path, seat)
        self._meeting = SharedLog(path, seat) if seat.size > 1 else None
        self._rescue_file = folder.rescue_file(seat.launch)
        self._restarts = Restarts(options.max_restarts, lambda: self._parent.stop_signal)
        self._gpus = GpuWatcher(self._name)

    def run(self) -> int:
        """The job's status, negative for a signal, or one of our own."""
        state: State
        try:
            state, status = self._attempts()
        except CannotStart as error:
            self._messenger.say(str(error))
            state, status = "crashed", error.status
        if status and self._messenger.headline:
            scheduler.leave_termination_message(self._messenger.headline)
        if self._meeting:
            self._meeting.leave(Answer())  # unless an attempt has said more
        self._gpus.close()
        self._publisher.close(state, status)
        self._messenger.close()
        return status

    def _attempts(self) -> tuple[State, int]:
        parent = self._parent
        while True:
            began = time.monotonic()
            with probe_folder(self._options.remedies) as probes:
                outcome = self._attempt(probes)
            if outcome:
                return outcome
            self._publisher.update("restarting")
            resume = time.monotonic() + self._restarts.next_delay(time.monotonic() - began)
            while not parent.stop_signal and (left := resume - time.monotonic()) > 0:
                parent.wait(left)
            if parent.stop_signal:
                return "stopped", -parent.stop_signal
            self._publisher.status.attempt = self._restarts.attempt

    def _attempt(self, probes: Probes) -> tuple[State, int] | None:
        """None if another is to follow."""
        parent = self._parent
        node = Node(self._name, probes, self._gpus, parent)
        parent.start(self._command, injecting(probes, self._environment()))
        node.top = parent.child or 0
        crew = self._crew(Lookout(node, self._options, self._messenger))
        watcher = Watcher(crew, self._responder, self._publisher, self._stacks, parent.wake)
        while parent.status is None and not parent.terminated and not crew.ending:
            parent.wait(3600)
        if parent.status == -signal.SIGTERM and not parent.terminated:
            parent.wait(SAME_SIGNAL_S)
        idle = watcher.stop(LAST_LOOK_S if parent.terminated else WATCHER_STOP_S, last_look=parent.terminated)
        if idle:
            crew.interrupted = self._is_asked_to_stop
        if not crew.ending and parent.status and not parent.stop_signal:
            Examiner(crew, self._responder).look_into_crash(parent.status, may_look=idle)
        ending, running = crew.ending, parent.status is None
        gone = self._end(node, ending) if ending or parent.terminated else True
        if ending and ending.restart and crew.agree_to_restart(ready=gone and not parent.stop_signal):
            return None
        crew.leave(may_look=idle)
        if ending and ending.restart and parent.stop_signal:  # as if it had come a moment later, in the back-off
            return "stopped", -parent.stop_signal
        if ending and ending.requeue and not parent.stop_signal and (failure := scheduler.requeue()):
            self._messenger.say(f"could not requeue the job: {failure}")
        if (ending and (running or ending.verdict != "crashed")) or parent.status is None:
            self._messenger.say_why_ended()
            return "killed", WE_ENDED_IT
        return "stopped" if parent.stop_signal else "crashed" if parent.status else "finished", parent.status

    def _crew(self, lookout: Lookout) -> Crew:
        if self._meeting:
            return Delegate(lookout, self._restarts, self._rescue_file, self._meeting)
        return Crew(lookout, self._restarts, self._rescue_file)

    def _is_asked_to_stop(self) -> bool:
        self._parent.wait(0)
        return self._parent.stop_signal is not None

    def _environment(self) -> dict[str, str]:
        environment = job_environment() | {"HANGDOG_ATTEMPT": str(self._restarts.attempt)}
        if self._gpus.pid:  # unnamed, NCCL's threads could be anyone's, and would stand in the way of proofs
            environment.setdefault("NCCL_SET_THREAD_NAME", "1")
        if self._restarts.rescued:
            environment["HANGDOG_RESUME_FROM"] = str(self._rescue_file)
        return environment

    def _end(self, node: Node, ending: Ending | None) -> bool:
        """Whether every process is gone. One that is not still holds its GPU or its port."""
        grace_s, hung = self._options.grace_s, []
        if ending and ending.verdict == "hung":
            hung = [page.pid for page in node.activity.trainers()] or [node.top]
        elif ending and self._parent.status is not None:
            grace_s = min(grace_s, ORPHANS_GRACE_S)
        used: set[str] = set()
        with contextlib.suppress(TimeoutError):
            used = within(2, leaks.in_use_by, node.pids()) if ending else used
        survivors = end_job(self._parent, node.pids, grace_s, top_first=ending is None, hung=hung)
        if survivors:
            self._messenger.say(f"processes {survivors} survived SIGKILL: they are stuck in the kernel or a driver")
        elif ending:
            with contextlib.suppress(OSError):
                node.probes.refresh()
                within(10, leaks.clear, used, node.probes.has_seen, node.started)
        return not survivors
