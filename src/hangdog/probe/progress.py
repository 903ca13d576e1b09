"""Counts optimizer steps and batches. These two hooks are all that a healthy step pays for."""

from __future__ import annotations

import _thread
import _weakref
import sys
import time
from _collections import deque  # type: ignore[import-not-found]
from time import time_ns

from . import errors, hooks, page, polling, stacks, wire
from .wire import BATCHES, LAST_STEP, SERVED, STEPS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType
    from typing import Any

FETCH = "torch.utils.data._utils.fetch"
MOST_TRAINERS = 8
MOST_STEPS_AHEAD = 1024  # of a GPU, whose queue holds about so many kernels
STATEFUL = "torchdata.stateful_dataloader.stateful_dataloader"  # its `__iter__` does not call DataLoader's
_COPY_A_LOADER = ("_reinstantiate_wrapped_cls", "prepare_data_loader")  # of Lightning and of Accelerate


class _Tracked:
    """The record of one DataLoader, or of a series of them that the job creates at one line and then drops."""

    def __init__(self, slot: int, facts: dict[str, Any]) -> None:
        self.slot = slot
        self.facts = facts
        self.loader: Any = None
        self.iterator: Any = None
        self.begun = 0.0


class _OfThread(_thread._local):
    has_stepped = False
    gain = next_gain = 1  # what this optimizer step adds to the count, and what the one after it does


step_times: Any = deque(maxlen=MOST_STEPS_AHEAD)  # by the Flight Recorder's clock
trainer = (0, 0)  # the ident and tid of the thread that began to take optimizer steps last
_this_thread = _OfThread()
_tracked: list[_Tracked] = []
_seen: dict[int, tuple[Any, dict[str, Any]]] = {}  # id of each living loader: a weak reference, and what we know


def install() -> None:
    hooks.after_import("torch.optim.optimizer", _watch_optimizers)
    hooks.after_import("torch.utils.data.dataloader", _watch_loaders)
    hooks.after_import(STATEFUL, lambda m: hooks.observe(m.StatefulDataLoader, "__iter__", _pass_begins, _pass_begun))
    hooks.after_import("torch.serialization", lambda module: hooks.observe(module, "_save", after=_count_save))
    hooks.after_import(FETCH, lambda module: hooks.observe(module._BaseDatasetFetcher, "__init__", _worker_ready))
    never_compile(_count_step.__code__)
    never_compile(_note_trainer.__code__)


def never_compile(code: CodeType) -> None:
    """Keep torch.compile from treating a hook of ours as part of the model."""
    hooks.after_import("torch._dynamo.eval_frame", lambda module: module.skip_code(code))


def _watch_optimizers(module: Any) -> None:
    module.register_optimizer_step_post_hook(_count_step)
    hooks.observe(module.Optimizer, "add_param_group", _count_group)
    page.note(has_torch=True)


def _count_group(*_: object) -> None:
    page.counters[wire.PARAMETER_GROUPS] += 1


def forget() -> None:
    global trainer
    trainer = (0, 0)
    _tracked.clear()
    _this_thread.has_stepped = False


def mark() -> None:
    page.counters[wire.MARKS] += 1


def begin_compound_step(*_: object) -> None:
    """Count the optimizer steps that this thread takes until `end_compound_step` as one."""
    _this_thread.gain, _this_thread.next_gain = 1, 0


def end_compound_step(*_: object) -> None:
    _this_thread.gain = _this_thread.next_gain = 1


def _count_step(optimizer: object, args: object, kwargs: object) -> None:
    page.counters[STEPS] += _this_thread.gain
    _this_thread.gain = _this_thread.next_gain
    step_times.append(time_ns())
    if not _this_thread.has_stepped:
        hooks.quietly(_note_trainer)


def _note_trainer() -> None:
    global trainer
    _this_thread.has_stepped, trainer = True, (_thread.get_ident(), _thread.get_native_id())
    known = page.notes.get("trainers", ())
    if len(known) < MOST_TRAINERS:
        page.note(trainers=[*known, _thread.get_native_id()])


def _count_save(*_: object) -> None:
    page.counters[wire.SAVES] += 1


def _worker_ready(*_: object) -> None:
    """Record the time at which this DataLoader worker got ready: it has its dataset and has run `worker_init_fn`."""
    if "ready_ns" not in page.notes and sys.modules["torch.utils.data._utils.worker"]._worker_info is not None:
        page.note(ready_ns=time.monotonic_ns())


def _watch_loaders(module: Any) -> None:
    base = module._BaseDataLoaderIter
    fetch = base.__next__

    def counted(self: Any) -> Any:
        if sys.getprofile() is not None or sys.gettrace() is not None:
            polling.arm()
        try:
            batch = fetch(self)
        except BaseException as error:
            hooks.quietly(_fetch_failed, self, error)
            hooks.hide_frame(error)
            raise
        counters, slot = page.counters, self._hangdog_slot
        counters[BATCHES] += 1
        if not counters[slot + SERVED]:
            hooks.quietly(_first_batch, slot)
        counters[slot + SERVED] += 1
        counters[slot + LAST_STEP] = counters[STEPS]
        return batch

    base._hangdog_slot = wire.SPARE_LOADER
    hooks.replace(base, "__next__", counted)
    never_compile(counted.__code__)
    hooks.observe(module.DataLoader, "__setattr__", _attribute_set)  # not __init__, whose signature others inspect
    hooks.observe(module.DataLoader, "__len__", after=_length_asked)
    hooks.observe(module.DataLoader, "__iter__", _pass_begins, _pass_begun)


