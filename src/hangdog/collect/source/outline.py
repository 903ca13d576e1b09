"""Lists the branches of one source file: what each decides, what its test reads, and which lines show its way."""

import ast
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from ...libraries import needs_all_ranks
from ...model.branches import Branch, Input, Span
from .control_flow import (
    draws_an_item,
    ends_an_iterator,
    exit_word,
    exits_in,
    falls_off,
    gives_none,
    may_leave,
    run_together,
    tests_within,
)
from .dependence import Dependence, Reading, Scope, tested_for_none
from .syntax import RANK, Function, Loop, blocks_of, calls_in, dotted, last_line, last_name, own_nodes, statements_in

MOST_FEEDERS = 12
MOST_BOUND = 8

_ONLY_OUTPUT = re.compile(
    r"print|debug|info|warn(ing)?|error|exception|log|write\w*|flush|close|open|dumps?|save\w*|makedirs|mkdir|add_\w+|set_"
    r"(postfix|description)\w*|state_dict|item|tolist|format|join|len|str|float|int|round|time|perf_counter|get_last_lr"
)


@dataclass
class CountedLines:
    """Lists the lines whose run counts show how often an `if`, loop or `except` is reached, entered or skipped."""

    before: list[int] = field(default_factory=list)
    after: list[int] = field(default_factory=list)
    entered: list[int] = field(default_factory=list)
    passed: list[int] = field(default_factory=list)
    tested: list[int] = field(default_factory=list)  # a handler's own line runs for an exception of any type


@dataclass
class BranchNode:
    line: int
    branch: Branch
    scope: Scope
    span: Span  # of its function
    tests: list[ast.expr]
    counted: CountedLines = field(default_factory=CountedLines)


@dataclass(frozen=True)
class _Place:
    """The function, loops and `try` around a statement, which decide what an early exit from it would skip."""

    scope: Scope
    span: Span
    loops: tuple[Span, ...] = ()  # outermost first
    guarded_to: int = 0  # the last line of the innermost `try` body

    @property
    def function(self) -> str:
        return self.scope.name if self.scope else "<module>"


