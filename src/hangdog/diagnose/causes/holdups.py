"""Places where the chain ends in something that could still move: a prompt, a slow peer, a loop, a stopped process."""

from ...libraries import users
from ...model.report import Location
from ...model.units import duration
from ..frames import find
from ..job import Actor
from ..names import at, location, place, process_name, thread_name
from .base import blame
from .reading import CERTAIN, FAIR, NOTHING, STRONG, WEAK, Reading, Trail

BREAKPOINT_FIX = "remove the breakpoint; `PYTHONBREAKPOINT=0` turns off `breakpoint()` for a whole job."
PROMPT_FIX = "give the answer ahead, by a flag or a variable, or run with `< /dev/null` to fail at once."


def innermost(trail: Trail) -> Location:
    return location(trail.job, trail.actor.thread.stack[0])


def read(trail: Trail) -> Reading:
    readers = {"stopped": _stopped, "input": _input, "running": _running, "sleep": _sleeping, "file-lock": _file_lock}
    readers |= dict.fromkeys(("pipe", "socket", "file"), _io)
    return readers.get(trail.wait.kind, _unknown)(trail) or _unknown(trail)


def _here(trail: Trail) -> list[Location]:
    thread = trail.actor.thread
    return [each for stack in (*thread.tasks, thread.stack) for each in place(trail.job, stack, depth=2)]


def _stopped(trail: Trail) -> Reading:
    process = trail.actor.process
    summary = f"{process_name(trail.job, process)} is suspended"
    evidence = ["its state is T: a signal or a debugger has stopped it"]
    fix = f"resume it with `kill -CONT {process.pid}`, then find what stopped it: Ctrl-Z, a profiler or a debugger."
    return Reading(CERTAIN, blame(trail.job, "process-stopped", summary, [process], _here(trail), evidence, fix))


def _input(trail: Trail) -> Reading:
    stack = trail.actor.thread.stack
    debugger = find(stack, "pdb.py") or find(stack, "bdb.py")
    summary = f"{trail.who} is {'in a debugger' if debugger else 'at a prompt'}{at(stack)}, waiting for an answer"
    fix = BREAKPOINT_FIX if debugger else PROMPT_FIX
    evidence = ["it is reading standard input"]
    return Reading(
        STRONG, blame(trail.job, "awaiting-input", summary, [trail.actor.process], _here(trail), evidence, fix)
    )


def _running(trail: Trail) -> Reading:
    job, actor = trail.job, trail.actor
    quiet = f" for {duration(job.evidence.quiet_s)}" if job.evidence.quiet_s else ""
    summary = f"{trail.who} keeps running{at(actor.thread.stack)}, and the job has made no progress{quiet}"
    earlier = job.earlier(actor)
    before = place(job, earlier.thread.stack) if earlier else []
    mute = "it holds the GIL, so no other Python thread can run" if actor.process.probe == "silent" else None
    fix = (
        "if this should be quick, look for a loop or a retry that never ends, and bound it. If it is only slow, "
        "raise `--stall-after`."
    )
    locations = _here(trail)[:1] + before + _here(trail)[1:]
    finding = blame(job, "busy-loop", summary, [actor.process], locations, ["it is using the CPU", mute], fix)
    return Reading(FAIR if users(actor.thread.stack) or actor.is_main else WEAK, finding)


def _sleeping(trail: Trail) -> Reading | None:
    job, stack = trail.job, trail.actor.thread.stack
    frame = next(iter(users(stack)), None)
    if frame is None or not job.source(frame).loops or not (trail.actor.is_main or not trail.guesses):
        return None
    summary = f"{trail.who} keeps sleeping in a loop{at(stack)}, and the job has made no progress"
    fix = "if the loop waits or retries for something, check that it can still happen, and give the loop a limit."
    evidence = [f"it is asleep inside the loop that starts on line {job.source(frame).loops[0][0]}"]
    return Reading(WEAK, blame(job, "busy-loop", summary, [trail.actor.process], _here(trail), evidence, fix))


def _file_lock(trail: Trail) -> Reading | None:
    job, stack, process = trail.job, trail.actor.thread.stack, trail.actor.process
    if not find(stack, "torch/utils/file_baton.py"):
        return _io(trail)
    if any(
        child.name.startswith("ninja")
        for each in job.neighbours(process)
        for child in job.children(each)
        if not child.exit
    ):
        return None
    summary = (
        f"{trail.who} waits for the `lock` file of an extension's build folder, and nothing in the job is building"
    )
    fix = (
        "if no other job is building it, delete `lock` in the build folder (by default under "
        "~/.cache/torch_extensions)."
    )
    evidence = ["torch polls for that file to go, and a build that was killed leaves it behind"]
    return Reading(
        STRONG, blame(job, "orphaned-lock", summary, [process], _here(trail), evidence, fix), "a build that is gone"
    )


def _io(trail: Trail) -> Reading | None:
    job, wait, actor = trail.job, trail.wait, trail.actor
    peers = [each for each in (*wait.owners, *wait.possible_releasers) if isinstance(each, Actor)]
    summary = f"{trail.who} waits for {wait.what}{at(actor.thread.stack)}"
    far_side = peers and (thread_name(job, peers[0]) if len(peers) == 1 else process_name(job, peers[0].process))
    evidence = [
        f"at the other end is {far_side}" if peers else wait.may_move_because or "nobody is left at the other end"
    ]
    fix = {
        "socket": "give the connection a time-out and retry, and check the server at the other end.",
        "file-lock": "find the lock's holder with `lslocks`, and take the lock with a time-out.",
        "file": "check the file system or whatever is at the other end of that path (`dmesg`, `mount`, `fuser`).",
    }.get(wait.kind, "make sure that the other end keeps reading or writing, or closes the pipe when it stops.")
    finding = blame(job, "blocked-io", summary, [actor.process], _here(trail), evidence, fix)
    # Where the other end is in the job, what it is doing there says more, unless it is merely serving.
    if wait.what.startswith("a connection to") or (not users(actor.thread.stack) and len(trail.actors) > 1 and peers):
        return Reading(NOTHING + 1, finding)
    return Reading(WEAK + 2 if peers else FAIR, finding)


def _unknown(trail: Trail) -> Reading:
    job, wait, actor = trail.job, trail.wait, trail.actor
    doing = f"is {wait.what}" if wait.kind in ("sleep", "unknown") else f"waits for {wait.what}"
    summary = f"{trail.who} {doing}{at(actor.thread.stack)}, for a reason that the evidence does not show"
    pid = actor.process.pid if actor.process.pid > 0 else "PID"
    fix = f"collect its native stack with `py-spy dump --native --pid {pid}`, and those of its children."
    evidence = [f"{trail.who} {doing}", "nothing in the job can wake it" if trail.stuck else None]
    finding = blame(job, "unknown", summary, [actor.process], _here(trail), evidence, fix)
    return Reading(NOTHING + 2 * (not wait.owners), finding)
