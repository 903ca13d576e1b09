"""Saves the plain variables of a hand-written loop's frames, and how far each of its `for` loops has got.

Those that have changed since the call of `resume` are the loop's state. The others are each attempt's own, and are not
written. What is costly to read and has not changed so far, such as the globals of other modules, is *cold*: it is read
only now and then, and when a save is due.
"""

from __future__ import annotations

import copy
import dis
import os
import signal
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from ....probe import hooks, variables
from ..components import found, generators, iterators, large_values, values
from ..components.restorer import Restorer
from ..components.values import MISSING, OTHER, SCALARS
from ..tracking import exit_hold, frames
from ..tracking.frames import CodePosition, Loop

Key = tuple[str, str]  # a loop's function and its label
Stack = list[tuple[FrameType, CodePosition]]
Trees = dict[str, dict[str, Any]]  # by scope and variable

COSTLY_NODES = 24
READ_RARELY, READ_EACH_EPOCH = 1000, 2  # the time between two readings of cold variables, over the time of one


class _Scope(NamedTuple):
    """One set of variables: a frame's, a module's globals, or objects such as submodules, whose attributes count."""

    key: str
    held: Mapping[str, Any]
    frame: FrameType | None = None
    site: CodePosition | None = None


class LoopUnderWay(NamedTuple):
    """One loop of the job that has begun since the call of `resume`."""

    key: Key
    loop: Loop
    frame: FrameType
    place: int | None  # of its iterator


