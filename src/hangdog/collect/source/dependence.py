"""Works out what an expression in the job's source depends on: the rank, the clock, the local batch, and so on.

Names are followed to their assignments, parameters to their arguments, and calls to what the file's functions return.
The search stops at the first thing that it knows, since far enough back everything depends on the rank. It goes by
names within one file, so it can be wrong, and it supports no proof.
"""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from ...model.branches import Basis, Input
from .syntax import (
    RANK,
    RANK_VARIABLE,
    Function,
    Loop,
    calls_in,
    dotted,
    last_line,
    last_name,
    own_nodes,
    statements_in,
)

DEEPEST = 4
MOST_VISITED = 200
MOST_INPUTS = 3

_BY_CALL: dict[Basis, re.Pattern[str]] = {
    "agreed": re.compile(r"(^|\.)(all_reduce|all_gather\w*|broadcast\w*|gather\w*|reduce|reduce_boolean_decision)$"),
    "clock": re.compile(r"(^|\.)(time|monotonic|perf_counter|process_time)(_ns)?$|datetime\.(utc)?now$"),
    "files": re.compile(r"(^|\.)(exists|is_?file|is_?dir|listdir|scandir|iterdir|[ir]?glob|getmtime|getsize)$"),
    "random": re.compile(r"(^|\.)(random\.\w+|random|rand|randint|randperm|bernoulli|multinomial|uniform)$"),
    "data": re.compile(r"(^|\.)(isnan|isinf|isfinite|nonzero|numel)$|\w\.(any|all)$"),
    "fixed": re.compile(r"(^|\.)(get_world_size|is_initialized|is_available|parse_args)$"),
}
_BY_NAME: dict[Basis, re.Pattern[str]] = {
    "metric": re.compile(r"(?i)(^|_)(metrics?|acc|accuracy|score|perplexity|wer|f1|(val|valid|eval)_loss)($|_)"),
    "data": re.compile(
        r"(?i)(^|_)(loss(es)?|batch(es)?|labels?|targets?|logits|grad_norm|samples?|\w*loader|dataset)$"
    ),
}
_COUNTER = re.compile(r"(?i)(^|_)(steps?|epochs?|iter(ation)?s?|idx|world_size|num_processes)$")
_SETTINGS = re.compile(r"(^|\.)(args|cfg|conf|config|opts?|hparams|settings|FLAGS)\.|^__name__$|\.training$")
_TRANSPARENT = {
    *("len", "int", "float", "bool", "abs", "min", "max", "sum", "round", "any", "all", "range", "enumerate", "zip"),
    *("sorted", "list", "iter", "next", "isinstance", "hasattr", "getattr", "reversed", "tqdm"),
}
_VIEWS = ("items", "keys", "values", "set")
_MODULES = {"torch", "math", "np", "numpy", "os", "itertools", "dist"}
_FILLING = {"append", "extend", "add", "update", "put"}
_ONLY_READING = {"print", "debug", "info", "warning", "save", "dump", "write"}
_GIVEN_A_BATCH = ("forward", "training_step", "validation_step", "compute_loss", "__call__")

Scope = Function | None


@dataclass(frozen=True)
class _Definition:
    line: int
    scope: Scope
    value: ast.expr | Input | None  # None: it changes the object, in a way that says nothing of its value
    seen_from: int = 0  # the first line of its function that can run after it, as one earlier in a loop can


@dataclass
class Reading:
    inputs: tuple[Input, ...]
    lines: set[int]  # of the statements that set what it reads
    direct: set[int]  # of those, the ones that set a variable which it names itself


