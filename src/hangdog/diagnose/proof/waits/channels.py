"""Reads waits on file descriptors: pipes, sockets, files, file locks and standard input."""

import re

from ....libraries import cpython, library_top, storage, torch_core, trackers
from ....model.processes import Descriptor, Process
from ....model.threads import LockFile, Polled, Syscall
from ...job import Actor, JobIndex
from ..assumptions import Guess
from ..graph import Blocked, Node, Wait
from ..releasers import WAKE, Releasers, touch, use

UNKNOWN_DESCRIPTOR = "a descriptor"

_READS_INPUT = re.compile(r"\b(input|breakpoint)\(|sys\.stdin")


class ChannelWaits:
    def __init__(self, job: JobIndex, releasers: Releasers) -> None:
        self._job, self._releasers = job, releasers

    def read(self, actor: Actor) -> Wait | None:
        thread, call = actor.thread, actor.thread.syscall
        inside = library_top(thread.stack)
        if torch_core.BUILD_LOCK.on(inside) or any(code.on(inside) for code in storage.LOCK_POLLERS):
            wait = Wait("file-lock", "a lock file", may_move_because="it keeps trying a file that anyone could free")
            return wait if torch_core.BUILD_LOCK.on(inside) else self._with_holders(actor, wait, None)
        if thread.state == "R":
            return None
        if self._is_prompting(actor):
            return Wait("input", "standard input", may_move_because="someone could answer")
        if thread.state == "D" or (call and call.kind == "open"):
            return Wait("file", _file_name(actor), may_move_because="the file system or device may yet answer")
        if polled := thread.subject(Polled):
            return self._polling(actor, polled) if call and call.kind == "poll" else None
        return (self._in_call(actor, call) if call else None) or _from_stack(actor)

    def _in_call(self, actor: Actor, call: Syscall) -> Wait | None:
        fd = call.fds[0] if call.fds else None
        if call.kind in ("read", "write", "accept", "connect"):
            return self._on(actor, fd, call.kind != "write")
        if call.kind != "lock":
            return None
        wait = Blocked("file-lock", f"a lock on {_file_name(actor)}")
        if found := _descriptor(actor.process, fd):
            self._with_holders(actor, wait, found.channel)
        if not wait.owners or self._has_unread_descriptors(actor):
            wait.may_move_because = "its holder is not part of the job"
        return wait

    def _has_unread_descriptors(self, actor: Actor) -> bool:
        return any(process.descriptors is None for process in self._job.neighbours(actor.process))

    def _polling(self, actor: Actor, polled: Polled) -> Wait | None:
        ends = [(fd, True) for fd in polled.reads] + [(fd, False) for fd in polled.writes]
        if not (waits := [self._on(actor, fd, reading) for fd, reading in ends]):
            return None
        only_its_own_socket = actor.thread.tasks and len(ends) == 1  # an event loop that nothing else can wake
        whole = Blocked(
            waits[-1].kind,
            "its tasks" if only_its_own_socket else waits[-1].what,
            [node for wait in waits for node in wait.owners],
            [node for wait in waits for node in wait.possible_releasers],
            may_move_because=next(filter(None, (wait.may_move_because for wait in waits)), None),
            gaps=[each for wait in waits for each in wait.gaps],
            resource=waits[-1].resource,
        )
        for guess in {each for wait in waits for each in wait.guesses}:
            whole.note_guess(guess)
        if polled.id is not None:
            others = (each for each in self._job.actors(actor.process) if each is not actor)
            self._releasers.add_if_seen(whole, others, touch(polled.id))
        return whole

    def _is_prompting(self, actor: Actor) -> bool:
        stack, call = actor.thread.stack, actor.thread.syscall
        if call and call.kind not in ("read", "poll"):
            return False
        if call and call.fds:
            found = _descriptor(actor.process, call.fds[0])
            return bool(found and (found.kind == "terminal" or (call.fds[0] == 0 and found.outside)))
        asks = bool(stack and _READS_INPUT.search(self._job.source(stack[0]).text))
        return asks or any(code.on(stack[:3]) for code in (*cpython.PROMPTS, *trackers.PROMPTS))

    def _on(self, actor: Actor, fd: int | None, reading: bool) -> Wait:
        job, found = self._job, _descriptor(actor.process, fd)
        if fd is None or found is None or found.kind == "other":
            return Wait("file", UNKNOWN_DESCRIPTOR, may_move_because="its other end is not known")
        holders = job.holders(actor.process.node, found.channel)
        if found.kind in ("file", "fifo", "terminal"):
            users = [job.main(process) for process, _, _ in holders if process is not actor.process]
            return Wait("file", found.path or "the terminal", (), users, may_move_because="it is outside the job")
        if found.kind == "pipe":
            wait = Blocked("pipe", "data from a pipe" if reading else "room in a pipe")
            ends = [(process, number) for process, number, end in holders if (end.writes if reading else end.reads)]
        else:
            wait = Blocked("socket", _socket_name(found, reading))
            ends = [(process, number) for process, number, _ in job.holders(actor.process.node, found.peer or "")]
            self._releasers.fill(wait, actor, actor.process, use(fd))  # to shut this end down wakes it too
        wait.resource = "listener" if found.state == "listen" else None if reading else "room"
        self._add_far_ends(actor, wait, ends)
        wait.may_move_because = self._why_open(actor, found, bool(ends), reading) or wait.may_move_because
        if wait.kind == "socket" and not wait.may_move_because and _may_have_unseen_timers(actor, found):
            wait.note_guess(Guess.KERNEL_TIMERS)
        return wait

    def _why_open(self, actor: Actor, found: Descriptor, has_ends: bool, reading: bool) -> str | None:
        if found.outside or not has_ends or self._has_unread_descriptors(actor):
            return "its other end is outside the job"
        far_ends = (end for _, _, end in self._job.holders(actor.process.node, found.peer or ""))
        return "data is still on its way" if reading and any(end.unsent for end in (found, *far_ends)) else None

    def _add_far_ends(self, actor: Actor, wait: Wait, ends: list[tuple[Process, int]]) -> None:
        own_side, wait.possible_releasers = wait.possible_releasers, ()
        for process, number in ends:
            self._releasers.fill(wait, actor, process, use(number))
        self._releasers.add_latecomers(wait, actor, (process for process, _ in ends))
        able: dict[Node, None] = dict.fromkeys(wait.possible_releasers)
        # Closing the last copy of the other end also wakes it, and a process does that just by ending.
        if all(process is not actor.process for process, _ in ends):
            able |= dict.fromkeys(self._job.main(process) for process, _ in ends)
        elsewhere = {self._job.main(process) for process, _ in ends if process is not actor.process}
        wait.owners = [each for each in able if each in elsewhere]
        wait.possible_releasers = [each for each in dict.fromkeys([*able, *own_side]) if each not in elsewhere]

    def _with_holders(self, actor: Actor, wait: Wait, channel: str | None) -> Wait:
        mains, told = [], actor.thread.subject(LockFile)
        for process in self._job.neighbours(actor.process):
            if told and process.pid not in told.opened_by:
                continue
            mains += [self._job.main(process)] if told and told.soft else []
            for number, found in (process.descriptors or {}).items():
                if found.locked and channel in (None, found.channel):
                    mains.append(self._job.main(process))
                    self._releasers.fill(wait, None, process, WAKE if found.record_lock else use(number))
        wait.owners, wait.possible_releasers = list(dict.fromkeys([*mains, *wait.possible_releasers])), ()
        return wait


