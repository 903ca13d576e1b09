"""Attaches a healer to each DataLoader iterator that can have one, and explains why the others cannot."""

from __future__ import annotations

import multiprocessing.util
import operator
import os
import re
import weakref
from typing import Any, Callable

from torch.utils.data import _utils, dataloader

from ...probe import hooks, progress, server, wire
from . import pool, replayer, worker, worker_status
from .faults import Fault, record
from .healer import Healer

_Iterator: Any = dataloader._MultiProcessingDataLoaderIter
_PROTOCOL = [name for name, member in vars(_Iterator).items() if callable(member) and not name.startswith("__")]
_DEATH = re.compile(r"DataLoader worker \(pid(?:\(s\))? (\d+)")

_iterators: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_explaining_kinds: weakref.WeakSet[type] = weakref.WeakSet()
_replaying_kinds: weakref.WeakSet[type] = weakref.WeakSet()
_ticket = b""  # of the supervisor's last request
_faults: list[Fault] = []  # which that request was about


def install() -> None:
    overrides: dict[str, Callable[..., Any]] = {
        "_reset": _reset,
        "_try_put_index": _try_put_index,
        "_next_index": _next_index,
        "_get_data": lambda healer, stock, iterator: healer.get(iterator, stock),
        "_try_get_data": _try_get_data,
        "_mark_worker_as_unavailable": _mark_worker_as_unavailable,
        "_shutdown_workers": _shutdown_workers,
    }
    operator.attrgetter(*overrides)(_Iterator)  # on a torch that lacks one, change nothing
    for name, override in overrides.items():
        _override(_Iterator, name, override, _healer)
    _hide_from_sigchld(_utils.signal_handling)
    _quieten_pinning(_utils.pin_memory)
    worker.install()
    hooks.observe(dataloader._BaseDataLoaderIter, "__init__", _attach)
    hooks.observe(_Iterator, "_shutdown_workers", after=_remove_status_files)
    server.handlers["heal"] = _answer


def _attach(iterator: Any, loader: Any) -> None:
    if not loader.num_workers:
        return
    _iterators[id(iterator)] = iterator
    if _why_no_healer(iterator):
        _explain_deaths_of(type(iterator))
        return
    multiprocessing.util.get_temp_dir()  # for the workers to share: a killed one would leave its own behind
    if isinstance(iterator, _Iterator) and loader._dataset_kind == dataloader._DatasetKind.Map:
        iterator._hangdog_healer = Healer(loader)
    else:
        _replay_passes_of(type(iterator))
        setattr(iterator, replayer.ATTRIBUTE, replayer.Replayer(loader))


def _why_no_healer(iterator: Any) -> str | None:
    kind = type(iterator)
    is_stock = issubclass(kind, _Iterator) and all(getattr(kind, n) is getattr(_Iterator, n) for n in _PROTOCOL)
    if is_stock or kind.__name__ == "_StatefulMultiProcessingDataLoaderIter":
        return None
    package = kind.__module__.partition(".")[0]
    return f"it has an iterator of its own, from `{package}`, whose state new workers would not have"


def _replay_passes_of(kind: type) -> None:
    owner = _Iterator if issubclass(kind, _Iterator) else kind
    if owner in _replaying_kinds:
        return
    _replaying_kinds.add(owner)
    overrides: dict[str, Callable[..., Any]] = {
        "_next_data": lambda own, stock, iterator: own.next_batch(iterator, stock),
        "_try_get_data": _try_get_data,
        "_shutdown_workers": _shutdown_workers,
        "_reset": _begin_replayed_pass,
    }
    for name, override in overrides.items():
        _override(owner, name, override, _replayer)
    if owner is not _Iterator:
        hooks.observe(owner, "_shutdown_workers", after=_remove_status_files)


def _begin_replayed_pass(
    own: replayer.Replayer, stock: Any, iterator: Any, loader: Any, first_iter: bool = False, **options: Any
) -> None:
    if not first_iter:
        hooks.quietly(own.note_order, True)
    stock(iterator, loader, first_iter, **options)


def _replayer(iterator: Any) -> Healer | None:
    return _healer(iterator, replayer.ATTRIBUTE)


def _any_healer(iterator: Any) -> Healer | None:
    return _healer(iterator) or _replayer(iterator)


def _healer(iterator: Any, attribute: str = "_hangdog_healer") -> Healer | None:
    healer: Healer | None = getattr(iterator, attribute, None)
    return healer if healer and healer.pid == os.getpid() else None


def _override(kind: Any, name: str, override: Callable[..., Any], healer_of: Callable[[Any], Healer | None]) -> None:
    stock = getattr(kind, name)

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        healer = healer_of(self)
        return override(healer, stock, self, *args, **kwargs) if healer else stock(self, *args, **kwargs)

    hooks.replace(kind, name, method)
    progress.never_compile(method.__code__)


def _reset(healer: Healer, stock: Any, iterator: Any, loader: Any, first_iter: bool = False) -> None:
    healer.results = pool.adopt(iterator)
    healer.begin_pass(0 if first_iter else iterator._num_workers)
    stock(iterator, loader, first_iter)


def _next_index(healer: Healer, stock: Any, iterator: Any) -> Any:
    indices = stock(iterator)
    healer.drawn = list(indices) if type(indices) is list else indices  # a batch sampler may reuse its list
    return indices


