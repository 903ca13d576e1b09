"""The job's processes as the supervisor holds them: our child under `hangdog run`, or the caller of `watch()`.

A child stays in our process group and inherits our descriptors, so the terminal, Ctrl-C and pipes work as they would
without us. If we are killed, it carries on. Only the main thread may start, wait for or end a job.
"""

import contextlib
import ctypes
import errno
import logging
import os
import resource
import shutil
import signal
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence

import psutil

from ...collect.kernel import procfs, syscalls
from ...collect.probe_client.injection import injecting, probe_variables
from ...collect.probe_client.probes import Probes
from .ending import end_processes
from .group_signals import GroupSignalDetector

STOPPING = frozenset({signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT})
# A scheduler can be told to warn a job with any of these, and most would kill us.
_WARNINGS = {signal.SIGUSR1, signal.SIGUSR2, signal.SIGURG, signal.SIGXCPU, signal.SIGALRM, signal.SIGVTALRM}
_PASSED_ON = STOPPING | _WARNINGS | {signal.SIGPWR, *range(signal.SIGRTMIN, signal.SIGRTMAX + 1)}
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)
_FROM_THE_KERNEL = 0x80  # si_code of a signal that the terminal sent, or that is about our own limits
_SET_CHILD_SUBREAPER = 36

NOT_EXECUTABLE, NOT_FOUND = 126, 127

log = logging.getLogger(__name__)


class CannotStart(Exception):
    """Raised when the job's command is missing or not executable. `status` is what a shell would exit with."""

    def __init__(self, command: str, error: OSError) -> None:
        missing = error.errno == errno.ENOENT
        super().__init__(f"{command}: {'command not found' if missing else error.strerror}")
        self.status = NOT_FOUND if missing else NOT_EXECUTABLE


class Job(ABC):
    """The processes that a supervisor watches. Make it before any thread, so that all inherit the blocked signals."""

    command: Sequence[str] = ()
    pid = 0  # of its first process
    started = 0.0
    status: int | None = None  # that process's, where we can know it; negative for a signal
    ended = False  # there is nothing left to watch
    stop_signal: int | None = None  # the user or the scheduler has asked for an end
    terminated = False  # by TERM, which we are to pass on once the evidence is safe
    interactive = False  # a notebook or a REPL
    shared_channels: Collection[str] = ()  # that it may share with processes which we do not see
    shared_semaphores: Collection[str] = ()

    def __init__(self) -> None:
        self.reaped: dict[int, int] = {}
        # One that is ignored on entry, as under nohup, stays ignored for us and for the job.
        self._awaited = {each for each in _PASSED_ON if signal.getsignal(each) != signal.SIG_IGN} | {signal.SIGCHLD}
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self._job_mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._awaited)

    @abstractmethod
    def start(self, probes: Probes, variables: Mapping[str, str]) -> None: ...

    @abstractmethod
    def pids(self, helper: int | None = None) -> list[int]:
        """Return the job's pids, the top process first, without `helper`, which is a child of the supervisor's own."""

    @abstractmethod
    def _receive(self, received: signal.struct_siginfo) -> None: ...

    def wait(self, seconds: float) -> None:
        """Wait up to `seconds` for one signal and handle it, then reap the children that have ended."""
        received = signal.sigtimedwait(self._awaited, seconds)
        if received and received.si_signo != signal.SIGCHLD:
            log.debug("received signal %d", received.si_signo)
            self._receive(received)
        with contextlib.suppress(ChildProcessError):
            while (found := os.waitpid(-1, os.WNOHANG))[0]:
                code = self.reaped[found[0]] = os.waitstatus_to_exitcode(found[1])
                if found[0] == self.pid and not self.ended:
                    self.status, self.ended = code, True
                if len(self.reaped) > 256:
                    del self.reaped[next(iter(self.reaped))]

    @staticmethod
    def wake() -> None:
        """End a `wait` early. Any thread may call this."""
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGCHLD)

    def end(
        self,
        pids: Callable[[], list[int]],
        grace_s: float,
        gently: bool,
        hung: Collection[int] = (),
        meanwhile: Callable[[], None] = lambda: None,
    ) -> list[int]:
        """End the job's processes, and return pids that outlived KILL. If `gently`, the top one gets TERM first."""

        def wait(seconds: float) -> None:
            self.wait(seconds)
            meanwhile()

        return end_processes(pids, wait, grace_s, lambda pid: self._is_due_term(pid, gently), hung)

    def _is_due_term(self, pid: int, gently: bool) -> bool:
        return not gently or self.ended or pid == self.pid


