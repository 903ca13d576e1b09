"""Finds a thread that runs or polls without end, and says in which loop or call, and for what."""

from typing import NamedTuple

from ...libraries import cpython, is_users, library_top, native, users
from ...model.base import Frame, Repetition, Stack
from ...model.processes import Error, Loader
from ...model.report import Location
from ...model.threads import LockFile
from .. import release_sites, work
from ..job import Actor
from ..proof.waits import gil
from ..wording import inside
from ..wording.names import at, distinct, doing, location, place, process_name, short, thread_name
from .base import Tier, blame
from .context import WaitPath
from .faults import accounts_for, death_of
from .paths import PathEnd, PathRule
from .still_moving import IF_SLOW, SLEEP_FIX, unless_slow
from .waiting import LONG_WORK_FIX

_ONE_DUMP_FIX = "one dump cannot tell work from a loop, and two can. Or, {}"
_POLLING_FIX = "if the loop waits or retries for something, check that it can still happen, and give the loop a limit."
_FILE_FIX = "find what should write or remove that file, and whether it uses the same path; give the loop a limit."
_LIBRARY_SLEEP_FIX = f"the sleep is a library's: see in the report's stacks what it waits or retries for. {IF_SLOW}"
_RETRY_FIX = "if it retries after that {}, mend what raises it, and give the retries a limit."
_EMPTY_FIX = (
    "find why `{}` gives nothing: a wrong path, a filter, fewer shards than ranks and workers, or `drop_last` with "
    "less than one batch. Raise an error after a pass that gave no item."
)
_FILTERED_FIX = (
    "see whether its source is empty, or whether a filter or an error handler drops every item: a stream that repeats "
    f"then never ends. {IF_SLOW}"
)
_STALE_FIX = (
    "if no other job holds it, delete the lock file. A lock that the kernel keeps (`fcntl.flock`, `filelock.FileLock`) "
    "ends with its holder."
)


class _Loop(NamedTuple):
    frame: Frame  # a line inside it
    line: int  # of its head
    is_endless: bool  # it is a `while`, or goes over a `cycle`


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
    polling, error = _polling_frame(path), _retried(path)
    if path.wait.kind == "running" and not _was_just_woken(path):
        tier = Tier.LIKELY if users(path.stack) or actor.is_main else Tier.POSSIBLE
        does, (evidence, fix, lines) = f"keeps running{where}{inside.within(actor)}", _for_running(path)
    elif path.wait.kind == "sleep" and polling and (actor.is_main or not path.guesses):
        tier, does, (evidence, fix, lines) = Tier.POSSIBLE, f"is asleep in a loop{where}", _for_polling(path, polling)
    else:
        return None
    if error:
        evidence.append(f"it has caught {error.text}{at(error.stack)}, and goes on")
        fix, lines = _RETRY_FIX.format(error.type), place(job, error.stack, "raised here") + lines
    cause = unless_slow(path, "busy-loop")
    if not (job.evidence.has_clock or job.evidence.overdue) and len(job.evidence.snapshots) < 2:
        tier, cause, fix = Tier.POSITION, "unknown", _ONE_DUMP_FIX.format(path.context.next_step())
    found = path.blame(cause, f"{path.who} {does}, and the job makes no progress", evidence, fix)
    found.locations = distinct([*found.locations[:1], *lines, *found.locations[1:]])
    return PathEnd(tier, found)


def _polling_frame(path: WaitPath) -> Frame | None:
    """Return the line in the loop that a thread sleeps in: a library's `while`, or else the user's innermost line."""
    job, own = path.job, users(path.stack)[:1]
    theirs = [frame for frame in library_top(path.stack) if job.source(frame).while_line] if own else []
    return next((frame for frame in (*theirs, *own) if job.source(frame).loops), None)


def _retried(path: WaitPath) -> Error | None:
    """Return the exception that a thread has caught since the job went quiet, in a function that it is still in."""
    job, functions = path.job, {(frame.file, frame.function) for frame in cpython.since_its_start(path.stack)}
    since = job.now.time - (job.evidence.quiet_s or 0)
    caught = (each for each in reversed(path.actor.process.errors) if each.kind in ("handling", "logged"))
    recent = (each for each in caught if job.evidence.has_clock and each.time > since)
    return next((each for each in recent if any((f.file, f.function) in functions for f in each.stack[-1:])), None)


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
    seen_at = {users(each)[:1] for each in (*actor.thread.visited, earlier.thread.stack if earlier else ())}
    if actor.thread.visited and seen_at == {own[:1]} and (entered := set(inside.packages(actor)[:1]) - {"torch"}):
        fix = f"it has stayed in {entered.pop()}: check that call's input, or run it where it can be killed. {IF_SLOW}"
    if _awaits_an_item(path):
        evidence.append("every sample found it inside one iterator")
        fix = _FILTERED_FIX
    loop = _never_left(path)
    if loop is None or not (loop.is_endless or is_users(loop.frame.file)):
        return evidence, fix, lines
    head = Frame(loop.frame.file, loop.line, loop.frame.function)
    if actor.thread.visited:
        evidence.append(f"every sample found it in the loop at {short(head)}, in `{head.function}`")
        code = dict(job.source(loop.frame).around).get(loop.line, "").strip()
        lines = [Location(head.file, head.line, head.function, code, "it never leaves this loop"), *lines]
    return evidence, _for_a_loop(path, loop) or fix, lines


