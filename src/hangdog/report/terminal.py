"""Prints a report on one screen. rich is imported only when there is one to print, to keep a supervisor small."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, TextIO

from ..model.base import Quote
from ..model.report import Finding, Location, Position, Report
from . import words
from .console import STYLES, columns, paragraph, show, styled, write
from .text import printable

if TYPE_CHECKING:
    from rich.text import Text

SCREEN_LINES = 40
# From roomy to tight: how many items of each list are shown, and how many characters of each item.
_ALLOWANCES = ((8, 400), (5, 300), (3, 200), (2, 150), (1, 100), (1, 60), (1, 30))


def print_line(text: str, stream: TextIO) -> None:
    """Print a notice or a warning after the prefix `hangdog: `."""
    write(f"hangdog: {printable(text)}\n", stream)


def print_report(report: Report, stream: TextIO, more: str = "") -> None:
    """Print a report, shortened to fit one screen. Its last line ends with `more`, which is usually a path."""
    for items, characters in _ALLOWANCES:
        lines = _Screen(report, columns(stream), items, characters).lines()
        if len(lines) < SCREEN_LINES:
            break
    pointers = [f"hangdog causes {finding.cause}" for finding in report.findings[:1]] + ([more] if more else [])
    if pointers:  # never wrapped, so that it can be copied
        lines.append(styled("more: ", "bold") + styled(" · ".join(pointers), most=8192))
    show(lines, stream)


def print_reminder(report: Report, stream: TextIO, more: str) -> None:
    """Print the verdict and the fix again, since the output of a job that is ended can scroll them away."""
    width, fix = columns(stream), report.findings[0].fix if report.findings else ""
    ended = styled(
        f"hangdog: ended the job, which was {words.title(report)}", STYLES.get(words.verdict(report), "bold")
    )
    lines = [
        *paragraph(styled(""), ended, width),
        *paragraph(styled(""), styled(words.summary(report), most=1600), width),
    ]
    lines += paragraph(styled("fix: ", "bold green"), styled(fix, most=2400), width) if fix else ()
    show(lines + ([styled("more: ", "bold") + styled(more, most=8192)] if more else []), stream)


def print_stacks(report: Report, stream: TextIO) -> None:
    """Print each of the report's merged stacks in full, innermost frame first."""
    blocks = [
        [
            styled(stack.who, "bold") + styled(f"  {words.count(stack.threads, 'thread')}  {stack.doing}"),
            *(styled(f"  {words.place(at)}", "cyan") + styled(f"  {at.code.strip()}") for at in stack.frames),
        ]
        for stack in report.stacks
    ]
    show(_spaced(blocks) or [styled("hangdog: no stack could be read")], stream)


def print_variables(frames: Sequence[tuple[str, Location | None, Mapping[str, str]]], stream: TextIO) -> None:
    """Print each frame's variables below its thread and line. An entry without a line is only a message."""
    blocks = [
        [
            styled(who, "bold") + styled(f"  {words.place(at, short=True)}" if at else "", "cyan"),
            *(styled(f"  {name} = {value}", most=200) for name, value in variables.items()),
        ]
        for who, at, variables in frames
    ]
    show([styled(""), *(_spaced(blocks) or [styled("hangdog: no stuck frame has variables")])], stream)


def _spaced(blocks: Sequence[Sequence[Text]]) -> list[Text]:
    return [line for block in blocks if block for line in (styled(""), *block)][1:]


