"""Renders report.md, to paste into an issue.

Backslashes do not stop a forge from linking `#97` or notifying `@name`, so every word that is not plain becomes code.
"""

import re
from collections.abc import Callable, Sequence
from itertools import groupby

from ..model.report import Finding, Location, MergedStack, Position, Report
from . import words
from .text import printable

MOST_ITEMS = 8
LONGEST_TEXT = 600
LONGEST_ISSUE = 60_000  # GitHub refuses more than 65,536 characters
_PLAIN_WORD = re.compile(r"\(?[^\W_]+(?:[-'_/][^\W_]+|[.,]\d+)*[%),.;:]*|[),.;:]*")
_NUMBERED = re.compile(r"^(\d+)([.)])")


def render(report: Report) -> str:
    finding = report.findings[0] if report.findings else Finding("unknown", "")
    cause = f" `{finding.cause}`" if report.findings else ""
    blocks = [f"### hangdog: {words.verdict(report)}{cause}", _prose(words.summary(report))]
    if report.blind:
        blocks.insert(1, f"**Unseen:** {_prose(report.blind)}")
    if timing := words.timing(report):
        blocks.append(f"Reported {timing}.")
    if at := finding.diverged_at:
        blocks.append(f"**The ranks {words.diverged(at)}** {_location(at)}\n{_prose(words.routes(at))}")
    if finding.fix:
        blocks.append(f"**Fix:** {_prose(finding.fix)}")
    if report.way_out:
        blocks.append(f"**May recover:** {_prose(report.way_out)}")
    blocks += _section("Where the job is", report.positions, _position)
    blocks += _section("Who waits for whom", words.wait_sentences(report, MOST_ITEMS), _prose)
    blocks += _section("Evidence", words.facts(finding), _prose)
    blocks += _section("Lines to look at", words.other_places(finding), _location)
    blocks += _section("From the logs", finding.quotes, lambda q: f"{_code(f'{q.file}:{q.line}')} {_code(q.text)}")
    blocks += _section("Actions", report.actions, lambda action: _prose(f"{words.outcome(action)}: {action.text}"))
    blocks += _section("Assumed", words.assumptions(report), _prose)
    blocks += _section("Could not be seen", words.other_unseen(report), _prose)
    blocks += _section("Also found", report.findings[1:], lambda other: f"`{other.cause}` {_prose(other.summary)}")
    if report.stacks:
        blocks.append(_stacks(report.stacks, LONGEST_ISSUE - sum(map(len, blocks))))
    return "\n\n".join(blocks) + "\n"


def _fence(text: str, least: int) -> str:
    return "`" * max(least, 1 + max(map(len, re.findall("`+", text)), default=0))


def _code(text: str) -> str:
    text = words.clip(printable(text.strip()), LONGEST_TEXT // 2)
    fence = _fence(text, 1)
    return f"{fence} {text} {fence}" if "`" in text else text and f"{fence}{text}{fence}"


def _prose(text: str) -> str:
    pieces = []
    for index, part in enumerate(words.split_code(words.clip(printable(text), LONGEST_TEXT))):
        if index % 2:
            pieces.append(_code(part))
            continue
        for plain, run in groupby(part.split(), lambda word: bool(_PLAIN_WORD.fullmatch(word))):
            phrase = " ".join(run)
            core = phrase.rstrip(",.;:") if "(" in phrase else phrase.rstrip("),.;:")
            pieces.append(phrase if plain else _code(core) + phrase[len(core) :])
    joined = "".join(piece if piece[:1] in "),.;:" else f" {piece}" for piece in pieces)
    return _NUMBERED.sub(r"\1\\\2", joined.lstrip())


def _section(heading: str, items: Sequence[words.T], form: Callable[[words.T], str]) -> list[str]:
    shown, rest = words.first(items, MOST_ITEMS)
    lines = [f"- {form(item)}" for item in shown] + ([f"- and {rest:,} more"] if rest else [])
    return [f"**{heading}**", "\n".join(lines)] if lines else []


def _location(at: Location) -> str:
    return " ".join(filter(None, (_code(words.place(at, short=True)), _code(at.code), _prose(at.note))))


def _position(position: Position) -> str:
    who = _prose(position.who) + (" **(culprit)**" if position.culprit else "")
    where = f" at {_location(position.location)}" if position.location else ""
    return f"{who}: {_code(words.activity(position))}{where}"


def _stacks(stacks: Sequence[MergedStack], room: int) -> str:
    lines: list[str] = []
    for index, stack in enumerate(stacks):
        block = [f"{stack.who}  {words.count(stack.threads, 'thread')}  {stack.doing}"]
        block += [f"  {words.place(at, short=True)}  {at.code.strip()}".rstrip() for at in stack.frames]
        block = [words.clip(printable(line), LONGEST_TEXT // 2) for line in block]
        room -= sum(len(line) + 1 for line in block)
        if room < 0:
            lines.append(f"and {words.count(len(stacks) - index, 'more stack')} in report.json")
            break
        lines += block
    text = "\n".join(lines)
    fence = _fence(text, 3)
    return f"<details><summary>Stacks, innermost call first</summary>\n\n{fence}text\n{text}\n{fence}\n\n</details>"