class Dependence:
    def __init__(self, tree: ast.Module) -> None:
        self.functions: dict[str, list[Function]] = defaultdict(list)
        self._definitions: dict[tuple[Scope, str], list[_Definition]] = defaultdict(list)
        self._calls: dict[str, list[tuple[ast.Call, Scope]]] = defaultdict(list)
        self._outer: dict[Scope, Scope] = {}
        self._module = tree
        self._index(tree.body, None)

    def _index(self, block: list[ast.stmt], scope: Scope) -> None:
        loop = range(0)  # the lines of the outermost one
        for statement in statements_in(block):
            if isinstance(statement, Loop) and statement.lineno not in loop:
                loop = range(statement.lineno, last_line(statement) + 1)
            seen_from = loop.start if statement.lineno in loop else statement.lineno
            if isinstance(statement, Function):
                self.functions[statement.name].append(statement)
                self._outer[statement] = scope
            if isinstance(statement, Function | ast.ClassDef):
                self._index(statement.body, statement if isinstance(statement, Function) else scope)
            for call in calls_in([statement]):
                self._calls[last_name(call)].append((call, scope))
            for target, value in _assignments(statement):
                # An attribute is known by its last name alone, whichever object it is reached through.
                key = (None, f".{last_name(target)}") if "." in dotted(target) else (scope, dotted(target))
                self._definitions[key].append(_Definition(statement.lineno, scope, value, seen_from))

    def read(self, expressions: list[ast.expr], scope: Scope) -> Reading:
        """Trace these expressions to the inputs that they depend on, such as the rank, the data or the clock.

        Inputs that are equal on all ranks are returned only if there are no others.
        """
        search = _Search(self)
        found = [each for expression in expressions for each in search.inputs(expression, scope, DEEPEST)]
        first = {each.basis: each for each in reversed(found)}
        local = [each for each in dict.fromkeys(found) if each is first[each.basis] and each.basis not in _NO_CAUSE]
        rest = [first[basis] for basis in _NO_CAUSE if basis in first][:1]
        return Reading(tuple(local[:MOST_INPUTS] or rest or [Input("fixed")]), search.lines, search.direct)

    def keys_in(self, over: ast.expr, scope: Scope) -> Input | None:
        """Return the set or the dictionary that a loop goes over, or None if it goes over something else."""
        while isinstance(over, ast.Call) and dotted(over) in _TRANSPARENT and over.args:
            over = over.args[0]
        if isinstance(over, ast.Call):
            return Input("keys", f"{dotted(over)}()") if last_name(over) in _VIEWS else None
        if isinstance(over, ast.Subscript):  # one of a dictionary's values
            return None
        is_filled = any(_is_empty_mapping(each.value) for each in self.definitions(dotted(over), scope))
        return Input("keys", dotted(over)) if is_filled else None

    def body_of(self, scope: Scope) -> list[ast.stmt]:
        return (scope or self._module).body

    def definitions(self, name: str, scope: Scope) -> list[_Definition]:
        if "." in name:
            return self._definitions.get((None, "." + name.rpartition(".")[2]), [])
        while True:
            found = self._definitions.get((scope, name), [])
            if scope and name in _parameters(scope):
                return found + list(self._arguments(scope, name))
            if found or scope is None:
                return found
            scope = self._outer[scope]

    def _arguments(self, function: Function, name: str) -> Iterator[_Definition]:
        position = [each for each in _parameters(function) if each not in ("self", "cls") or each == name].index(name)
        if function.name in _GIVEN_A_BATCH and name != "self" and not _COUNTER.search(name):
            yield _Definition(0, None, Input("data", name))
        for call, scope in self._calls.get(function.name, ()) if name != "self" else ():
            given = [each.value for each in call.keywords if each.arg == name] + call.args[position : position + 1]
            yield from (_Definition(0, scope, value) for value in given[:1])


_NO_CAUSE: tuple[Basis, ...] = ("unknown", "agreed", "fixed")