class JobVariables:
    """Reads and restores the variables of the job's frames. Creating one takes the baseline."""

    def __init__(self, claimed: set[int], objects: dict[str, Any]) -> None:
        """`claimed` has the ids of what is saved in another way. The plain attributes of `objects` are saved here."""
        stack = frames.of_job()
        self.reader = values.Reader(claimed)
        self._functions: set[str] = set()
        self._around = {(site.function, loop.label) for _, site in stack for loop, _ in site.loops}
        self._others: dict[str, dict[str, Any]] = {}
        for name, held in sorted(found.job_modules().items(), key=lambda pair: (pair[0] != "__main__", pair[0])):
            key = f"{os.path.basename(held.get('__file__') or '')}:<module>"  # as the module's own frame has it
            self._others[name if key in self._others else key] = held
        self._others["objects"] = objects
        scopes = list(self._scopes(stack, everything=True))
        self._base = {scope.key: self.reader.baseline(scope.held) for scope in scopes}
        self._given = {scope.key: {name: id(value) for name, value in scope.held.items()} for scope in scopes}
        self._cold: dict[str, dict[str, Any]] = {}  # by scope and name
        self._warm: dict[str, set[str]] = {}  # of the other scopes, what has been seen to change
        self._read_at = self._reading_s = 0.0
        self._turn: list[Any] = []
        self._captured_scopes: set[str] = set()
        self._has_own = False
        self.caller, self.results = (stack[-1][1].function, _results_of(stack[-1][0])) if stack else ("", set())
        for name in self.results:
            self._base.get(self.caller, {}).pop(name, None)

    @staticmethod
    def of(frame: FrameType) -> Mapping[str, Any]:
        return frame.f_globals if frame.f_code.co_name == "<module>" else variables.of_frame(frame)

    def watch(self, names: Iterable[str]) -> None:
        """Have each capture read these of the `objects`, even if they have not changed so far."""
        self._warm.setdefault("objects", set()).update(names)

    def loops(self, stack: Stack) -> list[LoopUnderWay]:
        """Return the loops that these frames are in, the outermost first, without any around the call of `resume`."""
        return [
            LoopUnderWay((site.function, loop.label), loop, frame, place)
            for frame, site in stack
            for loop, place in site.loops
            if (site.function, loop.label) not in self._around
        ]

    def fetching(self, stack: Stack) -> LoopUnderWay | None:
        """Return the outermost loop whose header is fetching its next item now."""
        headers = (each for each in stack if each[1].loops and each[1].loops[-1][0].header == each[1].index)
        return next((loops[-1] for each in headers if (loops := self.loops([each]))), None)

    def _scopes(self, stack: Stack, everything: bool = False) -> Iterator[_Scope]:
        keys = set()
        for frame, site in stack:
            key = site.function
            while key in keys:
                key += "'"
            keys.add(key)
            if key not in self._functions:  # The closures of a frame's own functions are among its variables.
                self._functions.add(key)
                self.reader.claimed.update(id(each) for each in frame.f_code.co_consts if type(each) is CodeType)
            yield _Scope(key, self.of(frame), frame, site)
        for key, held in self._others.items():
            if key in keys:
                continue
            if everything or any(frame.f_globals is held for frame, _ in stack):
                yield _Scope(key, held)
            elif key in self._warm:
                yield _Scope(key, {name: held[name] for name in self._warm[key] if name in held})

    def _note_own(self, stack: Stack) -> None:
        """Add to the baseline the scalars that the job has set between `resume` and its loop, such as a step limit."""
        if self._has_own:
            return
        self._has_own, outermost = True, next((each.frame for each in self.loops(stack)), None)
        for scope in self._scopes(stack):
            if scope.frame and scope.site:
                loops = frames.loops_of(scope.frame.f_code)
                later = [loop for loop in loops if (scope.site.function, loop.label) not in self._around]
                for name in (name for loop in later for name in loop.targets):  # An earlier trial may have left them.
                    self._base.get(scope.key, {}).pop(name, None)
                if text := frames.source_of(scope.frame.f_code):
                    state = text.offsets.union(*(loop.assigned for loop in later))
                    own = {name: v for name, v in scope.held.items() if type(v) in SCALARS and name not in state}
                    self._base[scope.key] = {**own, **self._base.get(scope.key, {})}
            if scope.frame is outermost:
                return

    # Saving.

    def capture(self, stack: Stack) -> Trees:
        """Return the variables that differ from the baseline, without those that are cold or will not be read again."""
        self._note_own(stack)
        self.reader.large.next_capture()
        captured, seen, is_read = {}, dict[int, Any](), values.is_read
        for key, held, _, site in self._scopes(stack):
            trees, cold, given = {}, self._cold.get(key, {}), self._given.get(key, {})
            for name, value in list(held.items()):
                if (kind := type(value)) in SCALARS:
                    trees[name] = value
                elif not is_read(kind):
                    continue
                elif cold.get(name) is value:
                    seen.setdefault(id(value), ("alias", key, name))
                elif given.get(name) != (identity := id(value)) and site and name in site.dead:
                    continue
                elif identity in seen and given.get(name) != identity:
                    trees[name] = seen[identity]
                elif (tree := self.reader.variable(value)) is not OTHER:
                    trees[name], seen[identity] = tree, seen.get(identity) or ("alias", key, name)
            captured[key] = values.changes(trees, self._base.get(key, {}))
        self._captured_scopes = set(captured)
        return captured

    def places(self, loops: list[LoopUnderWay]) -> list[Any]:
        """Return how far each of these loops has got."""
        return [None if each.loop.header is None else self._place_of(each) for each in loops]

    def _place_of(self, each: LoopUnderWay) -> Any:
        iterator = frames.iterator_at(each.frame, each.place)
        return self.reader.variable(iterator) if values.is_read(type(iterator)) else iterators.UNKNOWN

    def review_if_due(self, stack: Stack, places: list[Any], is_forced: bool) -> None:
        """Read the cold variables if that is due: rarely, but sooner when an outer loop has taken another turn."""
        turn = [each for each in places[:-1] if type(each) is tuple and each[0] == "range"]
        factor, self._turn = READ_RARELY if turn == self._turn else READ_EACH_EPOCH, turn
        if is_forced or time.monotonic() - self._read_at > factor * self._reading_s:
            self._review(stack)

    def _review(self, stack: Stack) -> None:
        """Read all variables, and sort them into those that are cold and those that each capture is to read."""
        self._note_own(stack)
        began, reader = time.thread_time(), self._quiet_reader()
        reader.large.review(on_device=False)
        hot_scopes = {scope.key for scope in self._scopes(stack)} - self._warm.keys()
        cold: dict[str, dict[str, Any]] = {}
        for key, held, _, site in self._scopes(stack, everything=True):
            base, cold[key] = self._base.get(key, {}), {}
            for name, value in list(held.items()):
                if site and name in site.dead and self._given.get(key, {}).get(name) != id(value):
                    continue
                tree = reader.variable(value)
                if tree != (old := base.get(name, OTHER)) and tree is not old:
                    if key not in hot_scopes:
                        self._warm.setdefault(key, set()).add(name)
                elif reader.nodes > COSTLY_NODES or (tree is OTHER and values.is_read(type(value))):
                    cold[key][name] = value
        self._cold, self._read_at = cold, time.monotonic()
        self._reading_s = time.thread_time() - began

    def _quiet_reader(self) -> values.Reader:
        reader = copy.copy(self.reader)
        reader.hides_unchanged = True
        return reader

    def at_save(self) -> dict[str, Any]:
        """Return the large values, and the cold variables that have changed since they were last read."""
        self.reader.large.review(on_device=True)
        reader, unread = self._quiet_reader(), {key: dict(held) for key, held in list(self._cold.items())}
        for key, held in self._others.items():
            if key in self._warm or key not in self._captured_scopes:
                unread[key] = {name: v for name, v in list(held.items()) if name not in self._warm.get(key, ())}
        late = {key: values.changes(reader.trees(held), self._base.get(key, {})) for key, held in unread.items()}
        late = {key: {name: trees[name] for name in trees if not _is_pythons(name)} for key, trees in late.items()}
        found = {"late": {key: trees for key, trees in late.items() if trees}, "large": self.reader.large.saved()}
        return {key: value for key, value in found.items() if value}

    # Restoring.

    def restorer(self, stack: Stack, large: dict[int, Any] | None) -> Restorer:
        self._note_own(stack)
        restorer, sources = Restorer(self.reader, large), (frames.source_of(f.f_code) for f, _ in stack)
        restorer.own = set(_set_by_signal_handlers()).union(*(text.clocks for text in sources if text))
        return restorer

    def restore_scalars(self, stack: Stack, saved: Trees, restorer: Restorer, but: frozenset[str]) -> None:
        """Restore the scalars that these frames have, for the code that leads to the saved point."""
        for scope in self._scopes(stack):
            trees = saved.get(scope.key, {})
            wanted = {
                name: v for name, v in trees.items() if type(v) in SCALARS and name in scope.held and name not in but
            }
            self._assign(scope, restorer.variables(wanted, scope.held))

    def restore(self, stack: Stack, saved: Trees, late: Trees, restorer: Restorer, but: frozenset[str]) -> None:
        """Give each variable its saved value, or that of the baseline if the last attempt had not changed it."""
        reader, wanted = self._quiet_reader(), {}
        for scope in self._scopes(stack, everything=True):
            base, changed = self._base.get(scope.key, {}), {**late.get(scope.key, {}), **saved.get(scope.key, {})}
            live = {
                name: v
                for name, v in scope.held.items()
                if name in base and not (scope.site and name in scope.site.dead)
            }
            drifted = values.changes(reader.trees(live), base).keys() - changed.keys() - but
            self._assign(
                scope, restorer.variables({name: base[name] for name in drifted if not _is_pythons(name)}, scope.held)
            )
            trees = values.patched(base, changed)
            wanted[scope.key] = {name: trees[name] for name in changed if name not in but and not _is_pythons(name)}
            restorer.doubts += [
                f"`{name}` holds state that cannot be read or compared" for name in values.opaque_in(trees)
            ]
            restorer.doubts += [
                f"`{name}` had only just changed, and is as it was at the failure" for name in late.get(scope.key, ())
            ]
        for scope in self._scopes(stack, everything=True):
            self._assign(scope, restorer.variables(wanted[scope.key], scope.held))
        held = {scope.key: scope.held for scope in self._scopes(stack, everything=True)}
        for scope in self._scopes(stack):
            aliases = {
                name: tree for name, tree in wanted[scope.key].items() if type(tree) is tuple and tree[0] == "alias"
            }
            named = {name: held.get(key, {}).get(other, MISSING) for name, (_, key, other) in aliases.items()}
            self._assign(scope, {name: value for name, value in named.items() if value is not MISSING})

    def _assign(self, scope: _Scope, named: dict[str, Any]) -> None:
        if scope.frame:
            frames.assign(scope.frame, named)
        else:
            self._others[scope.key].update(named)

    def replace(self, stack: Stack, replacement: Callable[[Any], Any]) -> None:
        """Replace each variable for whose value `replacement` returns anything but None."""
        for scope in self._scopes(stack):
            made = {name: replacement(value) for name, value in list(scope.held.items())}
            self._assign(scope, {name: value for name, value in made.items() if value is not None})


