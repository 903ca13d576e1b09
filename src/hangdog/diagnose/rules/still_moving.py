"""Finds chains of waits that end at something which could still move: a slow peer, or a wait that is not known."""

from ...libraries import cpython, native, torch_core, users
from ...libraries.torch_data import awaits_work
from ...model.causes import Cause
from .. import motion
from ..job import Actor
from ..proof.waits.channels import UNKNOWN_DESCRIPTOR
from ..wording import inside
from ..wording.names import at, doing, place, thread_name
from .base import Tier
from .context import WaitPath
from .paths import PathEnd, PathRule, only_serves

_IO_FIXES = {
    "socket": "check the server at the other end, and give the connection a time-out and a retry.",
    "file-lock": "no process of this job has the lock: look for another with `lslocks`, and on the file's other hosts.",
    "file": "see what is at that path: a FIFO or a device blocks until its other end is opened or written to.",
    "pipe": "make sure that the other end keeps reading or writing, or closes the pipe when it stops.",
}
_STORAGE_FIX = "check the file system that it reads or writes (`mount`, `dmesg`): the kernel has had no answer from it."
_INHERITED_LOCK_FIX = "unlock with `LOCK_UN` rather than by closing the file, or start the workers outside the lock."
IF_SLOW = "If it is only slow, raise `--stall-after`."
SLEEP_FIX = f"see on that line how long it sleeps, and what for. {IF_SLOW}"
_STRAY_FIX = "have the command redirect the output of what it starts in the background (`>/dev/null 2>&1`)."


def unless_slow(path: WaitPath, cause: Cause) -> Cause:
    """Return `cause`, or `unknown` if the chain's last process was sampled only briefly and is making progress."""
    slow = not path.context.proved and motion.may_only_be_slow(path.job, path.actor.process, cause)
    return "unknown" if slow else cause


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
    found = path.blame(unless_slow(path, "blocked-io"), summary, [why], fix)
    if peers:
        far_end = cpython.since_its_start(_nearest(path, peers).thread.stack)
        found.locations[1:1] = place(path.job, far_end, "the other end is here")
    return PathEnd(tier, found)


def _nearest(path: WaitPath, peers: list[Actor]) -> Actor:
    """Return the thread that is likeliest to be the one at the other end: one in the job's code, and not idle."""
    return min(peers, key=lambda each: (each in path.actors or not users(each.thread.stack), only_serves(path, each)))


def _for_the_outside(path: WaitPath) -> str:
    """Return advice for a blocked descriptor with no known peer in the job. It names a server only if one is seen."""
    wait, thread = path.wait, path.actor.thread
    if thread.state == "D":
        return _STORAGE_FIX
    if wait.resource == "listener":
        return "find what should connect to it, and see whether that has started and has the same address."
    if wait.kind == "socket" and path.job.evidence.has_kernel_state and not _has_an_outside_peer(path):
        see = f"see with `ss -p` what is at the other end of the sockets of process {path.actor.process.pid}"
        return path.context.next_step(f"{see}: it may be a part of this job.")
    return _IO_FIXES[wait.kind]


def _has_an_outside_peer(path: WaitPath) -> bool:
    """Return whether a thread's socket, or else any of its process's, leads to something that is not in the job."""
    job, process, call = path.job, path.actor.process, path.actor.thread.syscall
    own = process.descriptors or {}
    sockets = [own[fd] for fd in (call and call.fds) or own if fd in own and own[fd].kind in ("tcp", "unix")]
    ours = {each.local for other in job.now.processes for each in (other.descriptors or {}).values() if each.local}
    connected = (each for each in sockets if each.state != "listen" and each.remote not in ours)
    return any(not job.holders(process.node, each.peer or "") for each in connected)


def _far_side(path: WaitPath, peers: list[Actor]) -> tuple[str, str]:
    """Return a sentence on who is at the other end of a blocked descriptor, and the fix that follows."""
    job, wait, process = path.job, path.wait, path.actor.process
    if not peers:
        return wait.may_move_because or "nobody is left at the other end", _for_the_outside(path)
    peer = _nearest(path, peers)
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


def _sleeps_inside_a_call(path: WaitPath) -> bool:
    """Return whether a sleep is a library's own, as between two tries, and not one that the user's line asks for."""
    return bool(path.actor.thread.callee or inside.packages(path.actor))


def _known_channel(path: WaitPath) -> tuple[str, str] | None:
    """Return what a library's native call waits for, with the advice, if the call is known to block on that alone."""
    callee = path.actor.thread.callee
    frames = (*filter(None, [callee]), *path.stack[:1]) if path.wait.kind in ("unknown", "sleep") else ()
    return next((known for code, known in native.BLOCKING_CALLS.items() if code.on(frames)), None)


@PathRule
def not_understood(path: WaitPath) -> PathEnd | None:
    wait = path.wait
    if path.context.may_await_gpu(path.actor) or only_serves(path, path.actor):
        return None
    does = doing(wait) if path.actor.thread.state or wait.kind != "unknown" else "was last seen"
    summary = f"{path.who} {does}{at(path.stack)}{inside.within(path.actor)}, and nothing shows what keeps it there"
    fix = inside.next_step(path.actor)
    if wait.kind == "sleep" and users(path.stack) and not _sleeps_inside_a_call(path):
        fix = SLEEP_FIX
    if wait.kind in ("lock", "signal", "semaphore"):
        summary = f"{path.who} {doing(wait)}{at(path.stack)}, and nothing shows who should release it"
        fix = "find the thread or process that should release it among the report's stacks, and see what keeps that."
    evidence = ["nothing in the job can wake it" if path.stuck else "no fault was seen that would explain it"]
    if (known := _known_channel(path)) and not motion.is_brief(path.job):
        summary = f"{path.who} waits for {known[0]}{at(path.stack)}{inside.within(path.actor)}"
        return PathEnd(Tier.POSITION, path.blame("blocked-io", summary, ["that call has not returned"], known[1]))
    return PathEnd(Tier.POSITION, path.blame("unknown", summary, evidence, path.context.next_step(fix)))
