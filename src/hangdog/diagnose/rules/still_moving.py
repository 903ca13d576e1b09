"""Finds chains of waits that end at something which could still move: a slow peer, long work or a loop."""

from ...libraries import called_by_user, cpython, is_users, torch_core, users
from ...libraries.torch_data import awaits_work
from ...model.causes import Cause
from .. import motion, work
from ..job import Actor
from ..proof.waits.channels import UNKNOWN_DESCRIPTOR
from ..wording.names import at, doing, place, thread_name
from .base import Tier
from .context import WaitPath
from .paths import PathEnd, PathRule, only_serves
from .waiting import LONG_WORK_FIX

_IO_FIXES = {
    "socket": "check the server at the other end, and give the connection a time-out and a retry.",
    "file-lock": "find the lock's holder with `lslocks`, and take the lock with a time-out.",
    "file": "see what is at that path: a FIFO or a device blocks until its other end is opened or written to.",
    "pipe": "make sure that the other end keeps reading or writing, or closes the pipe when it stops.",
}
_STORAGE_FIX = "check the file system that it reads or writes (`mount`, `dmesg`): the kernel has had no answer from it."
_INHERITED_LOCK_FIX = "unlock with `LOCK_UN` rather than by closing the file, or start the workers outside the lock."
_IF_SLOW = "If it is only slow, raise `--stall-after`."
_SLEEP_FIX = f"see on that line how long it sleeps, and what for. {_IF_SLOW}"
_POLLING_FIX = "if the loop waits or retries for something, check that it can still happen, and give the loop a limit."
_ONE_DUMP_FIX = "one dump cannot tell work from a loop, and two can. Or, {}"
_STRAY_FIX = "have the command redirect the output of what it starts in the background (`>/dev/null 2>&1`)."


def _unless_slow(path: WaitPath, cause: Cause) -> Cause:
    """Return `cause`, or `unknown` if the chain's last process was sampled only briefly and is making progress."""
    slow = not path.context.proved and motion.may_only_be_slow(path.job, path.actor.process, cause)
    return "unknown" if slow else cause


def _was_just_woken(path: WaitPath) -> bool:
    """Return whether a chain of waits ends at a library's thread that slept in the last snapshot, as a server does."""
    earlier = path.job.earlier(path.actor)
    is_aside = len(path.actors) > 1 and not path.actor.is_main and not any(is_users(f.file) for f in path.stack)
    return is_aside and earlier is not None and earlier.thread.state == "S"


@PathRule
def blocked_call(path: WaitPath) -> PathEnd | None:
    """Return a finding if the chain ends in a blocked read, write or file lock. A peer within the job weakens it."""
    wait = path.wait
    if wait.kind not in _IO_FIXES or wait.what == UNKNOWN_DESCRIPTOR or torch_core.BUILD_LOCK.on(path.stack):
        return None
    peers = [each for each in (*wait.owners, *wait.possible_releasers) if isinstance(each, Actor)]
    listens = wait.resource == "listener"
    relays = len(path.actors) > 1 and peers and (path.stack or path.guesses) and not users(path.stack)
    if relays or only_serves(path, path.actor):
        return None
    why, fix = _far_side(path, peers)
    summary = f"{path.who} waits for {wait.what}{at(path.stack)}"
    tier = Tier.POSSIBLE if peers or listens else Tier.LIKELY
    return PathEnd(tier, path.blame(_unless_slow(path, "blocked-io"), summary, [why], fix))


def _far_side(path: WaitPath, peers: list[Actor]) -> tuple[str, str]:
    """Return a sentence on who is at the other end of a blocked descriptor, and the fix that follows."""
    job, wait, process = path.job, path.wait, path.actor.process
    if not peers:
        fix = _STORAGE_FIX if path.actor.thread.state == "D" else _IO_FIXES[wait.kind]
        return wait.may_move_because or "nobody is left at the other end", fix
    peer = min(peers, key=lambda each: (each in path.actors or not users(each.thread.stack), only_serves(path, each)))
    name = thread_name(job, peer)
    if wait.kind == "file-lock" and job.parent(peer.process) is process and awaits_work(peer.thread.stack):
        return f"{name} is idle, and has had the lock since it was forked", _INHERITED_LOCK_FIX
    if wait.kind == "file-lock":
        return f"{name} has the lock", "release the lock sooner there, or take it here with a time-out."
    ended = [each for each in job.children(process) if each.exit]
    is_stray = peer.process is not process and job.parent(peer.process) is None
    if wait.kind == "pipe" and cpython.SUBPROCESS.on(path.stack) and ended and is_stray:
        return f"the command has ended, and {name}, which it left running, still has its output open", _STRAY_FIX
    state = path.context.graph.wait_of(peer)
    fix = f"see why {name} does not {'read' if wait.resource == 'room' else 'answer'}: it is part of this job."
    return f"at the other end is {name}, which {doing(state)}{at(peer.thread.stack)}", fix