class Outline:
    def __init__(self, tree: ast.Module) -> None:
        self.tree = tree
        self._dependence = Dependence(tree)
        self._statements: dict[int, tuple[ast.stmt, Scope]] = {}
        self._communicating: dict[Scope, list[int]] = {}
        self.points: dict[int, BranchNode] = {}
        self._walk(tree.body, _Place(None, (1, last_line(tree.body[-1]) if tree.body else 1)))

    def describe(self, point: BranchNode) -> tuple[Branch, tuple[int, ...]]:
        """Return an `if` or loop with its condition's inputs filled in, and the lines of the `if`s that set those."""
        reading = self._dependence.read(point.tests, point.scope)
        feeders = self._deciding(reading, point.line)
        keys = self._dependence.keys_in(point.tests[0], point.scope) if point.branch.kind == "for" else None
        if point.branch.kind == "except":
            point.branch.inputs = ()
        elif keys:
            point.branch.inputs = (keys,)
        else:
            # Whether a variable is None, or which constant it has, depends on which assignments ran.
            basis = reading.inputs[0].basis
            by_setters = basis == "fixed" or (basis == "unknown" and all(map(tested_for_none, point.tests)))
            apart = tuple(each for each in feeders if self.points[each].branch.side(point.line) != "inside")
            point.branch.inputs = (by_setters and self._inputs_of_setters(apart, reading.lines)) or reading.inputs
        return point.branch, feeders

    def _inputs_of_setters(self, feeders: tuple[int, ...], lines: set[int]) -> tuple[Input, ...]:
        """Return the per-rank inputs, such as data or time, of an `if` at `feeders` that guards one of `lines`."""
        for point in (self.points[line] for line in feeders):
            if any(point.branch.side(line) == "inside" for line in lines):
                inputs = self._dependence.read(point.tests, point.scope).inputs
                if inputs[0].basis in ("rank", "clock", "files", "random", "metric", "data"):
                    return inputs
        return ()

    def feeders(self, line: int) -> tuple[int, ...]:
        """Return the line numbers of the `if`s and `except`s that control assignments to variables `line` reads."""
        if line not in self._statements:
            return ()
        statement, scope = self._statements[line]
        names: list[ast.expr] = [each for each in own_nodes(statement) if isinstance(each, ast.Name | ast.Attribute)]
        return self._deciding(self._dependence.read(names, scope), line)

    def rank_condition(self, line: int) -> int | None:
        """Return the line number of the innermost `if` on the rank that decides whether `line` runs, or None."""
        for point in reversed(self.points.values()):
            side = point.branch.side(line)
            decides = point.branch.kind == "if" and side and (point.line <= line or side == "inside")
            if decides and any(each.basis == "rank" for each in self._dependence.read(point.tests, point.scope).inputs):
                return point.line
        return None

    def calls_of(self, names: tuple[str, ...]) -> Iterator[tuple[int, str]]:
        """Yield each line that calls one of these names or passes it as a keyword, with that name."""
        for statement in dict.fromkeys(statement for statement, _ in self._statements.values()):
            for call in calls_in([statement]):
                found = [(call.lineno, last_name(call)), *((each.lineno, each.arg or "") for each in call.keywords)]
                yield from (pair for pair in found if pair[1] in names)

    def _deciding(self, reading: Reading, reader: int) -> tuple[int, ...]:
        """Return the branches that decide whether what a line reads is set, those over its own variables first."""
        points = (each for each in self.points.values() if not each.branch.is_loop and each.line != reader)
        found = [each for each in points if any(map(each.branch.side, reading.lines))]

        def remoteness(point: BranchNode) -> tuple[bool, int]:
            sides = set(map(point.branch.side, reading.direct))
            return not sides & {"inside", "otherwise"} or bool(point.branch.side(reader)), abs(point.line - reader)

        return tuple(each.line for each in sorted(found, key=remoteness)[:MOST_FEEDERS])

    def _walk(self, block: list[ast.stmt], place: _Place) -> None:
        for index, statement in enumerate(block):
            inner = blocks_of(statement)
            lines = range(statement.lineno, inner[0][0].lineno if inner else last_line(statement) + 1)
            self._statements |= dict.fromkeys([statement.lineno, *lines], (statement, place.scope))
            for point in self._points_at(statement, place, block[:index], block[index + 1 :]):
                self.points.setdefault(point.line, point)
            for each in inner:
                self._walk(each, _place_of(each, statement, place))

    def _points_at(
        self, statement: ast.stmt, place: _Place, before: list[ast.stmt], after: list[ast.stmt]
    ) -> Iterator[BranchNode]:
        whole = (statement.lineno, last_line(statement))
        if isinstance(statement, ast.If):
            yield self._if(statement, place, before, after)
        elif isinstance(statement, Loop):
            test = statement.test if isinstance(statement, ast.While) else statement.iter
            branch = Branch("while" if isinstance(statement, ast.While) else "for", place.function, whole)
            branch.over_data = branch.kind == "while" and any(map(draws_an_item, statements_in(statement.body)))
            yield self._point(statement.lineno, branch, place, [test], [statement.body])
        elif isinstance(statement, Function):
            for each in statement.decorator_list:
                if RANK.search(last_name(each)):
                    branch = Branch("if", statement.name, whole)
                    yield self._point(each.lineno, branch, place, [each], [statement.body])
        elif isinstance(statement, ast.With):
            if any(last_name(item.context_expr) == "suppress" for item in statement.items):
                branch = Branch("except", place.function, (whole[0], whole[0]), _span(statement.body))
                yield self._point(statement.lineno, branch, place, [], [[], statement.body])
        elif hasattr(statement, "handlers"):
            yield from self._handlers(statement, place)
        elif tests := tests_within(statement):
            yield self._point(statement.lineno, Branch("if", place.function, whole), place, tests, [[statement]])

    def _if(self, statement: ast.If, place: _Place, before: list[ast.stmt], after: list[ast.stmt]) -> BranchNode:
        body, orelse = statement.body, statement.orelse
        branch = Branch("if", place.function, _span(body), _span(orelse) if orelse else None)
        _add_exit(branch, statement, [*body, *orelse], place)
        branch.gives_none = place.scope is not None and gives_none(statement, place.scope)
        handlers = self._handed_over(body)
        branch.handlers = tuple(_span(each.body) for each in handlers)
        run = [*body, *(line for each in handlers for line in each.body)]
        point = self._point(statement.lineno, branch, place, [statement.test], [run, orelse])
        always_leaves = bool(exit_word(body[-1]))
        point.counted = CountedLines(
            before=[statement.lineno, *run_together(before[::-1], backwards=True)],
            after=[] if may_leave(statement) else run_together(after),
            entered=run_together(body) if body[0].lineno > statement.lineno else [],
            passed=run_together(orelse or (after if always_leaves else [])),
        )
        return point

    def _handed_over(self, block: list[ast.stmt]) -> list[Function]:
        """Return the file's functions that a block passes as arguments, as for an event, and nothing else names."""
        given = (each for call in calls_in(block) for each in (*call.args, *(word.value for word in call.keywords)))
        names = Counter(last_name(each) for each in given if isinstance(each, ast.Name | ast.Attribute))
        found = (self._dependence.functions.get(name, []) for name in names if names[name] == self._mentions[name])
        return [functions[0] for functions in found if len(functions) == 1]

    @cached_property
    def _mentions(self) -> Counter[str]:
        return Counter(last_name(node) for node in ast.walk(self.tree) if isinstance(node, ast.Name | ast.Attribute))

    def _handlers(self, statement: ast.stmt, place: _Place) -> Iterator[BranchNode]:
        tried = blocks_of(statement)[0]
        for handler in getattr(statement, "handlers", ()):
            if isinstance(handler.body[-1], ast.Raise):
                continue
            cut_short = (statement.lineno, last_line((getattr(statement, "orelse", None) or tried)[-1]))
            branch = Branch("except", place.function, (handler.lineno, last_line(handler)), cut_short)
            _add_exit(branch, statement, handler.body, place)
            branch.over_data = ends_an_iterator(handler)
            branch.gives_none = place.scope is not None and falls_off(statement, handler, place.scope)
            point = self._point(handler.lineno, branch, place, [], [handler.body, tried])
            own_line = [handler.lineno] if len(getattr(statement, "handlers", ())) == 1 else []
            point.counted = CountedLines(
                before=run_together(tried), entered=run_together(handler.body), tested=own_line
            )
            yield point

    def _point(
        self, line: int, branch: Branch, place: _Place, tests: list[ast.expr], arms: list[list[ast.stmt]]
    ) -> BranchNode:
        statements = [each for arm in arms for each in statements_in(arm)]
        communicating = [any(map(self._communicates, statements_in(arm))) for arm in arms]
        skipped = branch.beyond and any(
            branch.side(each) == "beyond" for each in self._communicating_lines(place.scope)
        )
        branch.binds = () if branch.is_loop else tuple(dict.fromkeys(_bound_in(statements)))[:MOST_BOUND]
        branch.balanced = branch.kind == "if" and communicating == [True, True]
        if place.function == "forward" and branch.exit:
            body = self._dependence.body_of(place.scope)
            statements += (each for each in statements_in(body) if branch.side(each.lineno) == "beyond")
        if any(communicating) or skipped or _runs_a_module(place, statements) or branch.exit == "exit":
            branch.effect = "collective"
        elif not branch.exit and all(map(_is_output, statements)):
            branch.effect = "output"
        return BranchNode(line, branch, place.scope, place.span, tests)

    def _communicating_lines(self, scope: Scope) -> list[int]:
        if scope not in self._communicating:
            statements = statements_in(self._dependence.body_of(scope))
            self._communicating[scope] = [each.lineno for each in statements if self._communicates(each)]
        return self._communicating[scope]

    def _communicates(self, statement: ast.stmt) -> bool:
        return _communicates(statement, self._communicating_functions)

    @cached_property
    def _communicating_functions(self) -> set[str]:
        """Return the names of the file's functions that need other ranks, directly or through their calls."""
        found: set[str] = set()
        while more := {
            name
            for name, functions in self._dependence.functions.items()
            if name not in found and not name.startswith("__")
            if any(_communicates(each, found) for function in functions for each in statements_in(function.body))
        }:
            found |= more
        return found


