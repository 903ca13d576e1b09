"""Renders `hangdog status` for one run: one screen at any size, with the unusual ranks first."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from ..model.nodes import name_nodes
from ..model.notices import merge_notices
from ..model.ranks import name_ranks
from ..model.report import Report
from ..model.status import RankStatus, Resume, Status, time_spent
from ..model.units import duration
from . import words
from .console import STYLES, styled

MOST_ROWS = 8
MOST_NOTES = 3
LEAST_SHARE = 0.005  # of the time, for a part to be listed
SILENT, LIKELY_HUNG, WAY_OUT = "not reporting", "likely hung", "stalled with a way out"  # also in JSON
_QUIET = ("hung", LIKELY_HUNG, "stalled", WAY_OUT)
_WORST_FIRST = (
    "hung",
    "crashed",
    "killed",
    LIKELY_HUNG,
    "stalled",
    WAY_OUT,
    SILENT,
    "stopped",
    "restarting",
    "starting",
    "running",
    "finished",
)
STATE_STYLES = {
    **STYLES,
    "killed": "bold red",
    SILENT: "bold yellow",
    WAY_OUT: "bold yellow",
    "running": "bold green",
    "finished": "bold green",
}


class _Kind(NamedTuple):
    """Holds what the ranks in one row of the status table have in common."""

    state: str
    phase: str | None
    waiting: str | None
    slow: bool
    steps: int | None  # only of ranks that stand still: the nodes of a moving job report at different steps


def render(
    statuses: Sequence[Status], silent: Collection[str], incidents: Sequence[tuple[Path, Report]]
) -> RenderableType:
    """Render the nodes' statuses and the run's incidents. `silent` names the nodes that no longer report."""
    states = [_state(status, silent) for status in statuses]
    parts: list[RenderableType] = [_headline(statuses, states)]
    if any(status.ranks for status in statuses):
        parts += ["", *_ranks(statuses, states)]
    parts += _time(statuses)
    drills = {status.drill.partition(":")[0]: status.drill for status in statuses if status.drill}
    if notes := [
        *_notices(statuses, silent),
        *(styled(each, most=300) for each in drills.values()),
        *_incidents(incidents),
    ]:
        parts += ["", *notes]
    return Group(*parts)


def resumes(known: Sequence[Resume]) -> Iterator[Text]:
    """Render a run's latest resumes, each with its first differences."""
    if earlier := known[:-MOST_NOTES]:
        inexact = len([each for each in earlier if not each.exact])
        yield styled(f"{words.count(len(earlier), 'earlier resume')} ({inexact} not exact), then:", "dim")
    for each in known[-MOST_NOTES:]:
        outcome = "exact" if each.exact else "the job was ended" if each.stopped else "not exact"
        yield styled(f"resume after step {each.step}: {outcome}", "green" if each.exact else "bold yellow")
        shown, rest = words.first(each.differences, MOST_NOTES)
        yield from (styled(f"  {difference}", most=200) for difference in shown)
        if rest:
            yield styled(f"  and {words.count(rest, 'more difference')}", "dim")


def worst_state(statuses: Sequence[Status], silent: Collection[str]) -> str:
    return min((_state(status, silent) for status in statuses), key=_WORST_FIRST.index, default="unknown")


def label(state: str) -> str:
    """Return the text that `hangdog status` prints for a job's state, such as `running` or `stalled, may recover`."""
    return "stalled, may recover" if state == WAY_OUT else state


def _state(status: Status, silent: Collection[str]) -> str:
    if status.node in silent:
        return SILENT
    return LIKELY_HUNG if status.likely_hung else WAY_OUT if status.has_way_out else status.state


def _headline(statuses: Sequence[Status], states: Sequence[str]) -> Text:
    if not statuses:
        return styled("hangdog: no node has reported", "bold")
    state = min(states, key=_WORST_FIRST.index)
    worst = [status for status, its in zip(statuses, states, strict=True) if its == state]
    ranks = sum(len(status.ranks) for status in statuses)
    facts = [f"{words.count(ranks, 'rank')}, {words.count(len(statuses), 'node')}"]
    if state in ("running", *_QUIET):
        facts.append(f"last progress {duration(min(status.quiet_s for status in worst))} ago")
    if restarts := max(status.attempt for status in statuses):
        facts.append(words.count(restarts, "restart"))
    if codes := [status.exit_status for status in worst if status.exit_status is not None]:
        facts.append(f"exit status {max(codes, key=abs)}")
    where = f" on {words.count(len(worst), 'node')}" if len(worst) < len(statuses) else ""
    return styled(f"hangdog: {label(state)}{where}", STATE_STYLES.get(state, "bold")) + styled("  " + ", ".join(facts))