@PathRule
def not_understood(path: WaitPath) -> PathEnd | None:
    wait, pid = path.wait, path.actor.process.pid
    if path.context.may_await_gpu(path.actor) or only_serves(path, path.actor):
        return None
    does = doing(wait) if path.actor.thread.state or wait.kind != "unknown" else "was last seen"
    summary = f"{path.who} {does}{at(path.stack)}{_inside(path)}, and nothing shows what keeps it there"
    fix = f"collect its native stack with `py-spy dump --native --pid {pid}`, and those of its children."
    if wait.kind == "sleep" and users(path.stack):
        fix = _SLEEP_FIX
    if wait.kind in ("lock", "signal", "semaphore"):
        summary = f"{path.who} {doing(wait)}{at(path.stack)}, and nothing shows who should release it"
        fix = "find the thread or process that should release it among the report's stacks, and see what keeps that."
    evidence = ["nothing in the job can wake it" if path.stuck else "no fault was seen that would explain it"]
    return PathEnd(Tier.POSITION, path.blame("unknown", summary, evidence, path.context.next_step(fix)))


@PathRule
def no_progress(path: WaitPath) -> PathEnd | None:
    """Return a finding if the chain ends at a thread that is in a long task, uses CPU, or sleeps in a user's loop."""
    job, actor, where = path.job, path.actor, at(path.stack)
    if working := path.context.working.get(actor):
        fix = LONG_WORK_FIX if path.context.waiting else "if this work is meant to take so long, raise `--stall-after`."
        summary = f"{path.who} is at work{where}, and takes no step meanwhile"
        return PathEnd(Tier.LIKELY, path.blame("unknown", summary, [work.SIGNS[working.sign]], fix))
    if path.wait.kind not in ("running", "sleep") or path.context.may_await_gpu(actor):
        return None
    loops = [loop for frame in users(path.stack)[:1] for loop in job.source(frame).loops]
    if path.wait.kind == "running" and not _was_just_woken(path):
        tier, does = Tier.LIKELY if users(path.stack) or actor.is_main else Tier.POSSIBLE, "keeps running"
        mute = "no other thread there answers, as when a native call holds the GIL"
        evidence, fix = ["it is using the CPU", mute if actor.process.probe == "silent" else None], _for_running(path)
        where += _inside(path)
    elif path.wait.kind == "sleep" and loops and (actor.is_main or not path.guesses):
        tier, does = Tier.POSSIBLE, "is asleep in a loop"
        is_open_ended = job.source(users(path.stack)[0]).while_line
        evidence, fix = [f"the loop starts on line {loops[0][0]}"], _POLLING_FIX if is_open_ended else _SLEEP_FIX
    else:
        return None
    cause = _unless_slow(path, "busy-loop")
    if not (job.evidence.has_clock or job.evidence.overdue) and len(job.evidence.snapshots) < 2:
        tier, cause, fix = Tier.POSITION, "unknown", _ONE_DUMP_FIX.format(path.context.next_step())
    found = path.blame(cause, f"{path.who} {does}{where}, and the job makes no progress", evidence, fix)
    if path.wait.kind == "running" and (earlier := job.earlier(actor)):
        found.locations[1:1] = place(job, earlier.thread.stack)
    return PathEnd(tier, found)


def _inside(path: WaitPath) -> str:
    return f", in {call}" if (call := called_by_user(path.stack)) else ""


def _for_running(path: WaitPath) -> str:
    """Return advice for a thread that keeps running. It names a loop only if the source or the stack shows one."""
    own, pid = users(path.stack), path.actor.process.pid
    if path.actor.process.probe == "silent":
        native = path.context.next_step(f"`py-spy dump --native --pid {pid}` shows the native code. {_IF_SLOW}")
        return f"if that call should be quick, check its input. Beyond that, {native}" if path.stack else native
    if own and (line := path.job.source(own[0]).while_line):
        return f"if this should be quick, see why the `while` on line {line} does not end, and bound it. {_IF_SLOW}"
    if own and len(own) > 1 and own.count(own[1]) > 1:
        return f"if this should be quick, see why `{own[1].function}` keeps calling itself, and bound that. {_IF_SLOW}"
    return path.context.next_step(f"`py-spy top --pid {pid}` shows where its time goes. {_IF_SLOW}")
