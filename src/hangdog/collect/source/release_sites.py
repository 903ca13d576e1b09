"""Finds the calls that would end a wait in the job's source, such as the `put` for a `get`, and what can skip them.

An object is known by the last part of its name. One that a function is handed may be any object of its kind.
"""

import ast
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ...libraries import library_top, users
from ...libraries.cpython import is_only_standard
from ...model.base import Frame
from ...model.branches import Branch
from ...model.processes import Process
from ...model.release_sites import Line, Release
from .outline import Outline
from .syntax import Function, calls_in, dotted, last_line, last_name, own_nodes, statements_in

MOST_RELEASES = 6
MOST_BRANCHES = 3
MOST_CALLERS = 4  # in a row

_RELEASED_BY = {
    "get": ("put", "put_nowait"),
    "put": ("get", "get_nowait"),
    "join": ("task_done",),
    "wait": ("set", "notify", "notify_all"),
    "wait_for": ("notify", "notify_all"),
    "acquire": ("release",),
    "result": ("set_result", "set_exception"),
}
_CHANGES = ("set", "put", "put_nowait", "append", "add", "extend", "update", "set_result")
_MADE_BY = ("Queue", "Event", "Condition", "Lock", "Semaphore", "Future")  # the ends of their classes' names


@dataclass(frozen=True)
class _Site:
    file: str
    line: int
    function: str


def facts(
    processes: Sequence[Process], read: Callable[[Iterable[str]], Mapping[str, Outline]]
) -> dict[Frame, dict[str, object]]:
    """For each source line where a thread waits on a queue, event or lock, return where the calls that wake it are."""
    stacks = [thread.stack for process in processes for thread in process.threads]
    waiting = {frame for stack in stacks if is_only_standard(library_top(stack)) for frame in users(stack)[:1]}
    if not waiting:
        return {}
    found: dict[Frame, dict[str, object]] = defaultdict(dict)
    index = ReleaseIndex(
        read(frame.file for stack in (sorted(waiting, key=str), *map(users, stacks)) for frame in stack)
    )
    for frame in waiting:
        if (releases := index.releases(frame.file, frame.line)) is not None:
            found[Frame(frame.file, frame.line)]["released_at"] = releases
        for file, line in (line for each in releases or () for line in ((each.file, each.line), *each.skipped_at)):
            found.setdefault(Frame(file, line), {})
    return found


