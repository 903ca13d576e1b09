"""Renders the page of a whole run: its pace, where its time went, and what happened when. It needs no network."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from ..model.notices import merge_notices
from ..model.pace import PARTS, Span, Split, thin
from ..model.report import Location, Report
from ..model.status import Status, time_spent
from ..model.units import duration
from . import html, words
from .page import timeline
from .status import label

MOST_ROWS, MOST_COLUMNS, MOST_EVENTS = 16, 1024, 300
LEAST_BARS, STEPS_PER_BAR = 24, 5  # With fewer steps in each, the bars would show only when a step ended.


@dataclass(frozen=True)
class _Event:
    time: float
    lane: str
    title: str
    text: str = ""
    fix: str = ""
    locations: Sequence[Location] = ()
    report: str = ""


@dataclass(frozen=True)
class _Rank:
    number: int | None
    node: str
    shares: list[float]


def render(
    name: str,
    state: str,
    statuses: Sequence[Status],
    earlier: Sequence[Status],
    incidents: Sequence[tuple[Path, Report]],
) -> str:
    """Render a run from its nodes' statuses. Those of `earlier` launches add only to its history."""
    every = [*earlier, *statuses]
    spans = _history(every)
    events = _events(every, incidents)
    times = [*(each.start for each in spans), *(each.end for each in spans), *(each.time for each in events)]
    axis = timeline.TimeAxis(min(times, default=0), max(times, default=0))
    ranks = [_Rank(each.rank, status.node, _shares(each.time)) for status in statuses for each in status.ranks]
    ranks = sorted((each for each in ranks if any(each.shares)), key=lambda each: each.number or 0)
    split, costliest = time_spent(statuses)
    facts = [words.count(sum(len(status.ranks) for status in statuses), "rank"), words.count(len(statuses), "node")]
    return html.template("run.html").render(
        name=name,
        state=label(state),
        facts=[*facts, words.count(spans[-1].step, "step"), duration(axis.end - axis.start)] if spans else facts,
        parts=PARTS,
        split=[(part, split[part], share) for part, share in zip(PARTS, _shares(split), strict=True) if share],
        costliest=costliest,
        axis=axis,
        pace=timeline.pace_chart(spans, axis) if spans else None,
        over_time=timeline.stacked(timeline.time_columns(spans, axis)),
        events=events[-MOST_EVENTS:],
        events_left_out=max(len(events) - MOST_EVENTS, 0),
        ranks=ranks,
        rows=ranks if len(ranks) <= MOST_ROWS else _oddest_first(ranks)[: MOST_ROWS // 2],
        over_ranks=timeline.stacked(_rank_columns(ranks)) if len(ranks) > MOST_ROWS else None,
        duration=duration,
        utc=timeline.utc,
    )


def _history(statuses: Sequence[Status]) -> list[Span]:
    """Return the spans of all launches in order. Of nodes or launches that ran side by side, only one counts."""
    spans: list[Span] = []
    # A spare, or a node whose ranks never began, has a history too, so those with more steps come first.
    for status in sorted(statuses, key=lambda status: -sum(span.steps for span in status.history)):
        spans += [new for new in status.history if all(new.end <= old.start or old.end <= new.start for old in spans)]
    spans.sort(key=lambda span: span.start)
    return thin(thin(spans), max(LEAST_BARS, sum(span.steps for span in spans) // STEPS_PER_BAR))


def _events(statuses: Sequence[Status], incidents: Sequence[tuple[Path, Report]]) -> list[_Event]:
    last = max((status.time for status in statuses), default=0.0)  # for what an earlier release has not dated
    notices = merge_notices(notice for status in statuses for notice in status.all_notices)
    events = [
        _Event(each.time or last, "notice", each.kind, each.summary, each.fix, each.locations[:1]) for each in notices
    ]
    events += [_Event(time, "restart", "restart") for status in statuses for time in status.restarts]
    for folder, report in incidents:
        locations = report.findings[0].locations[:1] if report.findings else []
        title, text = words.title(report), words.summary(report)
        events.append(_Event(report.time or last, "incident", title, text, "", locations, str(folder / "report.html")))
    return sorted(events, key=lambda each: each.time)


def _shares(split: Split) -> list[float]:
    return [split.get(part, 0.0) / (sum(split.values()) or 1) for part in PARTS]


def _oddest_first(ranks: Sequence[_Rank]) -> list[_Rank]:
    """Order ranks by how far their shares lie from the medians."""
    usual = [median(column) for column in zip(*(each.shares for each in ranks), strict=True)]
    return sorted(ranks, key=lambda each: -math.dist(each.shares, usual))


def _rank_columns(ranks: Sequence[_Rank]) -> list[timeline.Column]:
    """Return a column for each rank. Where they are too many, the oddest of some neighbours stands for them."""
    size = math.ceil(len(ranks) / MOST_COLUMNS)
    order = {id(each): index for index, each in enumerate(_oddest_first(ranks))}
    groups = [ranks[first : first + size] for first in range(0, len(ranks), size)]
    edges = [round(100 * index / len(groups), 3) for index in range(len(groups) + 1)]
    oddest = (min(group, key=lambda each: order[id(each)]) for group in groups)
    return [(edges[index], edges[index + 1], each.shares) for index, each in enumerate(oddest)]
