"""Reads how far an iterator has got, and brings one that was made anew to the same place.

Each iterator within another is set by itself, so `enumerate(tqdm(loader))` counts on from the saved index while the
loader reads up to the saved batch. Python has no way to set some of these counts, so they are written into the object,
once the word there is seen to hold the count that Python reports.
"""

from __future__ import annotations

import ctypes
import gc
import itertools
import operator
import types
from typing import Any

import torch

from ....probe import variables
from ..tensors import packing
from ..tracking import frames
from .data_position import TrackedIterator

_RANGE = type(iter(range(0)))
_INDEXED = ("list_iterator", "tuple_iterator", "iterator")
_LOADING = torch.utils.data.dataloader._BaseDataLoaderIter
_MOST_YIELDS = 3  # that a generator is given to come to the `yield` at which it stood

ELSEWHERE = "goes on from another place"
UNKNOWN = ("counted", "", -1)  # the tree of an iterator that tells nothing of its place


def is_iterator(kind: type) -> bool:
    is_stock = kind.__module__ in ("builtins", "itertools") and hasattr(kind, "__next__")
    return is_stock or issubclass(kind, (TrackedIterator, _LOADING))


def _words(thing: Any, count: int) -> Any:
    """Return the first fields of a built-in object, as integers that can be read and written."""
    return (ctypes.c_ssize_t * count).from_address(id(thing) + object.__basicsize__)


def _inner(iterator: Any) -> list[Any]:
    if getattr(iterator, "gi_running", False):
        held = list(variables.of_frame(iterator.gi_frame).values())
    else:
        held = gc.get_referents(iterator)
        held += gc.get_referents(*(each for each in held if type(each) is types.FrameType))
        if type(iterator) in (zip, map, itertools.zip_longest):
            held += next((each for each in held if type(each) is tuple and each), ())
    return list({id(each): each for each in held if is_iterator(type(each))}.values())


def _range_left(iterator: Any) -> range:
    _, (whole,), index = iterator.__reduce__()
    return range(whole.start + (index or 0) * whole.step, whole.stop, whole.step)


def _cycle_place(cycle: Any) -> tuple[int, bool, int]:
    """Return how many items a `cycle` has kept, whether it has begun to repeat them, and which comes next."""
    source, _, index = _words(cycle, 3)
    return len(next(each for each in gc.get_referents(cycle) if type(each) is list)), not source, index


def unused_pass_in(value: Any) -> Any:
    """Return the DataLoader's iterator that a value is, or is a `cycle` of, if nothing has been taken from it."""
    inner: Any = next(iter(_inner(value)), None) if type(value) is itertools.cycle else value
    return inner if issubclass(type(inner), _LOADING) and not inner._num_yielded else None


def tree_of(iterator: Any, reader: Any) -> Any:
    """Return an iterator's place as a tree of `values.Reader`, or None if it is saved in another way."""
    kind = type(iterator)
    if kind is _RANGE:
        return "range", "", _range_left(iterator)
    if kind is TrackedIterator:
        return "pass", iterator.owner.name, None
    if kind is types.GeneratorType and iterator.gi_frame and frames.is_jobs(iterator.gi_code.co_filename):
        return None if iterator.gi_running else _generator_tree(iterator.gi_frame, reader)
    if kind.__name__ in _INDEXED and len(reduced := iterator.__reduce__()) > 2:
        return "indexed", reduced[2], reader.as_large(reduced[1][0])
    if isinstance(iterator, _LOADING):
        return "loading", iterator._num_yielded, tuple(map(vars(iterator).get, ("_hangdog_order", "_hangdog_checksum")))
    if kind is itertools.count or (not (inner := _inner(iterator)) and kind is not itertools.cycle):
        return "counted", "", _words(iterator, 1)[0] if kind is itertools.count else operator.length_hint(iterator, -1)
    if kind is itertools.cycle and inner and type(inner[0]) is TrackedIterator:
        inner[0].owner.note_cycle(inner[0])
    places: dict[Any, Any] = {
        enumerate: lambda: _words(iterator, 1)[0],
        itertools.islice: lambda: tuple(_words(iterator, 5)[1:]),
        itertools.cycle: lambda: _cycle_place(iterator),
    }
    return "wrapper", places[kind]() if kind in places else None, list(map(reader.tree, inner))


def _generator_tree(frame: Any, reader: Any) -> Any:
    site = frames.site_of(frame)
    assert site
    live = {name: value for name, value in variables.of_frame(frame).items() if name not in site.dead}
    held = {name: reader.tree(value) for name, value in live.items()}
    loops = {loop.label: reader.tree(frames.iterator_at(frame, at)) for loop, at in site.loops if at is not None}
    return "generator", site.index, (held, loops)