class _Screen:
    def __init__(self, report: Report, width: int | None, items: int, characters: int) -> None:
        self.report = report
        self.finding = report.findings[0] if report.findings else Finding("unknown", "")
        self.width = width
        self.items = items
        self.characters = characters
        self.positions, self.other_positions = words.first(report.positions, max(items, 2))

    def lines(self) -> list[Text]:
        waits = words.wait_sentences(self.report, max(self.items, 2))
        chain = self.listed("  ", waits, lambda text: self.text(text, scale=2))
        blocks = [self.head(), self.divergence(), self.table(), chain, self.grounds(), self.advice()]
        return _spaced([list(block) for block in blocks])

    def text(self, text: str, style: str = "", scale: int = 1) -> Text:
        return styled(text, style, self.characters * scale)

    def listed(
        self, label: str, entries: Sequence[words.T], form: Callable[[words.T], Text], most: int = 0
    ) -> Iterator[Text]:
        shown, rest = words.first(entries, most or self.items)
        for index, entry in enumerate(shown):
            tail = styled(f"  (and {rest:,} more)" if rest and index == len(shown) - 1 else "", "dim")
            yield from paragraph(styled(label, "bold"), form(entry) + tail, self.width)

    def head(self) -> Iterator[Text]:
        verdict = styled(f"hangdog: {words.title(self.report)}", STYLES.get(words.verdict(self.report), "bold"))
        yield from paragraph(styled(""), verdict + styled(f"  {words.timing(self.report)}"), self.width)
        if self.report.blind:
            yield from self.listed("unseen: ", [self.report.blind], lambda text: self.text(text, scale=2))
        yield from paragraph(styled(""), self.text(words.summary(self.report), "bold", scale=4), self.width)

    def divergence(self) -> Iterator[Text]:
        if at := self.finding.diverged_at:
            yield from paragraph(styled(f"{words.diverged(at)} ", "bold red"), self.location(at), self.width)
            yield from self.listed("  ", list(filter(None, [words.routes(at)])), lambda text: self.text(text, scale=2))

    def table(self) -> Iterator[Text]:
        for functions in (True, False):  # their names are the first thing to go on a narrow screen
            rows = [self.cells(position, functions) for position in self.positions]
            widths = [max(cell.cell_len for cell in column) for column in zip(*rows, strict=True)]
            if in_columns := self.width is None or sum(widths) + 2 * len(widths) <= self.width:
                break
        for position, row in zip(self.positions, rows, strict=True):
            mark = styled("> " if position.culprit else "  ", "bold red")
            if in_columns:
                padded = (cell + styled(" " * (room - cell.cell_len)) for cell, room in zip(row, widths, strict=True))
                yield mark + styled("  ").join(padded)
                continue
            yield from paragraph(mark, styled("  ").join(row[:2]), self.width)
            if position.location:
                yield from paragraph(styled("      "), styled("  ").join(row[2:]), self.width)
        if self.other_positions:
            yield styled(f"  and {words.count(self.other_positions, 'more position')}", "dim")

    def cells(self, position: Position, function: bool) -> list[Text]:
        at = position.location
        return [
            self.text(position.who, "bold red" if position.culprit else "bold"),
            self.text(words.activity(position)),
            self.text(words.place(at, short=True, function=function) if at else "", "cyan"),
            styled(at.code.strip() if at else "", most=min(self.characters, 100)),
        ]

    def grounds(self) -> Iterator[Text]:
        in_table = {(at.file, at.line) for position in self.positions if (at := position.location)}
        yield from self.listed("  - ", words.facts(self.finding), self.text)
        yield from self.listed("  at ", words.places_beside(self.finding, in_table), self.location)
        yield from self.listed("  log ", self.finding.quotes, self.quote)

    def quote(self, quote: Quote) -> Text:
        return self.text(f"{quote.file.rpartition('/')[2]}:{quote.line}", "cyan") + self.text(f"  {quote.text.strip()}")

    def location(self, at: Location) -> Text:
        parts = (self.text(words.place(at, short=True), "cyan"), self.text(at.code.strip()))
        return styled("  ").join(filter(None, (*parts, self.text(at.note and f"({at.note})", "dim"))))

    def advice(self) -> Iterator[Text]:
        report, brief = self.report, min(self.items, 2)
        if self.finding.fix:
            yield from paragraph(styled("fix: ", "bold green"), self.text(self.finding.fix, scale=6), self.width)
        if report.way_out:
            yield from self.listed("may recover: ", [report.way_out], lambda text: self.text(text, scale=2))
        for action in report.actions[-self.items :]:  # the latest say what has become of the job
            yield from self.listed(f"{words.outcome(action)[:20]}: ", [action.text], self.text)
        yield from self.listed("assumed: ", words.uncertain_assumptions(report), self.text, brief)
        yield from self.listed("unseen: ", words.other_unseen(report), self.text, brief)
        yield from self.listed("also: ", report.findings[1:], self.aside)

    def aside(self, finding: Finding) -> Text:
        line = self.text(f"[{finding.cause}] {finding.summary}")
        if self.width:
            line.truncate(self.width - len("also: "), overflow="ellipsis")
        return line
