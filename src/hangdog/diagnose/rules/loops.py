"""Finds a thread that runs or polls without end, and says in which loop or call, and for what."""

from typing import NamedTuple

from ...libraries import cpython, is_users, native, users
from ...model.base import Frame, Repetition
from ...model.processes import Loader
from ...model.report import Location
from ...model.threads import LockFile
from .. import release_sites, work
from ..job import Actor
from ..proof.waits import gil
from ..wording import inside
from ..wording.names import at, distinct, doing, location, place, process_name, short, thread_name
from .base import Tier, blame
from .context import WaitPath
from .faults import accounts_for, death_of, has_died
from .paths import PathEnd, PathRule
from .still_moving import IF_SLOW, SLEEP_FIX, unless_slow
from .waiting import LONG_WORK_FIX

_ONE_DUMP_FIX = "one dump cannot tell work from a loop, and two can. Or, {}"
_POLLING_FIX = "if the loop waits or retries for something, check that it can still happen, and give the loop a limit."
_FILE_FIX = "find what should write or remove that file, and whether it uses the same path; give the loop a limit."
_EMPTY_FIX = (
    "find why `{}` gives nothing: a wrong path, a filter, fewer shards than ranks and workers, or `drop_last` with "
    "less than one batch. Raise an error after a pass that gave no item."
)
_STALE_FIX = (
    "if no other job holds it, delete the lock file. A lock that the kernel keeps (`fcntl.flock`, `filelock.FileLock`) "
    "ends with its holder."
)


class _Loop(NamedTuple):
    frame: Frame  # a line inside it
    line: int  # of its head
    is_while: bool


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
        tier = Tier.LIKELY if users(path.stack) or actor.is_main else Tier.POSSIBLE
        does, (evidence, fix, lines) = f"keeps running{where}{inside.within(actor)}", _for_running(path)
    elif path.wait.kind == "sleep" and loops and (actor.is_main or not path.guesses):
        tier, does, (evidence, fix, lines) = Tier.POSSIBLE, f"is asleep in a loop{where}", _for_polling(path)
        evidence.insert(0, f"the loop starts on line {loops[0][0]}")
    else:
        return None
    cause = unless_slow(path, "busy-loop")
    if not (job.evidence.has_clock or job.evidence.overdue) and len(job.evidence.snapshots) < 2:
        tier, cause, fix = Tier.POSITION, "unknown", _ONE_DUMP_FIX.format(path.context.next_step())
    found = path.blame(cause, f"{path.who} {does}, and the job makes no progress", evidence, fix)
    found.locations = distinct([*found.locations[:1], *lines, *found.locations[1:]])
    return PathEnd(tier, found)


def _was_just_woken(path: WaitPath) -> bool:
    """Return whether a chain of waits ends at a library's thread that slept in the last snapshot, as a server does."""
    earlier = path.job.earlier(path.actor)
    is_aside = len(path.actors) > 1 and not path.actor.is_main and not any(is_users(f.file) for f in path.stack)
    return is_aside and earlier is not None and earlier.thread.state == "S"


def _for_running(path: WaitPath) -> tuple[list[str], str, list[Location]]:
    """Return the evidence, the advice and further lines for a running thread. A loop is named only if it is seen."""
    job, actor, own = path.job, path.actor, users(path.stack)
    evidence, earlier = ["it is using the CPU"], job.earlier(actor)
    lines = place(job, earlier.thread.stack) if earlier else []
    if actor.process.probe == "silent" or actor.thread.in_one_call or native.lapack_routine(actor.thread.native_stack):
        if actor.process.probe == "silent" and not gil.holder(job, actor.process):
            evidence.append("no other thread there answers, as when a native call holds the GIL")
        if len(set(actor.thread.visited)) < 2:
            return evidence, _for_one_call(path), lines
    if own and len(own) > 1 and own.count(own[1]) > 1:
        fix = f"if this should be quick, see why `{own[1].function}` keeps calling itself, and bound that. {IF_SLOW}"
        return evidence, fix, lines
    fix = path.context.next_step(f"`py-spy top --pid {actor.process.pid}` shows where its time goes. {IF_SLOW}")
    if loop := _never_left(path):
        head, source = Frame(loop.frame.file, loop.line, loop.frame.function), job.source(loop.frame)
        if actor.thread.visited:
            evidence.append(f"every sample found it in the loop at {short(head)}, in `{head.function}`")
            lines = [_head(path, loop), *lines]
        if loop.is_while and source.repeats and source.repeats.kind == "restarts":
            evidence.append(f"that loop begins `{source.repeats.subject}` anew each time, and has handed on no item")
            fix = _EMPTY_FIX.format(source.repeats.subject)
        elif loop.is_while:
            where = f"on line {loop.line}" + (
                "" if own and own[0].file == head.file else f" of {short(head).partition(':')[0]}"
            )
            fix = f"if this should be quick, see why the `while` {where} does not end, and bound it. {IF_SLOW}"
    return evidence, fix, lines