def _facts(loader: Any) -> dict[str, Any]:
    """Return the mutable dict of facts about a DataLoader, such as its length and where it was created."""
    key = id(loader)
    if key not in _seen:
        _seen[key] = (_weakref.ref(loader, lambda _, forget=_seen.pop: forget(key, None)), {})  # type: ignore[misc]
    return _seen[key][1]


def _attribute_set(loader: Any, name: str, value: object) -> None:
    """Note where a loader is made. A framework's copy of the job's loader counts as made where that was."""
    if name != "dataset":
        return
    created = stacks.here()
    if any(frame[2] in _COPY_A_LOADER for frame in created):
        alive = ((reference(), facts) for reference, facts in list(_seen.values()))
        alike = [facts for other, facts in alive if other is not None and vars(other).get("dataset") is value]
        created = alike[-1].get("created", created) if alike else created
    _facts(loader).setdefault("created", created)


def _length_asked(length: int, loader: Any) -> None:
    facts = _facts(loader)
    if facts.get("length") != length:
        facts["length"] = int(length)
        _publish()


def _stock_length(sampler: Any) -> int | None:
    """Return a sampler's length if it is one of torch's, else None: the job's own may be slow or have side effects."""
    inner = sampler
    while inner is not None:
        if not type(inner).__module__.startswith(("torch.utils.data.", "builtins")):
            return None
        inner = getattr(inner, "sampler", None)
    return len(sampler)


def _track(loader: Any) -> _Tracked:
    """Return a DataLoader's record. A new one takes over that of a freed one that the same lines made and iterated."""
    for tracked in _tracked:
        if tracked.loader() is loader:
            return tracked
    facts = _facts(loader)
    facts.update(iterated=stacks.here(), workers=int(loader.num_workers), persistent=bool(loader.persistent_workers))
    site = (facts.get("created"), facts["iterated"])
    dropped = (t for t in _tracked if t.loader() is None and (t.facts.get("created"), t.facts["iterated"]) == site)
    found = next(dropped, None)
    if found is None:
        found = _Tracked(_free_slot(), facts)
        _tracked.append(found)
    found.loader, found.facts = _weakref.ref(loader), facts
    facts["slot"] = found.slot
    _publish()
    return found


def _free_slot() -> int:
    """Return the offset of an unused set of loader counters. If there is none, the oldest idle loader's is taken."""
    if len(_tracked) < wire.LOADERS:
        return wire.FIRST_LOADER + len(_tracked) * wire.LOADER_SLOTS
    oldest = min(_tracked, key=lambda tracked: (page.counters[tracked.slot + wire.STATE] == wire.ACTIVE, tracked.begun))
    _tracked.remove(oldest)
    for offset in range(wire.LOADER_SLOTS):
        page.counters[oldest.slot + offset] = 0
    return oldest.slot


def _publish() -> None:
    page.note(loaders=[tracked.facts for tracked in _tracked])


def _pass_begins(loader: Any) -> None:
    """Add the batches of a DataLoader's last epoch to its totals, and reset its counters for a new epoch."""
    tracked = _track(loader)
    tracked.begun = time.monotonic()
    counters, slot = page.counters, tracked.slot
    served = counters[slot + SERVED]
    if served or not counters[slot + wire.PASSES]:  # frameworks make iterators that they never use
        counters[slot + wire.TRAINED] |= wire.trains(
            counters[slot + LAST_STEP] - counters[slot + wire.FIRST_STEP], served
        )
        counters[slot + wire.PASSES] += 1
        counters[slot + wire.SERVED_BEFORE] = served
        counters[slot + wire.TOTAL_BEFORE] += served
    counters[slot + SERVED] = 0
    counters[slot + wire.STATE] = wire.ACTIVE
    counters[slot + wire.FIRST_STEP] = counters[slot + LAST_STEP] = counters[STEPS]
    counters[slot + wire.BEGUN] = time.monotonic_ns()


def _pass_begun(iterator: Any, loader: Any) -> None:
    """Make a new DataLoader iterator count its batches in its loader's counters, and record if it is dropped early."""
    tracked = _track(loader)
    slot = iterator._hangdog_slot = tracked.slot

    def dropped(_: object) -> None:
        if not sys.is_finalizing() and page.counters[slot + wire.STATE] == wire.ACTIVE:
            page.counters[slot + wire.STATE] = wire.LEFT

    tracked.iterator = _weakref.ref(iterator, dropped)
    length = hooks.attempt(_stock_length, loader._index_sampler)
    if length is not None:
        _length_asked(length, loader)


def _first_batch(slot: int) -> None:
    counters = page.counters
    if counters[slot + wire.PASSES] > 1:
        counters[slot + wire.STARTUP_US] += (time.monotonic_ns() - counters[slot + wire.BEGUN]) // 1000


def _fetch_failed(iterator: Any, error: BaseException) -> None:
    if isinstance(error, StopIteration):
        page.counters[iterator._hangdog_slot + wire.STATE] = wire.EXHAUSTED
    else:
        errors.record("loader", error)
