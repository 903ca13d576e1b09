"""Tells whether the job can get its own code run by a library's polling loop, which then is no longer idle."""

from __future__ import annotations

import _thread
import sys

from . import hooks, page, wire
from .search import ownership

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

# The modules whose loops a proof takes for idle, and those that these loops call.
POLLING = (
    "torch.utils.data.dataloader",
    "torch.utils.data._utils.worker",
    "torch.utils.data._utils.pin_memory",
    "multiprocessing.queues",
    "multiprocessing.connection",
    "queue",
    "selectors",
    "tqdm._monitor",
)

_armed_at: tuple[int, int] | None = None


def install() -> None:
    hooks.observe(_thread, "interrupt_main", arm)


def arm(*_: object) -> None:
    """Note that the next poll may raise, for a trace or profile hook or a pending interrupt. Progress ends that."""
    global _armed_at
    _armed_at = _progress()


def _progress() -> tuple[int, int]:
    return page.counters[wire.STEPS], page.counters[wire.BATCHES]


def may_run_the_jobs_code() -> bool:
    scopes = (ownership.scope_of(sys.modules.get(name)) for name in POLLING)
    return _armed_at == _progress() or any(_is_the_jobs(each) for scope in scopes for each in _members(scope))


def _members(scope: dict[str, Any]) -> Iterator[Any]:
    for value in list(scope.values()):
        yield value
        if issubclass(type(value), type):
            yield from list(type.__dict__["__dict__"].__get__(value).values())


def _is_the_jobs(value: Any) -> bool:
    if type(value) is type(install):
        is_ours = str(value.__globals__.get("__package__")).partition(".")[0] == __name__.partition(".")[0]
        return not is_ours and ownership.of_function(value) == ownership.OWN
    return type(value) is type and ownership.of_class(value) == ownership.OWN