def _try_put_index(healer: Healer, stock: Any, iterator: Any) -> None:
    batch = iterator._send_idx
    stock(iterator)
    if iterator._send_idx > batch:
        healer.sent(batch, iterator._task_info[batch][0])


def _try_get_data(healer: Healer, stock: Any, iterator: Any, timeout: float = _utils.MP_STATUS_CHECK_INTERVAL) -> Any:
    return healer.wait(iterator, stock, timeout)


def _mark_worker_as_unavailable(_: Healer, stock: Any, iterator: Any, worker_id: int, shutdown: bool = False) -> None:
    if shutdown:  # otherwise it has died, and torch would drop its batches and take a lock that it may hold
        stock(iterator, worker_id, shutdown)


def _shutdown_workers(healer: Healer, stock: Any, iterator: Any) -> None:
    if iterator._shutdown or _utils.python_exit_status is not False or not hasattr(healer, "results"):
        stock(iterator)
    elif healer.results.dead():
        iterator._shutdown = True
        _utils.signal_handling._remove_worker_pids(id(iterator))
        pool.end(iterator)
    else:
        stock(iterator)
        pool.kill(iterator._workers)  # a stopped one ignores torch's SIGTERM, and would block the job's exit


def _remove_status_files(_: None, iterator: Any) -> None:
    for each in getattr(iterator, "_workers", ()):
        if each._parent_pid == os.getpid():  # a forked child may finalize its copy of the iterator
            worker_status.remove(each.pid)


def _hide_from_sigchld(module: Any) -> None:
    """Hide replaceable DataLoader workers from torch's SIGCHLD handler, which raises in the job when one dies."""
    register = module._set_worker_pids

    def register_unless_healed(key: int, pids: tuple[int, ...]) -> None:
        register(key, () if _any_healer(_iterators.get(key)) else pids)

    module._set_worker_pids = register_unless_healed
    module._error_if_any_worker_fails = _explaining_deaths(module._error_if_any_worker_fails)


def _explain_deaths_of(kind: type) -> None:
    """Patch a DataLoader iterator class so that, when a worker dies, the reason for not replacing it is recorded."""
    owner: Any = next((base for base in kind.__mro__ if "_try_get_data" in vars(base)), None)
    if owner and owner not in _explaining_kinds:
        _explaining_kinds.add(owner)
        hooks.replace(owner, "_try_get_data", _explaining_deaths(owner._try_get_data))


def _explaining_deaths(stock: Callable[..., Any]) -> Callable[..., Any]:
    def explaining(*args: Any, **kwargs: Any) -> Any:
        try:
            return stock(*args, **kwargs)
        except RuntimeError as error:
            hooks.quietly(_explain_death, error)
            hooks.hide_frame(error)
            raise

    progress.never_compile(explaining.__code__)
    return explaining


def _explain_death(error: RuntimeError) -> None:
    death = _DEATH.search(str(error))
    for iterator in list(_iterators.values()):
        reason = "_hangdog_explained" not in vars(iterator) and _why_no_healer(iterator)
        if reason and death and int(death[1]) in _pids(iterator):
            iterator._hangdog_explained = True
            record(False, f"A DataLoader worker died and is not replaced: {reason}.", [int(death[1])])


def _quieten_pinning(module: Any) -> None:
    """Keep the pin-memory thread from printing a traceback when it dies of a dead worker, which will be replaced."""
    stock = module._pin_memory_loop

    def loop(results: Any, *rest: Any) -> None:
        try:
            stock(results, *rest)
        except Exception:
            reader = results._reader
            if not isinstance(reader, pool.ResultPipe) or not (reader.await_dead() or reader.abandoned):
                raise

    hooks.replace(module, "_pin_memory_loop", loop)


def _pids(iterator: Any) -> set[int]:
    return {worker.pid for worker in getattr(iterator, "_workers", ())}


def _answer(request: wire.Request) -> dict[str, str]:
    """Handle a request to replace stuck DataLoader workers. Return if that is under way, done or refused, or {}."""
    global _ticket, _faults
    iterators = list(_iterators.values())
    if request["ticket"] != _ticket:
        _ticket, _faults = request["ticket"], list(filter(None, (_ask(each, request) for each in iterators)))
    for healer in filter(None, map(_any_healer, iterators)):
        healer.hurry()
    answers = [fault.answer for fault in _faults]
    return min(answers, key=lambda answer: ("working" not in answer, "refused" in answer), default={})


def _ask(iterator: Any, request: wire.Request) -> Fault | None:
    """Ask one DataLoader iterator to replace its stuck workers. Return its Fault, or None if it is not the one meant.

    Each of the request's `waits` has the pids of some workers, a batch number, and whether that wait can never end.
    """
    pids, healer = _pids(iterator), _any_healer(iterator)
    waits = [stuck for seen, batch, stuck in request["waits"] if pids & set(seen) and iterator._rcvd_idx == batch]
    if healer and (waits or healer.healing):
        return healer.ask(any(waits), set(request["never_moving"]), set(request["suspended"]))
    if not waits:
        return None
    fault = Fault(f"DataLoader is waiting for batch {iterator._rcvd_idx + 1}", [])
    fault.answer = {"refused": fault.refusal(_why_no_healer(iterator) or "another process started its workers")}
    return fault