def _head(path: WaitPath, loop: _Loop) -> Location:
    around = dict(path.job.source(loop.frame).around)
    found = location(path.job, Frame(loop.frame.file, loop.line, loop.frame.function), "it never leaves this loop")
    return Location(found.file, found.line, found.function, found.code or around.get(loop.line, "").strip(), found.note)


def _for_one_call(path: WaitPath) -> str:
    thread = path.actor.thread
    if native.lapack_routine(thread.native_stack):
        return f"{native.LAPACK_FIX} {IF_SLOW}"
    if path.stack and native.matches_a_pattern((*thread.inside, path.stack[0]), path.job.source(path.stack[0]).text):
        return native.REGEX_FIX
    more = path.context.next_step(f"`py-spy dump --native --pid {path.actor.process.pid}` shows the native code.")
    if not path.stack:
        return f"{more} {IF_SLOW}"
    which = "" if thread.sample is None else f", which comes from sample {thread.sample}"
    more = "" if thread.native_stack else f" Beyond that, {more}"
    return f"that one call does not return: if it should be quick, check its input{which}.{more} {IF_SLOW}"


def _never_left(path: WaitPath) -> _Loop | None:
    """Return the innermost loop that holds all the lines at which a thread was seen, or a `while` around that loop."""
    job, thread, earlier = path.job, path.actor.thread, path.job.earlier(path.actor)
    seen = (thread.stack, earlier.thread.stack if earlier else (), *thread.visited)
    inward = [each[::-1] for each in seen if each and each[-1].function == thread.stack[-1].function]
    found: list[_Loop] = []
    for frames in zip(*inward, strict=False) if thread.stack else ():
        if len({(each.file, each.function) for each in frames}) > 1:
            break
        source = job.source(frames[0])
        around = [first for first, last in source.loops if all(first <= each.line <= last for each in frames)]
        if source.while_line in around or (source.while_line and not source.loops):
            found.append(_Loop(frames[0], source.while_line or 0, True))
        elif around and frames[0] in cpython.since_its_start(thread.stack):
            found.append(_Loop(frames[0], around[0], False))
        if len(set(frames)) > 1:
            break
    # A `while` further out may be the training loop, unless it only feeds another.
    feeding = (each for each in reversed(found) if each.is_while and job.source(each.frame).repeats)
    own = [each for each in found if each.frame in cpython.since_its_start(thread.stack)]
    return (own[-1] if own[-1].is_while else next(feeding, own[-1])) if own else None


def _for_polling(path: WaitPath) -> tuple[list[str], str, list[Location]]:
    """Return the evidence, the advice and further lines for a thread that sleeps in a loop."""
    job, graph, source = path.job, path.context.graph, path.job.source(users(path.stack)[0])
    if not source.while_line:
        return [], SLEEP_FIX, []
    if source.repeats and source.repeats.kind == "file":
        return [f"it polls `{source.repeats.subject}`"], _FILE_FIX, []
    for other in release_sites.providers(job, path.actor, path.wait)[:1]:
        name, stack = thread_name(job, other), other.thread.stack
        lines = place(job, stack, "the thread that it polls is here") + place(job, other.thread.origin, "started here")
        told = f"it polls for {name}, which {doing(graph.wait_of(other))}{at(stack)}{inside.within(other)}"
        return [told], f"see what keeps {name}, and give this loop a limit.", lines
    releases = (source.released_at or ())[:1]
    lines = [location(job, Frame(each.file, each.line, each.function), "this would end the loop") for each in releases]
    return (
        [f"no other thread is in `{each.function}`, which sets what it tests" for each in releases],
        _POLLING_FIX,
        lines,
    )