class _Search:
    def __init__(self, file: Dependence) -> None:
        self._file = file
        self._visited: set[int] = set()
        self.lines: set[int] = set()
        self.direct: set[int] = set()

    def inputs(self, node: ast.AST, scope: Scope, depth: int) -> list[Input]:
        if isinstance(node, ast.Call):
            return self._of_call(node, scope, depth)
        if isinstance(node, ast.Name | ast.Attribute) and dotted(node):
            return self._of_name(dotted(node), scope, depth, node.lineno)
        if isinstance(node, ast.Compare) and _is_environment(node.comparators[0]):
            return [Input("fixed")]  # `"RANK" in os.environ` is true on every rank, or on none.
        if (tested := tested_for_none(node)) and RANK.search(last_name(tested)):
            return [Input("fixed")]  # So is whether it has a rank.
        if isinstance(tested, ast.Attribute):  # That an object has a loader or a metric says nothing of their values.
            found = self.inputs(tested, scope, min(depth, 1))
            return [Input("unknown", each.name) if each.basis in _BY_NAME else each for each in found]
        if isinstance(node, ast.Constant) and isinstance(key := node.value, str):
            return [Input("rank", key)] if RANK.fullmatch(key) or RANK_VARIABLE.fullmatch(key) else []
        return [each for child in ast.iter_child_nodes(node) for each in self.inputs(child, scope, depth)]

    def _of_call(self, call: ast.Call, scope: Scope, depth: int) -> list[Input]:
        name = dotted(call)
        if RANK.search(last_name(call)):
            return [Input("rank", f"{name}()")]
        if basis := next((basis for basis, pattern in _BY_CALL.items() if pattern.search(name)), None):
            return [Input(basis, f"{name}()")]
        if functions := self._file.functions.get(last_name(call)) if name.count(".") < 3 else None:
            results = [_Definition(each.lineno, one, value) for one in functions for each, value in _results(one)]
            return self._follow(results, name, depth)
        found = [each for part in (*call.args, *call.keywords) for each in self.inputs(part, scope, depth)]
        if name in _TRANSPARENT or name.partition(".")[0] in _MODULES:
            return found
        if isinstance(call.func, ast.Attribute):
            return found + self.inputs(call.func.value, scope, depth)
        return [*found, Input("unknown", f"{name}()")]

    def _of_name(self, name: str, scope: Scope, depth: int, line: int) -> list[Input]:
        last, definitions = name.rpartition(".")[2], _in_force(self._file.definitions(name, scope), scope, line)
        if "." not in name or _SETTINGS.search(name):  # An object's attribute may be read by the function's next call.
            definitions = [each for each in definitions if each.scope is not scope or each.seen_from <= line]
        if RANK.search(last):
            return [Input("rank", name)]
        self.direct.update(each.line for each in definitions if depth == DEEPEST and each.value)
        if any(_is_agreed(each.value) for each in definitions):
            self.lines.update(each.line for each in definitions)
            return [Input("agreed", name)]
        found = self._follow(definitions, name, depth)
        is_flag = any(isinstance(each.value, ast.Compare | ast.BoolOp) for each in definitions)
        if is_flag and any(each.basis == "rank" for each in found):  # as in `log_metrics = rank == 0`
            return found
        if _reads_as_fixed(name, bool(definitions)):
            return [Input("fixed", name)]
        named = next((basis for basis, pattern in _BY_NAME.items() if pattern.search(last)), None)
        if named and not is_flag and not any(each.basis == "agreed" for each in found):
            return [Input(named, name)]
        if not any(each.value for each in definitions) and "." in name and not name.startswith("self."):
            return self._of_name(name.rpartition(".")[0], scope, depth, line)
        # The variable in the test says more to its reader than what it was computed from.
        return [Input(each.basis, name) if each.basis in _BY_NAME else each for each in found]

    def _follow(self, definitions: list[_Definition], name: str, depth: int) -> list[Input]:
        self.lines.update(each.line for each in definitions if depth)
        if not (depth and any(each.value for each in definitions)) or len(self._visited) > MOST_VISITED:
            return [Input("unknown", name)]
        found: list[Input] = []
        for each in definitions:
            if isinstance(each.value, Input):
                found.append(each.value)
            elif each.value and id(each.value) not in self._visited:
                self._visited.add(id(each.value))
                found += self.inputs(each.value, each.scope, depth - 1)
        return found


def _in_force(definitions: list[_Definition], scope: Scope, line: int) -> list[_Definition]:
    """Return a variable's definitions without the collectives on it after `line`, which cannot affect that line."""
    own = [each for each in definitions if each.scope is scope]
    if not any(each.value and 0 < each.line < line for each in own):
        return definitions
    return [each for each in definitions if not (each in own and each.line > line and _is_agreed(each.value))]