def _communicates(statement: ast.stmt, functions: set[str]) -> bool:
    """Return whether a statement yields, calls a collective or one of `functions`, or sets an option affecting one."""
    for node in own_nodes(statement):
        if isinstance(node, ast.Yield | ast.YieldFrom):
            return True
        if isinstance(node, ast.Call) and (last_name(node) in functions or needs_all_ranks(dotted(node))):
            return True
        if isinstance(node, ast.keyword) and needs_all_ranks(node.arg or ""):
            return True
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and needs_all_ranks(node.attr):
            return True
    return False


def _runs_a_module(place: _Place, statements: list[ast.stmt]) -> bool:
    """Return whether statements in `forward` call a submodule, which decides what gradients ranks exchange."""
    return place.function == "forward" and any(dotted(call).startswith("self.") for call in calls_in(statements))


def _bound_in(statements: list[ast.stmt]) -> Iterator[str]:
    for statement in statements:
        nodes = (each for each in own_nodes(statement) if isinstance(each, ast.Name | ast.Attribute))
        yield from (last_name(each) for each in nodes if isinstance(each.ctx, ast.Store))


def _is_output(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Expr | ast.With | ast.If | ast.For | ast.Pass):
        return all(_ONLY_OUTPUT.fullmatch(last_name(call)) for call in calls_in([statement]))
    return False