def ids_of(things: list[Any], weights: list[Any]) -> set[int]:
    """Return the ids of these objects and of their parts, which components save, and the addresses of their weights."""
    things = [*things, *generators.own.values()]
    modules = [each for thing in things if isinstance(thing, torch.nn.Module) for each in thing.modules()]
    tensors = [*weights, *(each for thing in things for each in large_values.tensors_of(thing))]
    addresses = {hooks.attempt(each.data_ptr) for each in tensors} - {None, 0}
    return addresses | set(map(id, (*things, *modules, *tensors)))


def objects_within(things: dict[str, Any]) -> dict[str, Any]:
    """Return by name the submodules, datasets and collators of these objects, whose attributes a loop may set."""
    found: dict[str, Any] = {}
    for name, thing in things.items():
        if isinstance(thing, torch.nn.Module):
            found.update(thing.named_modules(prefix=name))
        elif isinstance(thing, torch.utils.data.DataLoader):
            found.update({f"{name}.{part}": getattr(thing, part, None) for part in ("dataset", "collate_fn")})
    return found


def _is_pythons(name: str) -> bool:
    """Return whether a global is the interpreter's own, such as `__warningregistry__`."""
    return name.startswith("__") and name.endswith("__")


def _results_of(frame: FrameType) -> set[str]:
    text = frames.source_of(frame.f_code)
    return text.results_at(frame.f_lineno) if text else set()


def _set_by_signal_handlers() -> Iterator[str]:
    for handler in (*map(signal.getsignal, signal.valid_signals()), exit_hold._jobs_handler):
        if (code := getattr(handler, "__code__", None)) and frames.is_jobs(code.co_filename):
            steps = dis.get_instructions(code)
            yield from (each.argval for each in steps if each.opname in ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR"))
            yield from (each for each in code.co_consts if isinstance(each, str))