def _may_have_unseen_timers(actor: Actor, socket: Descriptor) -> bool:
    """Return whether TCP, or a time-out that was set when the call began, could end a wait on this socket."""
    return socket.kind == "tcp" or not (actor.thread.subject(Polled) or cpython.CONNECTION.on(actor.thread.stack[:1]))


def _from_stack(actor: Actor) -> Wait | None:
    inside = library_top(actor.thread.stack)
    if any(code.on(inside[:2]) for code in cpython.SOCKETS):
        return Wait("socket", "a socket", may_move_because="its peer may yet answer")
    if not actor.thread.syscall and cpython.CONNECTION.on(inside[:1]):
        return Wait("pipe", "a pipe", may_move_because="its other end is not known")
    return None


def _descriptor(process: Process, fd: int | None) -> Descriptor | None:
    return (process.descriptors or {}).get(fd) if fd is not None else None


def _file_name(actor: Actor) -> str:
    call = actor.thread.syscall
    found = _descriptor(actor.process, call.fds[0]) if call and call.fds else None
    return found.path if found and found.path else "a file"


def _socket_name(found: Descriptor, reading: bool) -> str:
    if found.state == "listen":
        return f"a connection to {found.local}"
    if found.state == "syn-sent":
        return f"{found.remote} to accept a connection"
    return f"{'data from' if reading else 'room to send to'} {found.remote or 'a socket'}"
