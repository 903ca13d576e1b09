"""`hangdog.watch()`: a supervisor that is not the job's parent, and so watches one attempt and never restarts it."""

import contextlib
import os
import socket
from collections.abc import Callable
from pathlib import Path

import psutil

from ..cluster.identity import identify
from ..cluster.shared_log import SharedLog
from ..cluster.stacks import StackRequests
from ..collect import answers, procfs, syscalls
from ..collect.nvml import GpuWatcher
from ..collect.probes import BOOT, Probes, probe_folder
from ..libraries.cpython import is_between_cells
from ..model.evidence import Snapshot
from .child import Parent
from .crew import Crew
from .delegate import Delegate
from .ending import end_job
from .folder import open_run_folder
from .lookout import TICK_S, Lookout
from .messenger import Messenger
from .node import Node
from .options import Options
from .publisher import Publisher
from .responder import Responder
from .restarts import Restarts
from .suspension import awake_time
from .watcher import Watcher

POLL_S = 0.2
STOP_S = 5.0


class _Guest(Node):
    """The process began without us, so whatever it had open by then it may share with processes that we do not see."""

    def __init__(self, name: str, probes: Probes, gpus: GpuWatcher, parent: Parent, pid: int) -> None:
        super().__init__(name, probes, gpus, parent, outside=procfs.channels(pid))
        self.top = pid
        self._process = psutil.Process(pid)
        self._known = {self._process}  # a child is still the job's when its parent has died
        self._foreign = syscalls.MemoryMap(procfs.read(f"/proc/{pid}/maps") or "").semaphores()

    def lives(self) -> bool:
        stat = procfs.read_stat(f"/proc/{self.top}")
        return bool(stat and stat.state != "Z" and self._process.is_running())

    def pids(self) -> list[int]:
        known = {each for each in self._known if each.is_running()}
        with contextlib.suppress(psutil.Error):
            known |= set(self._process.children(recursive=True))
        self._known = known
        ours = {os.getpid(), *procfs.descendants(os.getpid())}  # the job adopts us if it is pid 1
        return sorted({each.pid for each in known} - ours, key=lambda pid: pid != self.top)

    def look(self, thorough: bool = False, stalled: bool = False) -> Snapshot:
        snapshot = super().look(thorough, stalled)
        for thread in (thread for process in snapshot.processes for thread in process.threads):
            if thread.syscall and thread.syscall.semaphore in self._foreign:
                thread.syscall.semaphore = None
        return snapshot


class _PatientLookout(Lookout):
    """For a notebook or a REPL, where time between cells is no quiet at all."""

    def poll(self) -> bool:
        progressed = super().poll()
        if self.own_quiet_s > TICK_S and self._is_idle():
            now = awake_time()
            self.quiet.excuse(now)
            self.moved(now)
        return progressed

    def _is_idle(self) -> bool:
        top = self.node.top
        survey = self.node.probes.ask({top: {"ask": "survey", "modules": []}}, TICK_S).get(top)
        if not survey or "failed" in survey:
            return False
        stacks = zip(survey["threads"], answers.stacks_in(survey), strict=True)
        return is_between_cells(next((stack for thread, stack in stacks if thread["tid"] == top), ()))


def watch_beside(pid: int, options: Options, interactive: bool, on_ready: Callable[[Path], None]) -> None:
    """Returns once the process has ended. `on_ready` gets the folder from which it can import its probe."""
    signals = Parent()
    seat = identify(os.environ, (), socket.gethostname(), options.nodes)
    folder, moved = open_run_folder(options.dir, seat.job)
    path, messenger = folder.path, Messenger(options.notify, folder.path.resolve().name)
    if moved:
        messenger.say(moved)
    publisher, restarts, rescue_file = Publisher(folder, seat, options.metrics), Restarts(0), folder.rescue_file("")
    with contextlib.closing(messenger), contextlib.closing(GpuWatcher(seat.node)) as gpus, probe_folder() as probes:
        node = _Guest(seat.node, probes, gpus, signals, pid)
        lookout = (_PatientLookout if interactive else Lookout)(node, options, messenger)
        crew = Crew(lookout, restarts, rescue_file)
        if seat.size > 1:
            crew = Delegate(lookout, restarts, rescue_file, SharedLog(path, seat))
        on_ready(probes.folder / BOOT)
        responder = Responder(options, folder, messenger)
        watcher = Watcher(crew, responder, publisher, StackRequests(path, seat), signals.wake)
        while node.lives() and not crew.ending and not signals.terminated:
            signals.wait(POLL_S)
        idle = watcher.stop(STOP_S)
        if crew.ending:
            hung = [page.pid for page in node.activity.trainers()] or [pid]
            end_job(signals, node.pids, options.grace_s, False, hung if crew.ending.verdict == "hung" else ())
        crew.leave(may_look=idle)
        publisher.close("killed" if crew.ending else "stopped", None)
