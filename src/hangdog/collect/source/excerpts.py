"""Prepares source lines for a report: a line's whole statement and the lines around it, with secrets masked."""

import ast
import copy
import functools

from ..secrets import HIDDEN, scrub_source
from .syntax import own_nodes

LONGEST_LINE = 160
LONGEST_STATEMENT = 100  # what a terminal shows
LINES_AROUND = 2
MOST_LINES = 8  # on either side, of a long statement


class Excerpt:
    def __init__(self, tree: ast.AST, lines: list[str], statement: ast.AST, number: int) -> None:
        """Prepare to quote the source around line `number`. `tree` must span all the lines that are to be shown."""
        self._strings, self._lines, self._statement, self._number = _inside_strings(tree), lines, statement, number
        self.line = self._masked(number).strip()[:LONGEST_LINE]

    def whole_statement(self) -> str:
        """Return a statement of several lines as one line, without its block, and shortened if it is long."""
        first, last = _span(self._statement)
        if first == last or self._number > last:
            return ""
        text = scrub_source(_header(self._statement))
        if len(text) <= LONGEST_STATEMENT:
            return text
        end = self.line[: LONGEST_STATEMENT // 2] if first < self._number < last else text[-LONGEST_STATEMENT // 3 :]
        return f"{text[: LONGEST_STATEMENT - len(end) - 5]} ... {end}"

    def lines_around(self) -> tuple[tuple[int, str], ...]:
        """Return the statement's lines and a few on either side, each with its number."""
        (first, last), number = _span(self._statement), self._number
        first = max(min(first or number, number) - LINES_AROUND, number - MOST_LINES, 1)
        last = min(max(last, number) + LINES_AROUND, number + MOST_LINES, len(self._lines))
        return tuple((each, self._masked(each)[:LONGEST_LINE]) for each in range(first, last + 1))

    def _masked(self, number: int) -> str:
        """Return a line with secrets masked, and with any part hidden that continues a multi-line string."""
        text = self._lines[number - 1].rstrip()
        if (end := self._strings.get(number)) is not None:
            indent = text[: len(text) - len(text.lstrip())]
            text = f'{indent}"{HIDDEN}"{text.encode()[end:].decode() if end >= 0 else ""}'
        return scrub_source(text)


def _span(statement: ast.AST) -> tuple[int, int]:
    """Return a statement's first and last line, without any block below it."""
    if not isinstance(statement, ast.stmt):
        return 0, 0
    if not hasattr(statement, "body") and not hasattr(statement, "cases"):
        return statement.lineno, statement.end_lineno or statement.lineno
    if not isinstance(statement, ast.If | ast.For | ast.AsyncFor | ast.While | ast.With | ast.AsyncWith):
        return statement.lineno, statement.lineno
    return statement.lineno, max(getattr(node, "end_lineno", 0) for node in own_nodes(statement))


def _header(statement: ast.AST) -> str:
    if hasattr(statement, "body"):
        statement = copy.copy(statement)
        vars(statement).update(body=[ast.Pass()], orelse=[])
    return ast.unparse(statement).partition("\n")[0]


@functools.lru_cache(maxsize=1)
def _inside_strings(tree: ast.AST) -> dict[int, int]:
    """Map each line that starts inside a multi-line string to the column where the string ends, or -1 if it goes on."""
    ends: dict[int, int] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant | ast.JoinedStr) and (last := node.end_lineno or 0) > node.lineno:
            ends |= dict.fromkeys(range(node.lineno + 1, last), -1)
            ends.setdefault(last, node.end_col_offset or -1)
    return ends
