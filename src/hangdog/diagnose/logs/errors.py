"""Cleans up the exceptions of a log: it unwraps the real one, and marks the one that the job died of."""

from itertools import pairwise

from msgspec.structs import replace

from ...libraries import c10d, is_users, message_of, torch_data
from ...libraries.base import Meaning
from ...model.events import AnyEvent, TaskExit
from ...model.processes import Error, Process


def unwrapped(errors: tuple[Error, ...]) -> tuple[Error, ...]:
    """Return these exceptions with each wrapper, such as a DataLoader's re-raise, replaced by the original error."""
    inner = {}
    for first, second in pairwise(errors):
        if (first.kind, second.kind) == ("uncaught", "loader"):
            inner[id(first)] = replace(second, stack=second.stack + first.stack, kind=first.kind, order=first.order)
    errors = tuple(inner.get(id(error), error) for error in errors)
    # A loader says only that its pin-memory thread has gone.
    own = next((e for e in errors if e.kind == "thread" and torch_data.PIN_MEMORY.on(e.stack)), None)
    told = next((error for error in errors if torch_data.PIN_MEMORY_GONE in error.message), None)
    if not (own and told):
        return errors
    fatal = replace(own, kind="uncaught", stack=own.stack + told.stack)
    return tuple(fatal if error is own else error for error in errors if error is not told)


def root_if_it_says_more(error: Error) -> Error:
    """Return the first exception of a chain in place of the last, where the last only wraps it or follows from it."""
    if not (root := error.root):
        return error
    waited = (Meaning.PEER_GONE, Meaning.TIMED_OUT, Meaning.GAVE_UP)
    if c10d.DISTRIBUTED.on(error.stack[:1]) and message_of(error, *waited):  # as a barrier in a `finally` does
        says_more = any(is_users(frame.file) for frame in root.stack) and not message_of(root, *waited)
    else:
        in_a_wait = c10d.DISTRIBUTED.on(root.stack[:1]) and message_of(root, *waited)
        says_more = bool(in_a_wait or message_of(root, Meaning.DIAGNOSIS)) or (_ran_out(root) and not _ran_out(error))
    return replace(root, kind=error.kind, order=root.order or error.order) if says_more else error


def _ran_out(error: Error) -> bool:
    return message_of(error, Meaning.EXHAUSTED) is not None and not message_of(error, Meaning.WORKER_GONE)


def with_final_exception_fatal(processes: list[Process], events: tuple[AnyEvent, ...], since: float) -> list[Process]:
    """Return the processes with a printed exception marked fatal, if it follows log line `since` and ends the job.

    Many programs catch one, print it and exit. Nothing is changed where a fatal exception, a stack dump or a time-out
    already shows how the job ended.
    """
    if any(map(_shows_its_fate, processes)):
        return processes
    exits = [process.exit for process in processes if process.exit and not process.multiprocessing]
    codes = {each.code for each in exits} | {event.code for event in events if isinstance(event, TaskExit)}
    changed = []
    for process in processes:
        last = next((each for each in reversed(process.errors) if each.kind == "logged" and each.order >= since), None)
        if last and (1 in codes or (last.at_the_end and codes <= {None})):
            errors = tuple(replace(each, kind="uncaught") if each is last else each for each in process.errors)
            changed.append(replace(process, errors=errors))
        else:
            changed.append(process)
    return changed


def _shows_its_fate(process: Process) -> bool:
    waits = any(operation.timed_out for each in process.memberships for operation in each.pending)
    return waits or bool(process.threads) or any(error.kind == "uncaught" for error in process.errors)