def restore(tree: Any, iterator: Any, restorer: Any) -> None:
    """Bring an iterator to the place in this tree, or give `restorer` a doubt."""
    if not (is_iterator(type(iterator)) and RESTORERS[tree[0]](iterator, tree[1], tree[2], restorer)):
        restorer.doubt(ELSEWHERE)


def _advance(iterator: Any, count: int) -> bool:
    return count >= 0 and sum(1 for _ in itertools.islice(iterator, count)) == count


def _set_range(iterator: Any, _: object, saved: range, restorer: Any) -> bool:
    if type(iterator) is not _RANGE:
        return False
    left = _range_left(iterator)
    if left.start == saved.start:
        return True
    if len(left) == len(saved):  # The job has allowed for the finished steps, as in `range(steps - first)`.
        restorer.counts_anew = True
        return True
    wanted, size = (
        range(saved.start, left.stop, left.step),
        (_RANGE.__basicsize__ - object.__basicsize__) // frames.WORD,
    )
    words = _words(iterator, size)
    if size in (3, 4) and words[size - 2] == left.step:
        words[:] = (0, wanted.start, wanted.step, len(wanted))[-size:]  # Before Python 3.12, an index comes first.
    restorer.moved[left.start - left.step] = saved.start - saved.step
    return _range_left(iterator).start == saved.start and left.stop == saved.stop


def _set_index(iterator: Any, index: int, items: Any, restorer: Any) -> bool:
    if type(iterator).__name__ not in _INDEXED or len(reduced := iterator.__reduce__()) < 3:
        return False
    iterator.__setstate__(index)
    return bool(restorer.fill(items, reduced[1][0]) and iterator.__reduce__()[2] == index)


def _set_count(iterator: Any, _: object, count: int, restorer: Any) -> bool:
    if type(iterator) is not itertools.count:
        return count >= 0 and _advance(iterator, operator.length_hint(iterator, -1) - count)
    if is_plain := repr(iterator) == f"count({(words := _words(iterator, 1))[0]})":
        restorer.moved[words[0] - 1], words[0] = count - 1, count
    return is_plain


def _read_up_to(iterator: Any, batches: int, saved: tuple[bytes | None, int | None], _restorer: Any) -> bool:
    """Advance the iterator of a loader that the job has made after its call of `resume`."""
    if not isinstance(iterator, _LOADING):
        return False
    order, checksum = saved
    if order and not iterator._num_workers and iterator._dataset_kind == torch.utils.data.dataloader._DatasetKind.Map:
        torch.set_rng_state(packing.tensor_of(order))
        vars(iterator).update(_sampler_iter=iter(iterator._index_sampler), _num_yielded=0, _hangdog_order=order)
    return _advance(iterator, batches - iterator._num_yielded) and vars(iterator).get("_hangdog_checksum") == checksum


def _set_wrapper(iterator: Any, place: Any, inner: list[Any], restorer: Any) -> bool:
    if type(iterator) is itertools.cycle:
        is_followed = not any(isinstance(each, _LOADING) for each in _inner(iterator))
        return _set_cycle(iterator, place) and is_followed
    if type(iterator) is types.GeneratorType and len(_inner(iterator)) < len(inner):
        restorer.start(iterator)
    if type(iterator) is enumerate and _words(iterator, 1)[0] == iterator.__reduce__()[1][1]:
        _words(iterator, 1)[0] = place
    elif type(iterator) is itertools.islice and (words := _words(iterator, 5))[2:4] == list(place[1:3]):
        words[1], words[4] = place[0], place[3]  # With another end, the job has allowed for the finished steps.
    for tree, each in zip(inner, _inner(iterator)):
        restorer.in_place(tree, each)
    return len(inner) == len(_inner(iterator))


def _set_cycle(cycle: Any, place: tuple[int, bool, int]) -> bool:
    if not place[1] and [type(each) for each in _inner(cycle)] == [TrackedIterator]:
        return True  # The loader hands it the batches that it reads again.
    for _ in range(2 * place[0] + 2):
        if _cycle_place(cycle) == place:
            return True
        next(cycle)
    return False


def _set_generator(generator: Any, index: int, saved: Any, restorer: Any) -> bool:
    def site() -> Any:
        return frames.site_of(generator.gi_frame) if getattr(generator, "gi_frame", None) else None

    for _ in range(_MOST_YIELDS):
        if site() and site().index != index:
            restorer.start(generator)
    if not site() or site().index != index:
        return False
    frame = generator.gi_frame
    for loop, at in site().loops:
        restorer.in_place(saved[1].get(loop.label), frames.iterator_at(frame, at))
    frames.assign(frame, restorer.parts(saved[0], variables.of_frame(frame)))
    return True


RESTORERS: dict[str, Any] = {
    "range": _set_range,
    "indexed": _set_index,
    "counted": _set_count,
    "loading": _read_up_to,
    "wrapper": _set_wrapper,
    "generator": _set_generator,
}