def _span(block: list[ast.stmt]) -> Span:
    return block[0].lineno, last_line(block[-1])


def _place_of(block: list[ast.stmt], statement: ast.stmt, outer: _Place) -> _Place:
    whole = (statement.lineno, last_line(statement))
    if isinstance(statement, Function):
        return _Place(statement, whole)
    if isinstance(statement, Loop) and block is statement.body:
        return replace(outer, loops=(*outer.loops, (whole[0], last_line(block[-1]))))
    if getattr(statement, "handlers", None) and block is blocks_of(statement)[0]:
        return replace(outer, guarded_to=last_line(block[-1]))
    return outer


def _add_exit(branch: Branch, statement: ast.stmt, arms: list[ast.stmt], place: _Place) -> None:
    """Record in `branch` the `return`, `break` or other early exit within `arms` that skips the most lines."""
    following, loop = last_line(statement) + 1, place.loops[-1] if place.loops else (0, 0)
    to_the_end = (place.loops[0][0] if place.loops else following, place.span[1])
    skips = {"return": to_the_end, "exit": to_the_end, "break": loop, "continue": (following, loop[1])}
    skips |= {"raise": (following, place.guarded_to)} if place.guarded_to else {}
    exits = [(skips[word], word, each.lineno) for each in exits_in(arms) if (word := exit_word(each)) in skips]
    if exits:
        branch.beyond, branch.exit, branch.exit_line = max(exits, key=lambda each: each[0][1] - each[0][0])
    elif raised := next((each for each in exits_in(arms) if isinstance(each, ast.Raise)), None):
        branch.exit, branch.exit_line = "raise", raised.lineno  # What it skips depends on who catches it.
