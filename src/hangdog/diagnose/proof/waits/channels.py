"""Waits on descriptors: pipes, sockets, files, file locks and standard input."""

import re

from ....libraries import library_top
from ....model.processes import Descriptor, Process
from ....model.threads import Polled
from ...frames import find
from ...job import Actor, JobIndex
from ..graph import Node, Wait
from ..releasers import able, subject

_PROMPTS = ("pdb.py", "bdb.py", "code.py", "getpass.py", "click/termui.py", "wandb/sdk/lib/apikey.py")
_LOCK_POLLERS = re.compile(r"torch/utils/file_baton\.py$|(^|/)(filelock|fasteners|portalocker)/")
_SOCKET_CODE = ("socket.py", "ssl.py")


def read(job: JobIndex, actor: Actor) -> Wait | None:
    thread, call = actor.thread, actor.thread.syscall
    inside = library_top(thread.stack)
    if any(_LOCK_POLLERS.search(frame.file) for frame in inside):
        holders = [] if find(inside, "file_baton.py") else _lock_holders(job, actor, None)
        return Wait(
            "file-lock", "a lock file", holders, may_move_because="it keeps trying a file that anyone could free"
        )
    if thread.state == "R":
        return None
    if _is_prompting(job, actor):
        return Wait("input", "standard input", may_move_because="someone could answer")
    if thread.state == "D" or (call and call.kind == "open"):
        return Wait("file", _file_name(actor), may_move_because="the file system or device may yet answer")
    if polled := subject(thread, Polled):
        ends = [(fd, True) for fd in polled.reads] + [(fd, False) for fd in polled.writes]
        wait = _any_of([_on(job, actor, fd, reading) for fd, reading in ends]) if call and call.kind == "poll" else None
        if wait and thread.tasks and len(ends) == 1:  # an event loop with nothing but its own socket to wake it
            wait.what = "its tasks"
        return wait
    if call and call.kind == "lock":
        found = _descriptor(actor.process, call.fds[0] if call.fds else None)
        holders = _lock_holders(job, actor, found.channel) if found else []
        outside = None if holders else "its holder is not part of the job"
        return Wait("file-lock", f"a lock on {_file_name(actor)}", holders, may_move_because=outside)
    if call and call.kind in ("read", "write", "accept", "connect"):
        return _on(job, actor, call.fds[0] if call.fds else None, call.kind != "write")
    if any(find(inside[:2], file) for file in _SOCKET_CODE):
        return Wait("socket", "a socket", may_move_because="its peer may yet answer")
    if not call and find(inside[:1], "multiprocessing/connection.py"):
        return Wait("pipe", "a pipe", may_move_because="its other end is not known")
    return None


def _descriptor(process: Process, fd: int | None) -> Descriptor | None:
    return (process.descriptors or {}).get(fd) if fd is not None else None


def _file_name(actor: Actor) -> str:
    call = actor.thread.syscall
    found = _descriptor(actor.process, call.fds[0]) if call and call.fds else None
    return found.path if found and found.path else "a file"


def _is_prompting(job: JobIndex, actor: Actor) -> bool:
    stack, call = actor.thread.stack, actor.thread.syscall
    if call and call.kind not in ("read", "poll"):
        return False
    if call and call.fds:
        found = _descriptor(actor.process, call.fds[0])
        return bool(found and (found.kind == "terminal" or (call.fds[0] == 0 and found.outside)))
    asks = bool(stack) and re.search(r"\b(input|breakpoint)\(|sys\.stdin", job.source(stack[0]).text) is not None
    return asks or any(find(stack[:3], file) for file in _PROMPTS)


def _on(job: JobIndex, actor: Actor, fd: int | None, reading: bool) -> Wait:
    found = _descriptor(actor.process, fd)
    if found is None or found.kind == "other":
        return Wait("file", "a descriptor", may_move_because="its other end is not known")
    if found.kind in ("file", "fifo", "terminal"):
        users = [p for p, _, d in job.holders(actor.process.node, found.channel) if p is not actor.process]
        return Wait(
            "file",
            found.path or "the terminal",
            possible_releasers=[job.main(p) for p in users],
            may_move_because="it is outside the job",
        )
    if found.kind == "pipe":
        wait = Wait("pipe", "data from a pipe" if reading else "room in a pipe")
        holders = job.holders(actor.process.node, found.channel)
        ends = [(process, number) for process, number, end in holders if (end.writes if reading else end.reads)]
    else:
        wait = Wait("socket", _socket_name(found, reading))
        ends = [(process, number) for process, number, _ in job.holders(actor.process.node, found.peer or "")]
    wait.resource = "listener" if found.state == "listen" else None if reading else "room"
    if found.outside or not ends or any(p.descriptors is None for p in job.neighbours(actor.process)):
        wait.may_move_because = "its other end is outside the job"
    elif found.unsent and reading:
        wait.may_move_because = "data is still on its way"
    _add_releasers(job, actor, wait, ends)
    return wait


def _socket_name(found: Descriptor, reading: bool) -> str:
    if found.state == "listen":
        return f"a connection to {found.local}"
    if found.state == "syn-sent":
        return f"{found.remote} to accept a connection"
    return f"{'data from' if reading else 'room to send to'} {found.remote or 'a socket'}"


def _add_releasers(job: JobIndex, actor: Actor, wait: Wait, ends: list[tuple[Process, int]]) -> None:
    # Closing the last copy of the other end also wakes it, and a process does that just by ending.
    can_close = all(process is not actor.process for process, _ in ends)
    owners: dict[Node, None] = {}
    others: dict[Node, None] = {}
    for process, number in ends:
        found, assumption = able(job, process, lambda reach: reach.raw_io or number in reach.fds)  # noqa: B023
        wait.assumption = wait.assumption or assumption
        for each in found + [job.main(process)] * can_close:
            if each is not actor:
                (owners if each.is_main and process is not actor.process else others)[each] = None
    wait.owners, wait.possible_releasers = list(owners), list(others)


def _any_of(waits: list[Wait]) -> Wait | None:
    if not waits:
        return None
    return Wait(
        waits[-1].kind,
        waits[-1].what,
        [node for wait in waits for node in wait.owners],
        [node for wait in waits for node in wait.possible_releasers],
        may_move_because=next((wait.may_move_because for wait in waits if wait.may_move_because), None),
        resource=waits[-1].resource,
        assumption=next((wait.assumption for wait in waits if wait.assumption), None),
    )


def _lock_holders(job: JobIndex, actor: Actor, channel: str | None) -> list[Actor]:
    holders: dict[Actor, None] = {}
    for process in job.neighbours(actor.process):
        for number, found in (process.descriptors or {}).items():
            if found.locked and channel in (None, found.channel):
                threads, _ = able(job, process, lambda reach: reach.raw_io or number in reach.fds)  # noqa: B023
                holders |= dict.fromkeys([job.main(process), *threads])
    return list(holders)