class ReleaseIndex:
    def __init__(self, outlines: Mapping[str, Outline]) -> None:
        self._outlines = outlines
        self._waits: dict[Line, list[tuple[str, str]]] = defaultdict(list)  # objects and methods
        self._calls: dict[str, list[tuple[str, _Site]]] = defaultdict(list)  # by callee, with the object if any
        self._mentions: dict[str, list[tuple[str, _Site]]] = defaultdict(list)  # the same, where it is not called
        self._stores: dict[str, list[_Site]] = defaultdict(list)  # of attributes, items and globals, by name
        self._polls: dict[Line, set[str]] = {}  # the names that the loop around each `sleep` tests
        self._made: set[str] = set()
        for file, outline in outlines.items():
            self._index(file, outline.tree.body, "<module>")

    def _index(self, file: str, block: list[ast.stmt], function: str) -> None:
        for statement in statements_in(block):
            if isinstance(statement, Function | ast.ClassDef):
                self._index(file, statement.body, statement.name)
            else:
                self._note_uses(file, statement, function)
                self._note_polling(file, statement, function)
                self._made.update(_made_in(statement))

    def _note_uses(self, file: str, statement: ast.stmt, function: str) -> None:
        nodes = [each for each in own_nodes(statement) if isinstance(each, ast.Name | ast.Attribute)]
        callees = {call.func for call in calls_in([statement])}
        receivers = {each.value for each in nodes if isinstance(each, ast.Attribute)}
        entered = {item.context_expr for item in getattr(statement, "items", ())}
        for node in nodes:
            name, site = last_name(node), _Site(file, node.lineno, function)
            owner = last_name(node.value) if isinstance(node, ast.Attribute) else ""
            if node in entered:
                self._waits[file, node.lineno].append((name, "acquire"))
            elif node in callees:
                self._calls[name].append((owner, site))
                self._waits[file, last_line(node)] += [(owner, name)] if owner and name in _RELEASED_BY else []
            elif node not in receivers and isinstance(node.ctx, ast.Load):
                self._mentions[name].append((owner, site))

    def _note_polling(self, file: str, statement: ast.stmt, function: str) -> None:
        """Record the names that a statement changes for other threads or, for a loop that sleeps, that it tests."""
        stored = [each for each in own_nodes(statement) if isinstance(getattr(each, "ctx", None), ast.Store)]
        names = [last_name(each) for each in stored if isinstance(each, ast.Attribute | ast.Subscript)]
        names += [dotted(each).split(".")[-2] for each in calls_in([statement]) if _changes_its_owner(each)]
        names += statement.names if isinstance(statement, ast.Global | ast.Nonlocal) else []
        for name in names if function not in ("__init__", "<module>") else ():
            self._stores[name].append(_Site(file, statement.lineno, function))
        if isinstance(statement, ast.While):
            inner = list(statements_in([statement]))
            tests = (node for each in inner if isinstance(each, ast.While | ast.If) for node in ast.walk(each.test))
            tested = {last_name(each) for each in tests if isinstance(each, ast.Name | ast.Attribute)} - {"self"}
            self._polls |= {(file, each.lineno): tested for each in calls_in(inner) if last_name(each) == "sleep"}

    def releases(self, file: str, line: int) -> tuple[Release, ...] | None:
        """Return the calls, such as `put` or `set`, that would end the wait at this line, or None if not known."""
        for name, method in self._waits.get((file, line), ())[:1]:
            if self._matching(self._mentions, name, method):  # handed on as a callback
                return None
            sites = self._matching(self._calls, name, method)
            if sites or (name in self._made and name not in self._mentions):
                return tuple(self._release(each, (file, line)) for each in sites[:MOST_RELEASES])
        sites = [each for name in sorted(self._polls.get((file, line), ())) for each in self._stores.get(name, ())]
        here = {each.function for _, each in self._calls["sleep"] if (each.file, each.line) == (file, line)}
        sites = [each for each in sites if each.function not in here]
        return tuple(self._release(each, (file, line)) for each in sites[:MOST_RELEASES]) or None

    def _matching(self, uses: Mapping[str, list[tuple[str, _Site]]], name: str, method: str) -> list[_Site]:
        """Return the uses of a waiting method's counterpart, such as `put` for `get`, on that object or an alias."""
        found = [pair for each in _RELEASED_BY[method] for pair in uses.get(each, ()) if pair[0]]
        is_passed = name not in self._made or name in self._mentions
        passed_as = [site for owner, site in found if is_passed and not {owner, name} <= self._made]
        # Far too many things have a `get` or a `set`.
        return [site for owner, site in found if owner == name] or (passed_as if method in ("get", "join") else [])

    def _release(self, site: _Site, waiting: Line) -> Release:
        callers = self._leading_to(site)
        # A thread's function is not called but passed, and runs only if that thread is started.
        passed = [each for caller in callers for _, each in self._mentions.get(caller.function, ())]
        functions = {each.function for each in (*callers, *passed)}
        started = [each for _, each in self._calls["start"] if each.function in functions or "run" in functions]
        branches = [each for place in (*callers, *passed, *started) for each in self._skipping(place, waiting)]
        likeliest = dict.fromkeys(line for _, line in sorted(branches, key=lambda each: each[0]))
        run_by = tuple(dict.fromkeys(each.function for each in callers))
        return Release(site.file, site.line, site.function, run_by, tuple(likeliest)[:MOST_BRANCHES])

    def _leading_to(self, site: _Site) -> list[_Site]:
        """Return a call site followed by the call sites of its direct and indirect callers, the nearest first."""
        found, nearest = {site: None}, [site]
        for _ in range(MOST_CALLERS):
            nearest = [
                each for inner in nearest for _, each in self._calls.get(inner.function, ()) if each not in found
            ]
            nearest = list(dict.fromkeys(nearest))
            found |= dict.fromkeys(nearest)
        return list(found)

    def _skipping(self, site: _Site, waiting: Line) -> Iterator[tuple[int, Line]]:
        """Yield (priority, location) for each `if` or `except` that can skip the call at `site`. Lower is likelier."""
        outline = self._outlines[site.file]
        for point in reversed(outline.points.values()):
            side = point.branch.side(site.line)
            if not side or point.branch.is_loop or point.branch.function != site.function:
                continue
            with_the_wait = side == "inside" and site.file == waiting[0] and point.branch.side(waiting[1]) == side
            if not with_the_wait and (doubt := _doubt(outline.describe(point)[0])) is not None:
                yield doubt, (site.file, point.line)


def _changes_its_owner(call: ast.Call) -> bool:
    return last_name(call) in _CHANGES and "." in dotted(call)


def _doubt(branch: Branch) -> int | None:
    """Rate by its condition whether an `if` skipped a call: 0 likely, 1 unknown, None if it tests only settings."""
    bases = {each.basis for each in branch.inputs}
    return None if bases == {"fixed"} else 1 if bases == {"unknown"} else 0


def _made_in(statement: ast.stmt) -> Iterator[str]:
    """Yield the names that a statement sets to a new queue, event, lock or the like."""
    if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
        for target in statement.targets if isinstance(statement, ast.Assign) else [statement.target]:
            pairs = zip(
                getattr(target, "elts", [target]), getattr(statement.value, "elts", [statement.value]), strict=False
            )
            for name, value in pairs:
                if isinstance(value, ast.Call) and last_name(value).endswith(_MADE_BY):
                    yield last_name(name)