def _ranks(statuses: Sequence[Status], states: Sequence[str]) -> Iterator[RenderableType]:
    usual_rate = median([rank.rate for status in statuses for rank in status.ranks if rank.rate] or [0])
    groups: dict[_Kind, list[tuple[str, RankStatus]]] = defaultdict(list)
    for status, state in zip(statuses, states, strict=True):
        for rank in status.ranks:
            slow = rank.rate is not None and rank.rate < usual_rate / 2
            still = rank.waiting is not None or state in _QUIET
            groups[_Kind(state, rank.phase, rank.waiting, slow, rank.steps if still else None)].append(
                (status.node, rank)
            )
    kinds = sorted(groups, key=lambda kind: (len(groups[kind]), _WORST_FIRST.index(kind.state)))
    shown = kinds if len(kinds) <= MOST_ROWS else [*kinds[: MOST_ROWS - 1], kinds[-1]]
    rows = [_row(kind, groups[kind], mixed=len(set(states)) > 1) for kind in shown]
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    table = Table(*headings, box=None, pad_edge=False, header_style="dim")
    for row in rows:
        table.add_row(*(styled(row[heading], most=80) for heading in headings))
    yield table
    if rest := sum(len(members) for kind, members in groups.items() if kind not in shown):
        yield styled(f"and {words.count(rest, 'more rank')}; --json lists every one", "dim")


def _row(kind: _Kind, members: Sequence[tuple[str, RankStatus]], mixed: bool) -> dict[str, str]:
    nodes = {node for node, _ in members}
    ranks = [rank for _, rank in members]
    numbers = {rank.rank for rank in ranks if rank.rank is not None}
    unnumbered = f"pid {ranks[0].pid}" if len(ranks) == 1 else f"{len(ranks):,} processes"
    rates = [rank.rate for rank in ranks if rank.rate is not None]
    return {
        "who": name_ranks(numbers) if len(numbers) == len(ranks) else unnumbered,
        "node": min(nodes) if len(nodes) == 1 else words.count(len(nodes), "node"),
        "state": label(kind.state) if mixed else "",
        "step": _span([rank.steps for rank in ranks]),
        "batch": _span([rank.batches for rank in ranks]),
        "steps/s": f"{median(rates):,.2f}{' (slow)' if kind.slow else ''}" if rates else "",
        "phase": kind.phase or "",
        "waiting on": kind.waiting or "",
    }


def _time(statuses: Sequence[Status]) -> Iterator[RenderableType]:
    split, costliest = time_spent(statuses)
    if total := sum(split.values()):
        table = Table("time", "share", "", "costliest line", box=None, pad_edge=False, header_style="dim")
        for part, seconds in sorted(split.items(), key=lambda pair: -pair[1]):
            at = costliest.get(part)
            line = f"{words.place(at.location, short=True)} ({duration(at.seconds)})" if at else ""
            if seconds / total >= LEAST_SHARE:
                table.add_row(part, f"{seconds / total:.0%}", duration(seconds), styled(line, most=100))
        yield from ("", table)


def _span(numbers: Sequence[int]) -> str:
    return "-".join(map(str, sorted({min(numbers), max(numbers)})))


def _notices(statuses: Sequence[Status], silent: Collection[str]) -> Iterator[Text]:
    if silent:
        note = f"{name_nodes(silent)} (the figures are the last that arrived)"
        yield styled(f"{SILENT}: ", "bold yellow") + styled(note, most=200)
    notices = [notice for status in statuses for notice in status.all_notices]
    seen = Counter(notice.identity for notice in notices)
    rarest, rest = words.first(sorted(merge_notices(notices), key=lambda each: seen[each.identity]), MOST_NOTES)
    for notice in rarest:
        title, _, text = words.notice(notice).partition(": ")
        nodes = notice.node if seen[notice.identity] == 1 else words.count(seen[notice.identity], "node")
        yield styled(f"{title}: ", "bold yellow") + styled(text if notice.ranks else f"{nodes}: {text}", most=600)
    if rest:
        yield styled(f"and {words.count(rest, 'more notice')}", "dim")


def _incidents(incidents: Sequence[tuple[Path, Report]]) -> Iterator[Text]:
    if len(incidents) > MOST_NOTES:
        yield styled(f"{words.count(len(incidents) - MOST_NOTES, 'earlier incident')}, then:", "dim")
    for folder, report in incidents[-MOST_NOTES:]:
        title = styled(f"incident {folder.name}: {words.title(report)}", STYLES.get(words.verdict(report), "bold"))
        yield title + styled(f"  {words.summary(report)}", most=120)
    if incidents:
        yield styled("more: ", "bold") + styled(str(incidents[-1][0] / "report.html"))