def _for_a_loop(path: WaitPath, loop: _Loop) -> str | None:
    """Return advice for a loop with no fixed end. A call that holds all the samples may be what does not end."""
    thread, source = path.actor.thread, path.job.source(loop.frame)
    called = thread.stack[: thread.stack.index(loop.frame)] if thread.visited else ()
    stayed = [frame for frame in called if all(frame in each for each in thread.visited)]
    if source.repeats and source.repeats.kind == "restarts":
        is_in_one_item = stayed and (thread.sample is not None or any(is_users(each.file) for each in stayed))
        return None if is_in_one_item else _EMPTY_FIX.format(source.repeats.subject)
    if loop.line != source.while_line:
        return None
    where = _line_name(path, loop.frame, loop.line)
    if stayed:
        either = f"either `{stayed[-1].function}` does not return, or the `while` on {where} keeps calling it"
        return f"{either}: check that call's input first. {IF_SLOW}"
    return f"if this should be quick, see why the `while` on {where} does not end, and bound it. {IF_SLOW}"


def _line_name(path: WaitPath, frame: Frame, line: int) -> str:
    """Return `line 6` for a line in a frame's file, with the file's name unless the report's own line is in it too."""
    is_near = any(own.file == frame.file for own in users(path.stack)[:1])
    return f"line {line}" if is_near else f"line {line} of {frame.file.rpartition('/')[2]}"


def _awaits_an_item(path: WaitPath) -> bool:
    """Return whether a thread's samples differ, yet all lie inside the iterator of a library's data pipeline."""
    thread = path.actor.thread
    shared = set(thread.stack).intersection(*thread.visited)
    own = shared.intersection(users(thread.stack)[:1])
    is_taking = any(path.job.source(frame).text.startswith("for ") for frame in own)
    is_taking = is_taking or any(frame.function == "__iter__" for frame in library_top(thread.stack) if frame in shared)
    return is_taking and len(thread.visited) > 1 and bool(set(inside.packages(path.actor)) - {"torch"})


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
    stacks = [cpython.since_its_start(each) for each in seen]
    found: list[_Loop] = []
    # A sample from outside can be torn, and then it does not lead back to the thread's start.
    for frames in zip(*(each[::-1] for each in stacks if _outermost(each) == _outermost(stacks[0])), strict=False):
        if len({(each.file, each.function) for each in frames}) > 1:
            break
        source = job.source(frames[0])
        around = [first for first, last in source.loops if all(first <= each.line <= last for each in frames)]
        if source.while_line and (source.while_line in around or len(set(frames)) == 1):
            found.append(_Loop(frames[0], source.while_line, True))
        elif around:
            found.append(_Loop(frames[0], around[-1 if source.repeats else 0], bool(source.repeats)))
        if len(set(frames)) > 1:
            break
    # A `while` further out may be the training loop, unless it only feeds another.
    feeding = (each for each in reversed(found) if each.is_endless and job.source(each.frame).repeats)
    return (found[-1] if found[-1].is_endless else next(feeding, found[-1])) if found else None


def _outermost(stack: Stack) -> list[str]:
    return [frame.function for frame in stack[-1:]]


def _for_polling(path: WaitPath, frame: Frame) -> tuple[list[str], str, list[Location]]:
    """Return the evidence, the advice and further lines for a thread that sleeps in the loop around this line."""
    job, source, is_own = path.job, path.job.source(frame), frame in users(path.stack)
    head = source.while_line or source.loops[0][0]
    evidence = [f"the loop starts on {_line_name(path, frame, head)}"]
    if not source.while_line:
        return evidence, _LIBRARY_SLEEP_FIX if library_top(path.stack) else SLEEP_FIX, []
    if source.repeats and source.repeats.kind == "file":
        return [*evidence, f"it polls `{source.repeats.subject}`"], _FILE_FIX, []
    if not is_own:
        return evidence, _LIBRARY_SLEEP_FIX, []
    for other in release_sites.providers(job, path.actor, path.wait)[:1]:
        name, stack, wait = thread_name(job, other), other.thread.stack, path.context.graph.wait_of(other)
        lines = place(job, stack, "the thread that it polls is here") + place(job, other.thread.origin, "started here")
        evidence.append(f"it polls for {name}, which {doing(wait)}{at(stack)}{inside.within(other)}")
        return evidence, f"see what keeps {name}, and give this loop a limit.", lines
    for each in (source.released_at or ())[:1]:
        evidence.append(f"no other thread is in `{each.function}`, which sets what it tests")
        return evidence, _POLLING_FIX, [location(job, Frame(each.file, each.line, each.function), "this would end it")]
    return evidence, _POLLING_FIX, []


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
            evidence = ["its length is 0" if loader and loader.length == 0 else "the loop goes on until it has an item"]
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
    # Only this node's processes were asked, and the file may be on a shared file system.
    if not is_stale or path.guesses or any(each.node != path.actor.process.node for each in job.now.processes):
        return None
    dead = [each for each in job.now.processes if each.exit and each.exit.code]
    summary = f"{path.who} polls for a lock file{at(path.stack)} that nobody in the job seems to hold"
    evidence = [why, "such a file stays when its holder is killed"]
    evidence += [f"{process_name(job, each)} {death_of(job, each).what}" for each in dead[-1:]]
    found = path.blame("orphaned-lock", summary, evidence, _STALE_FIX)
    explains = accounts_for(job, dead[-1]) if dead else ()
    return PathEnd(Tier.FAULT if told else Tier.LIKELY, found, explains=explains)


def _may_hold_it(path: WaitPath) -> list[Actor]:
    """Return the job's other threads that run its code, or that wait inside a `with` block that names a lock."""
    job, here = path.job, users(path.stack)[:1]
    others = (each for process in job.neighbours(path.actor.process) for each in job.active(process))
    stacks = ((each, users(cpython.since_its_start(each.thread.stack))) for each in others)
    elsewhere = ((each, str([job.source(f).within for f in own])) for each, own in stacks if own and own[:1] != here)
    return [each for each, blocks in elsewhere if each.thread.state != "S" or "lock" in blocks.lower()]
