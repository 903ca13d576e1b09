"""Holds the files of the job's own source that are known to run, with the lines at which it trains."""

import ast
import re
from collections.abc import Iterator

from ..collect.source.dependence import Dependence
from ..collect.source.outline import BranchNode, Outline
from ..collect.source.reader import SourceReader
from ..collect.source.syntax import blocks_of, last_line, own_nodes
from ..model.base import Stack
from ..model.training import TrainingCode

MOST_LINES = 8000  # which take a few seconds to analyse
_OF_INTEREST = re.compile(r"dist(ributed)?\.|barrier|accelerator\.|training_step|\.step\(|load_state_dict")


class SourceFile:
    def __init__(self, path: str, tree: ast.Module, code: TrainingCode) -> None:
        self.path, self.outline, self.dependence = path, Outline(tree), Dependence(tree)
        nodes = [each for each in ast.walk(tree) if isinstance(each, ast.stmt | ast.ExceptHandler)]
        self.statements = dict(sorted({each.lineno: each for each in reversed(nodes)}.items()))  # by their first line
        self.runs = dict(dict(code.runs).get(path, ()))  # how often each line has run, where Python counts that
        self.backward = self._statements_on(code.backward)  # the lines that call it, or lead there
        for hook in self.dependence.functions.get("training_step", ()):  # Lightning calls it on what this returns.
            is_called_later = not any(hook.lineno <= line <= last_line(hook) for line in self.backward)
            if is_called_later and isinstance(last := hook.body[-1], ast.Return) and last.value:
                self.backward.add(last.lineno)
        self.training = self.backward | self._statements_on(code.steps)
        loops = (each.branch for each in self.outline.points.values() if each.branch.is_loop)
        self._training_loops = [each for each in loops if any(map(each.side, self.training))]

    def _statements_on(self, stacks: tuple[Stack, ...]) -> set[int]:
        lines = {frame.line for stack in stacks for frame in stack if frame.file == self.path}
        return {max((first for first in self.statements if first <= line), default=0) for line in lines}

    def trains_at(self, statement: ast.stmt | ast.ExceptHandler) -> bool:
        return statement.lineno in self.training and not blocks_of(statement)

    def is_in_training_loop(self, line: int) -> bool:
        return any(each.side(line) for each in self._training_loops)

    def governed(self, point: BranchNode) -> Iterator[ast.stmt | ast.ExceptHandler]:
        """Yield the statements that a branch can run or skip."""
        return (each for line, each in self.statements.items() if point.branch.side(line))

    def tests_before(self, line: int, without: BranchNode | None) -> list[ast.expr]:
        """Return the conditions that decide whether a line is first reached, once its function has been called."""
        points = (each for each in self.outline.points.values() if each is not without and each.branch.kind == "if")
        return [test for each in points if each.line <= line and each.branch.side(line) for test in each.tests]

    def calls_at(self, line: int) -> list[str]:
        """Return the text of each call and subscript in the statement that begins on a line."""
        nodes = own_nodes(self.statements[line]) if line in self.statements else ()
        return [ast.unparse(each) for each in nodes if isinstance(each, ast.Call | ast.Subscript)]


def read_files(reader: SourceReader, code: TrainingCode) -> list[SourceFile]:
    """Return the files on the training's stacks, innermost first, and then the others of which lines have run."""
    on_stacks = [frame.file for stack in (*code.backward, *code.steps) for frame in stack]
    files, room = [], MOST_LINES
    for path in dict.fromkeys([*on_stacks, *dict(code.runs)]):
        tree, lines = reader.parse(path) or (None, [])
        if tree and len(lines) <= room and (path in on_stacks or any(map(_OF_INTEREST.search, lines))):
            files.append(SourceFile(path, tree, code))
            room -= len(lines)
    return files
