"""Answers small questions about syntax trees, for the readers of the job's source."""

import ast
import re
from collections.abc import Iterable, Iterator

Function = ast.FunctionDef | ast.AsyncFunctionDef
Loop = ast.For | ast.AsyncFor | ast.While
_WITH_BLOCKS = (ast.stmt, ast.ExceptHandler, ast.match_case)

RANK = re.compile(
    r"(?i)(?:^|_)(?<!lora_)(?<!(?<![a-z])low_)(?<!matrix_)(?<!adapter_)"  # Those are ranks of matrices.
    r"(?:(?:local|global|node|world)?rank(?:_?(?:0|zero))?|master|chief|leader|primary|process_index"
    r"|main_process|is_main|global_zero|process_zero|proc_?id)(?:$|_only|_process|_node|_rank|_worker)"
)
RANK_VARIABLE = re.compile(r"(?i:(local|global|node|group)_rank)|(PMIX?|OMPI_COMM_\w+)_RANK|SLURM_(PROC|LOCAL|NODE)ID")


def last_line(node: ast.stmt | ast.expr | ast.ExceptHandler) -> int:
    return node.end_lineno or node.lineno


def own_nodes(statement: ast.AST) -> list[ast.AST]:
    """Return the nodes of a statement's expressions, without those of the statements inside it."""
    kept: dict[str, list[ast.AST]] = vars(statement)  # Each statement is asked for them dozens of times.
    if "own_nodes" not in kept:
        parts = (each for each in ast.iter_child_nodes(statement) if not isinstance(each, _WITH_BLOCKS))
        kept["own_nodes"] = [node for part in parts for node in ast.walk(part)]
    return kept["own_nodes"]


def blocks_of(statement: ast.AST) -> list[list[ast.stmt]]:
    """Return the lists of statements directly inside a statement."""
    clauses = (statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ()))
    return [block for each in clauses for name in ("body", "orelse", "finalbody") if (block := getattr(each, name, []))]


def statements_in(block: Iterable[ast.stmt]) -> Iterator[ast.stmt]:
    """Yield these statements and all those nested in them, but not the bodies of functions that they define."""
    for statement in block:
        yield statement
        if not isinstance(statement, Function | ast.ClassDef):
            for inner in blocks_of(statement):
                yield from statements_in(inner)


def calls_in(statements: Iterable[ast.AST]) -> Iterator[ast.Call]:
    return (node for statement in statements for node in own_nodes(statement) if isinstance(node, ast.Call))


def dotted(node: ast.AST) -> str:
    """Return an expression's dotted name, such as `self.model.head`, without calls and subscripts, or ""."""
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Attribute):
        return f"{dotted(node.value)}.{node.attr}".lstrip(".")
    if isinstance(node, ast.Call):
        return dotted(node.func)
    return dotted(node.value) if isinstance(node, ast.Subscript | ast.Starred) else ""


def last_name(node: ast.AST) -> str:
    return dotted(node).rpartition(".")[2]