def _is_empty_mapping(value: ast.expr | Input | None) -> bool:
    if isinstance(value, ast.Call):
        return last_name(value) == "defaultdict" or (last_name(value) in ("dict", "set", "Counter") and not value.args)
    return isinstance(value, ast.Dict) and not value.keys


def _is_environment(node: ast.expr) -> bool:
    return isinstance(node, ast.Name | ast.Attribute) and last_name(node) == "environ"


def tested_for_none(node: ast.AST) -> ast.expr | None:
    if isinstance(node, ast.Compare) and isinstance(other := node.comparators[0], ast.Constant) and other.value is None:
        return node.left
    return None


def _is_agreed(value: ast.expr | Input | None) -> bool:
    return isinstance(value, Input) and value.basis == "agreed"


def _parameters(function: Function) -> list[str]:
    return [each.arg for each in (*function.args.posonlyargs, *function.args.args, *function.args.kwonlyargs)]


def _results(function: Function) -> Iterator[tuple[ast.stmt, ast.expr | None]]:
    """Yield the statements that decide what a function returns or yields, each with its expression."""
    for statement in statements_in(function.body):
        if isinstance(statement, ast.Return):
            yield statement, statement.value
        elif isinstance(statement, ast.If) and any(isinstance(each, ast.Return) for each in statement.body):
            yield statement, statement.test
        elif any(isinstance(node, ast.Yield | ast.YieldFrom) for node in own_nodes(statement)):
            yield statement, ast.copy_location(ast.Name("batch"), statement)


def _assignments(statement: ast.stmt) -> Iterator[tuple[ast.expr, ast.expr | Input | None]]:
    """Yield each target that a statement sets or changes, with what its new value is made from."""
    if isinstance(statement, ast.Assign):
        for target in statement.targets:
            yield from _unpacked(target, statement.value)
    elif isinstance(statement, ast.AugAssign | ast.AnnAssign):
        yield statement.target, statement.value
    elif isinstance(statement, Function):
        yield ast.Name(statement.name), None
    elif isinstance(statement, ast.Delete):
        yield from ((target, None) for target in statement.targets)
    elif isinstance(statement, ast.For | ast.AsyncFor):
        yield from _loop_variables(statement.target, statement.iter)
    elif isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        yield from _changed_by(statement.value)


def _changed_by(call: ast.Call) -> Iterator[tuple[ast.expr, ast.expr | Input | None]]:
    """Yield the object or the arguments that a call may change, given that its result is dropped."""
    name = last_name(call)
    if _BY_CALL["agreed"].search(dotted(call)) and call.args:
        yield call.args[0], Input("agreed")
    elif dotted(call).partition(".")[0] in _MODULES:
        yield from ((each, None) for each in call.args[:1] if dotted(each) and name.endswith("_"))
    elif isinstance(call.func, ast.Attribute) and name not in _ONLY_READING and dotted(call.func.value) != "self":
        yield call.func.value, call.args[0] if call.args and name in _FILLING else None
    elif name not in _ONLY_READING:
        yield from ((each, None) for each in call.args if dotted(each))


def _loop_variables(target: ast.expr, over: ast.expr) -> Iterator[tuple[ast.expr, ast.expr | Input]]:
    if dotted(over) == "enumerate" and isinstance(target, ast.Tuple) and len(target.elts) == 2:
        yield target.elts[0], Input("fixed")
        target = target.elts[1]
    yield from _unpacked(target, over)


def _unpacked(target: ast.expr, value: ast.expr) -> Iterator[tuple[ast.expr, ast.expr]]:
    if not isinstance(target, ast.Tuple | ast.List):
        yield target, value
        return
    pairs_up = isinstance(value, ast.Tuple) and len(value.elts) == len(target.elts)
    for index, each in enumerate(target.elts):
        yield from _unpacked(each, value.elts[index] if pairs_up and isinstance(value, ast.Tuple) else value)


def _reads_as_fixed(name: str, is_defined: bool) -> bool:
    """Return whether a variable's name suggests a counter, a setting or a constant, which is the same on all ranks."""
    last = name.rpartition(".")[2]
    return bool(_COUNTER.search(last) or _SETTINGS.search(name)) or (last.isupper() and not is_defined)
