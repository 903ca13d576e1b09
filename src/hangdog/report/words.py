"""Builds the phrases that several outputs share, so that all say the same. They are raw text: escape them."""

import re
from collections.abc import Collection, Sequence
from typing import TypeVar

from msgspec.structs import replace

from ..libraries import is_users as is_users  # for the page's template
from ..model.grades import Grade, grade_of
from ..model.notices import Notice
from ..model.report import Action, Divergence, Finding, Link, Location, Position, Report
from ..model.units import duration

T = TypeVar("T")

MEANINGS = {
    "hung": "The job cannot go on by itself.",
    "likely hung": "The job cannot go on by itself, unless one of the assumptions listed here is wrong.",
    "stalled": "The job has been quiet for too long, though something could still wake it.",
    "crashed": "The job died.",
    "healthy": "The job is moving.",
    "inconclusive": "The evidence does not say whether the job is stuck.",
}
_ENDINGS = {"cycle": ": a cycle.", "dead-end": ": a dead end.", "may-move": ", which may still move.", None: "."}
_PLURAL = re.compile(r"(ranks|workers|threads|processes|nodes|all|(?!1 )\d+) ")


def clip(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 3] + "..."


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def first(items: Sequence[T], most: int) -> tuple[Sequence[T], int]:
    """Return the first `most` items, and how many that leaves out."""
    return items[:most], max(0, len(items) - most)


def split_code(text: str) -> list[str]:
    """Split text at backticks, into prose at even indices and code at odd ones."""
    return re.split(r"(?<![`\w])`([^`]+)`(?!`)", text)


def verdict(report: Report) -> str:
    return "likely hung" if grade_of(report) is Grade.LIKELY else report.verdict


def meaning(report: Report) -> str:
    if report.way_out:
        return "A part of the job is stuck, and the job may recover from that by itself."
    return MEANINGS[verdict(report)]


def assumptions(report: Report) -> list[str]:
    """Return the text of each assumption behind the verdict. An earlier release's report has only the texts."""
    return [each.text for each in report.assumed] or report.assumptions


def uncertain_assumptions(report: Report) -> list[str]:
    """Return the text of each assumption behind the verdict that could be wrong."""
    return [each.text for each in report.assumed if each.can_err] if report.assumed else report.assumptions


def title(report: Report) -> str:
    """Return the verdict and the main cause, such as `hung [uneven-data]`."""
    return f"{verdict(report)} [{report.findings[0].cause}]" if report.findings else verdict(report)


def summary(report: Report) -> str:
    return report.findings[0].summary if report.findings else report.ending or meaning(report)


def other_unseen(report: Report) -> list[str]:
    """Return the report's notes on what could not be inspected, except the main one, which is printed at the top."""
    return [each for each in report.unseen if each != report.blind]


def timing(report: Report) -> str:
    """Return a phrase such as `3 s after the last step (step 45)`, or as much of that as is known."""
    if report.quiet_s is None:
        return f"after step {report.step}" if report.step else ""
    if report.step:
        return f"{duration(report.quiet_s)} after the last step (step {report.step})"
    return f"after {duration(report.quiet_s)} without progress"


def place(location: Location, *, short: bool = False, function: bool = True) -> str:
    """Format a location as `train.py:32 in one_epoch`. `short` keeps a file's name, or its path in a package."""
    path = location.file
    if short:
        _, library, inside = path.rpartition("-packages/")
        path = inside if library else path.rpartition("/")[2]
    return f"{path}:{location.line}" + (f" in {location.function}" if function and location.function else "")


def notice(told: Notice) -> str:
    """Return a notice as one paragraph, with its first location unless the summary has that."""
    where = [each for at in told.locations[:1] if (each := place(at, short=True, function=False)) not in told.summary]
    return " ".join(
        [f"notice [{told.kind}]: {told.summary}", *(f"Look at {each}." for each in where), told.fix]
    ).strip()


def diverged(at: Divergence) -> str:
    return "diverged at" if at.certain else "probably diverged at"


def routes(at: Divergence) -> str:
    """Describe what each rank did at an `if` or loop, such as `Rank 1 took this branch; rank 0 did not.`"""
    went = "; ".join(f"{route.who} {route.did}" for route in at.routes)
    sentences = [went[:1].upper() + went[1:], " and on ".join(at.depends_on)]
    return " ".join(
        f"{opening}{text}." for opening, text in zip(("", "It depends on "), sentences, strict=True) if text
    )


def other_places(finding: Finding) -> list[Location]:
    """Return a finding's source lines, except the `if` or loop where the ranks diverged, which is printed first."""
    fork = finding.diverged_at
    return [at for at in finding.locations if not fork or (at.file, at.line) != (fork.file, fork.line)]


def places_beside(finding: Finding, shown: Collection[tuple[str, int]]) -> list[Location]:
    """Return a finding's locations that are not among the lines `shown`, or that add a note to one of them."""
    places = ((at, (at.file, at.line) in shown) for at in other_places(finding))
    kept = ((at, twice) for at, twice in places if not twice or (at.note and "wait" not in at.note))
    return [replace(at, code="") if twice else at for at, twice in kept]


def activity(position: Position) -> str:
    context = "; ".join(part for part in (position.call, position.phase) if part)
    return f"{position.doing} ({context})" if context else position.doing


def outcome(action: Action) -> str:
    return action.kind if action.done else f"{action.kind} not done"


def facts(finding: Finding) -> list[str]:
    """Return a finding's lines of evidence, except those that its summary or another line already says."""
    plain = {line: line.lower().rstrip(".") for line in finding.evidence}
    said = [finding.summary.lower().rstrip("."), *plain.values()]
    return [line for line, text in plain.items() if not any(text in other and text != other for other in said)]


def wait_sentences(report: Report, most: int) -> list[str]:
    """Return sentences on who waits for whom, omitting the calls that the report's first `most` positions show."""
    chain = report.findings[0].chain if report.findings else []
    if len(chain) == 1 and (chain[0].fate or chain[0].waiter == chain[0].target):
        return []
    shown = {position.who for position in report.positions[:most]}
    return waits([replace(link, via="") if link.waiter in shown else link for link in chain], most)


def waits(chain: Sequence[Link], most: int) -> list[str]:
    """Return a sentence for each unbroken path of waits. A path of more than `most` links loses its middle."""
    paths: list[list[Link]] = []
    for link in chain:
        if paths and paths[-1][-1].end is None and paths[-1][-1].target == link.waiter:
            paths[-1].append(link)
        else:
            paths.append([link])
    return [_sentence(path, max(most, 2)) for path in paths]


def _sentence(path: Sequence[Link], most: int) -> str:
    shown = path if len(path) <= most else path[: most - 1]
    text = f"{path[0].waiter} " + ", which ".join(map(_clause, shown))
    if len(shown) < len(path):
        text += f", and so on through {count(len(path) - most, 'more wait')} to {path[-1].waiter}"
        text += f", which {_clause(path[-1])}"
    return text + (f", which {path[-1].fate}." if path[-1].fate else _ENDINGS[path[-1].end])


def _clause(link: Link) -> str:
    verb, itself = ("wait", "each other") if _PLURAL.match(link.waiter) else ("waits", "itself")
    return f"{verb} for {itself if link.target == link.waiter else link.target}" + (
        f" ({link.via})" if link.via else ""
    )