class ChildJob(Job):
    """A job that `hangdog run` starts as its own child."""

    def __init__(self, command: Sequence[str]) -> None:
        super().__init__()
        self.command = command
        self._has_term = False  # whoever sent us TERM sent it to the child too
        self._detector: GroupSignalDetector | None = None
        self._job_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # orphans come to us, so none escapes a kill

    def start(self, probes: Probes, variables: Mapping[str, str]) -> None:
        command, environment = self.command, injecting(probes, {**_own_environment(), **variables})
        self.pid, self.status, self.ended, self.started, self.reaped = 0, None, False, time.time(), {}
        self._detector = self._detector or GroupSignalDetector(self._awaited & _PASSED_ON)
        resource.setrlimit(resource.RLIMIT_NOFILE, self._job_files)
        try:
            try:
                self.pid = self._spawn(command, environment)
            except OSError as error:
                if error.errno != errno.ENOEXEC:
                    raise
                # As in a shell: a script without a #! line.
                self.pid = self._spawn(["/bin/sh", shutil.which(command[0]) or command[0], *command[1:]], environment)
        except OSError as error:
            raise CannotStart(command[0], error) from error
        with contextlib.suppress(ValueError, OSError):  # we keep a file open for each Python of the job
            resource.setrlimit(resource.RLIMIT_NOFILE, (self._job_files[1],) * 2)

    def _spawn(self, command: Sequence[str], environment: Mapping[str, str]) -> int:
        return os.posix_spawnp(
            command[0], list(command), environment, setsigmask=self._job_mask, setsigdef=_IGNORED_BY_PYTHON
        )

    def pids(self, helper: int | None = None) -> list[int]:
        found = procfs.descendants(os.getpid(), spare=[helper or 0, (self._detector and self._detector.pid) or 0])
        return sorted(found, key=lambda pid: pid != self.pid)

    def _is_due_term(self, pid: int, gently: bool) -> bool:
        return super()._is_due_term(pid, gently) and not (self._has_term and pid == self.pid)

    def _receive(self, received: signal.struct_siginfo) -> None:
        number, running = received.si_signo, bool(self.pid) and not self.ended
        if number in STOPPING:
            self.stop_signal = number
        elif received.si_code == _FROM_THE_KERNEL:
            return
        has_it = self._went_to_all(received) and running and os.getpgid(self.pid) == os.getpgrp()
        if number == signal.SIGTERM:
            self.terminated, self._has_term = True, has_it
        elif running and not has_it:
            with contextlib.suppress(OSError):
                os.kill(self.pid, number)

    def _went_to_all(self, received: signal.struct_siginfo) -> bool:
        if self._detector and self._detector.pid:
            return self._detector.saw(received.si_signo)
        # The terminal signals the whole group, except that a hang-up goes to the session's leader alone.
        to_leader = received.si_signo == signal.SIGHUP and os.getsid(0) == os.getpid()
        return received.si_code == _FROM_THE_KERNEL and not to_leader


class Caller(Job):
    """A job that has called `watch()`. We are not its parent, so we never learn its status or start it again."""

    def __init__(self, pid: int, interactive: bool, on_ready: Callable[[dict[str, str]], None]) -> None:
        """Attach to the running process `pid`. `on_ready` gets the environment variables that turn monitoring on."""
        super().__init__()
        self.pid, self.interactive, self._on_ready = pid, interactive, on_ready
        self._process = psutil.Process(pid)
        self._known = {self._process}  # a child is still the job's when its parent has died
        self.started = self._process.create_time()
        self.shared_channels = procfs.channels(pid)
        self.shared_semaphores = syscalls.MemoryMap(procfs.read(f"/proc/{pid}/maps") or "").semaphores()

    def start(self, probes: Probes, variables: Mapping[str, str]) -> None:
        self._on_ready(probe_variables(probes, os.environ))

    def pids(self, helper: int | None = None) -> list[int]:
        known = {each for each in self._known if each.is_running()}
        with contextlib.suppress(psutil.Error):
            known |= set(self._process.children(recursive=True))
        self._known = known
        ours = {os.getpid(), *procfs.descendants(os.getpid())}  # the job adopts us if it is pid 1
        return sorted({each.pid for each in known} - ours, key=lambda pid: pid != self.pid)

    def wait(self, seconds: float) -> None:
        super().wait(seconds)
        stat = procfs.read_stat(f"/proc/{self.pid}")
        self.ended |= not (stat and stat.state != "Z" and self._process.is_running())

    def _receive(self, received: signal.struct_siginfo) -> None:
        self.ended |= received.si_signo == signal.SIGTERM  # only the watching ends


def _own_environment() -> dict[str, str]:
    """Return the environment for the job: ours, without HANGDOG_NOTIFY or the LC_CTYPE that Python may have added."""
    environment = {name: value for name, value in os.environ.items() if name != "HANGDOG_NOTIFY"}
    with contextlib.suppress(OSError), open("/proc/self/environ", "rb") as original:
        given = (os.fsdecode(entry).partition("=") for entry in original.read().split(b"\0"))
        environment.pop("LC_CTYPE", None)
        environment.update((name, value) for name, _, value in given if name == "LC_CTYPE")
    return environment


def end_like(status: int) -> int:
    """Return the job's exit status as ours. If a signal killed it, die of that too, so that a shell loop stops."""
    if status >= 0:
        return status
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError):  # SIGKILL has no handler to reset
        signal.signal(-status, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {-status})
    os.kill(os.getpid(), -status)
    return 128 - status
