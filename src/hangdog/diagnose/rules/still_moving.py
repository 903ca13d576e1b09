"""Places where the chain ends in something that could still move: a prompt, a slow peer, a loop, a stopped process."""

from collections.abc import Iterator

from ...libraries import cpython, is_users, torch_core, users
from ...libraries.torch_data import awaits_work
from ...model.base import Stack
from ...model.causes import Cause
from ...model.events import Prompt
from .. import motion, work
from ..job import Actor
from ..wording.names import at, doing, place, process_name, thread_name
from .base import Candidate, Tier, from_events
from .context import RuleContext, WaitPath
from .paths import PathEnd, PathRule, candidate_at, only_serves

_IO_FIXES = {
    "socket": "give the connection a time-out and retry, and check the server at the other end.",
    "file-lock": "find the lock's holder with `lslocks`, and take the lock with a time-out.",
    "file": "check the file system or whatever is at the other end of that path (`dmesg`, `mount`, `fuser`).",
    "pipe": "make sure that the other end keeps reading or writing, or closes the pipe when it stops.",
}
_INHERITED_LOCK_FIX = "unlock with `LOCK_UN` rather than by closing the file, or start the workers outside the lock."
_STRAY_FIX = "have the command redirect the output of what it starts in the background (`>/dev/null 2>&1`)."


def _unless_slow(path: WaitPath, cause: Cause) -> Cause:
    """The cause, or `unknown` where a brief look shows work that gets on."""
    slow = not path.context.proved and motion.may_only_be_slow(path.job, path.actor.process, cause)
    return "unknown" if slow else cause


@PathRule
def suspended(path: WaitPath) -> PathEnd | None:
    if path.wait.kind != "stopped":
        return None
    process = path.actor.process
    summary = f"{process_name(path.job, process)} is suspended"
    fix = f"resume it with `kill -CONT {process.pid}`, then find what stopped it: Ctrl-Z, a profiler or a debugger."
    why = "its state is T: a signal or a debugger has stopped it"
    return PathEnd(Tier.DEAD_END, path.blame("process-stopped", summary, [why], fix))


def _prompt_words(who: str, stack: Stack, debugger: bool) -> tuple[str, str]:
    """The summary and the fix for a question that nobody answers."""
    summary = f"{who} waits for an answer {'in a debugger' if debugger else 'to a prompt'}{at(stack)}"
    ahead = "give the answer ahead, by a flag or a variable, or run with `< /dev/null` to fail at once."
    return summary, cpython.BREAKPOINT_FIX if debugger else ahead


@PathRule
def prompt(path: WaitPath) -> PathEnd | None:
    if path.wait.kind != "input":
        return None
    summary, fix = _prompt_words(path.who, path.stack, any(code.on(path.stack) for code in cpython.DEBUGGERS))
    return PathEnd(Tier.FAULT, path.blame("awaiting-input", summary, ["it is reading standard input"], fix))


def at_work(context: RuleContext) -> Iterator[Candidate]:
    """Work that takes so long that the others' time-out is near, or has passed. Otherwise it is not reported at all."""
    working = work.awaited(context.job, context.graph)
    for paths in context.paths.values() if working else ():
        for path in [each for each in paths if each.actor in working][:1]:
            summary = f"{path.who} is at work{at(path.stack)}, and takes no step meanwhile"
            fix = "do this work before the job or on every rank, or raise `timeout=` in `init_process_group`."
            found = path.blame("unknown", summary, [work.SIGNS[working[path.actor].sign]], fix)
            yield candidate_at(path, PathEnd(Tier.LIKELY, found))


def _loop(path: WaitPath, tier: Tier, summary: str, evidence: list[str | None], fix: str) -> PathEnd:
    """A busy loop, or only a position where the thread was seen once and nobody has timed the quiet."""
    job = path.job
    if not (job.evidence.has_clock or job.evidence.overdue) and len(job.evidence.snapshots) < 2:
        fix = "one dump cannot tell work from a loop: take another, or run `hangdog attach PID`."
        return PathEnd(Tier.POSITION, path.blame("unknown", summary, evidence, fix))
    return PathEnd(tier, path.blame(_unless_slow(path, "busy-loop"), summary, evidence, fix))


def _was_just_woken(path: WaitPath) -> bool:
    """Whether it is a library's thread beside the root, which slept in the look before: a server at a request."""
    earlier = path.job.earlier(path.actor)
    is_aside = len(path.actors) > 1 and not path.actor.is_main and not any(is_users(f.file) for f in path.stack)
    return is_aside and earlier is not None and earlier.thread.state == "S"