@PathRule
def empty_source(path: WaitPath) -> PathEnd | None:
    """Find a loop that begins an iterable anew for ever, where that iterable is seen to be empty."""
    job, process = path.job, path.actor.process
    for frame in cpython.since_its_start(path.stack):
        if not (repeats := job.source(frame).repeats) or repeats.kind != "restarts":
            continue
        loader = next((each for each in _loaders_of(path, frame) if _gives_nothing(path, each)), None)
        shape = path.actor.thread.operands.get(repeats.subject, "") if frame in users(path.stack)[:1] else ""
        if loader or shape.startswith("empty"):
            why = "that DataLoader gives no batch" if loader else f"it is an {shape}"
            summary = f"{path.who} goes over `{repeats.subject}` again and again at {short(frame)}, but {why}"
            evidence = [
                "its length is 0"
                if loader and loader.length == 0
                else "the loop gives control back only when it has an item"
            ]
            lines = [location(job, frame), *(place(job, loader.created, "made here") if loader else ())]
            fix = _EMPTY_FIX.format(repeats.subject)
            return PathEnd(Tier.FAULT, blame(job, "busy-loop", summary, [process], lines + path.here(2), evidence, fix))
    return None


def _loaders_of(path: WaitPath, frame: Frame) -> list[Loader]:
    """Return the DataLoader that was begun last, if the function of this frame iterates it."""
    progress = path.actor.process.progress
    latest = progress.loaders[-1:] if progress else ()
    return [each for each in latest if any((f.file, f.function) == (frame.file, frame.function) for f in each.iterated)]


def _gives_nothing(path: WaitPath, loader: Loader) -> bool:
    """Return whether a loader is empty, by its length, or as its workers are replaced again with no batch served."""
    if loader.length is not None or loader.served:
        return loader.length == 0
    before = {each.pid for snapshot in path.job.evidence.snapshots[-2:-1] for each in snapshot.processes}
    children = path.job.children(path.actor.process)
    return bool(before and loader.workers) and any(each.exit and each.pid not in before for each in children)


@PathRule
def stale_lock_file(path: WaitPath) -> PathEnd | None:
    """Find a thread that polls for a lock which is only a file's existence, and that nobody in the job holds."""
    job, told = path.job, path.actor.thread.subject(LockFile)
    if told:
        is_stale, why = told.soft and not told.opened_by, "no process of the job has that file open, as a holder would"
    else:
        repeats = next((job.source(frame).repeats for frame in users(path.stack)[:1]), None) or Repetition("file")
        is_stale = path.wait.kind == "sleep" and repeats.kind == "lock file" and not any(_may_hold_it(path))
        why = "no other thread of the job is at work, or in a `with` block"
    if not is_stale or path.guesses:
        return None
    dead = [
        each for each in job.now.processes if each.exit and each.exit.code and (has_died(each.exit) or each.exit.asked)
    ]
    summary = f"{path.who} polls for a lock file{at(path.stack)} that nobody in the job seems to hold"
    evidence = [why, "such a file stays when its holder is killed"]
    evidence += [f"{process_name(job, each)} {death_of(job, each).what}" for each in dead[-1:]]
    explains = accounts_for(job, dead[-1]) if dead else ()
    return PathEnd(
        Tier.FAULT if told else Tier.LIKELY,
        path.blame("orphaned-lock", summary, evidence, _STALE_FIX),
        explains=explains,
    )


def _may_hold_it(path: WaitPath) -> list[Actor]:
    """Return the job's other threads that run its code, or that wait inside a `with` block that names a lock."""
    job, here = path.job, users(path.stack)[:1]
    others = (each for process in job.neighbours(path.actor.process) for each in job.active(process))
    stacks = ((each, users(cpython.since_its_start(each.thread.stack))) for each in others)
    return [
        each
        for each, own in stacks
        if own
        and own[:1] != here
        and (each.thread.state != "S" or "lock" in str([job.source(f).within for f in own]).lower())
    ]