@PathRule
def running(path: WaitPath) -> PathEnd | None:
    job, actor = path.job, path.actor
    if path.wait.kind != "running" or path.context.may_await_gpu(actor) or _was_just_woken(path):
        return None
    summary = f"{path.who} keeps running{at(path.stack)}, and the job makes no progress"
    mute = "it holds the GIL, so no other Python thread can run" if actor.process.probe == "silent" else None
    fix = (
        "if this should be quick, look for a loop or a retry that never ends, and bound it. If it is only slow, "
        "raise `--stall-after`."
    )
    tier = Tier.LIKELY if users(path.stack) or actor.is_main else Tier.POSSIBLE
    end = _loop(path, tier, summary, ["it is using the CPU", mute], fix)
    if earlier := job.earlier(actor):
        end.finding.locations[1:1] = place(job, earlier.thread.stack)
    return end


@PathRule
def polling(path: WaitPath) -> PathEnd | None:
    """A sleep inside a loop of the user's."""
    frame = next(iter(users(path.stack)), None) if path.wait.kind == "sleep" else None
    loops = path.job.source(frame).loops if frame else ()
    if not loops or (path.guesses and not path.actor.is_main) or path.context.may_await_gpu(path.actor):
        return None
    summary = f"{path.who} is asleep in a loop{at(path.stack)}, and the job makes no progress"
    fix = "if the loop waits or retries for something, check that it can still happen, and give the loop a limit."
    return _loop(path, Tier.POSSIBLE, summary, [f"the loop starts on line {loops[0][0]}"], fix)


@PathRule
def blocked_call(path: WaitPath) -> PathEnd | None:
    """A read, a write or a file lock. Where its other end is in the job, what that is doing usually says more."""
    wait = path.wait
    if wait.kind not in _IO_FIXES or torch_core.BUILD_LOCK.on(path.stack):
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
    """Who is at the other end of a wait on a descriptor, and the fix that follows from that."""
    job, wait, process = path.job, path.wait, path.actor.process
    if not peers:
        return wait.may_move_because or "nobody is left at the other end", _IO_FIXES[wait.kind]
    peer = next((each for each in peers if each not in path.actors and users(each.thread.stack)), peers[0])
    name = thread_name(job, peer)
    if wait.kind == "file-lock" and job.parent(peer.process) is process and awaits_work(peer.thread.stack):
        return f"{name} is idle, and has had the lock since it was forked", _INHERITED_LOCK_FIX
    if wait.kind == "file-lock":
        return f"{name} has the lock", "release the lock sooner there, or take it here with a time-out."
    ended = [each for each in job.children(process) if each.exit]
    is_stray = peer.process is not process and job.parent(peer.process) is None
    if wait.kind == "pipe" and cpython.SUBPROCESS.on(path.stack) and ended and is_stray:
        return f"the command has ended, and {name}, which it left running, still has its output open", _STRAY_FIX
    return f"at the other end is {name}", _IO_FIXES[wait.kind]


@PathRule
def not_understood(path: WaitPath) -> PathEnd | None:
    wait, pid = path.wait, path.actor.process.pid
    if path.context.may_await_gpu(path.actor) or only_serves(path, path.actor):
        return None
    summary = f"{path.who} {doing(wait)}{at(path.stack)}, for a reason that the evidence does not show"
    fix = f"collect its native stack with `py-spy dump --native --pid {pid}`, and those of its children."
    if wait.kind in ("lock", "signal", "semaphore"):
        summary = f"{path.who} {doing(wait)}{at(path.stack)}, and nothing shows who should release it"
        fix = "find the thread or process that should release it among the report's stacks, and see what keeps that."
    evidence = ["nothing in the job can wake it" if path.stuck else "no fault was seen that would explain it"]
    return PathEnd(Tier.POSITION, path.blame("unknown", summary, evidence, path.context.next_step(fix)))


def printed_prompt(context: RuleContext) -> Iterator[Candidate]:
    """A question that no step follows."""
    for asked in context.events(Prompt)[-1:]:
        who = "the job" if asked.rank is None else f"rank {asked.rank}"
        summary, fix = _prompt_words(who, asked.stack, asked.debugger)
        found = from_events("awaiting-input", summary, [asked], ["no step follows its prompt"], fix, [asked.rank])
        found.locations = place(context.job, asked.stack)
        yield Candidate(Tier.FAILURE, found)
