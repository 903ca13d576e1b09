"""Renders `hangdog status` for a folder of runs: each run, and the time lost by cause, line and node."""

import os
import time
from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType
from rich.table import Column, Table

from ..model.runs import Overview, Run, Tally
from ..model.units import duration
from . import words
from .console import styled
from .status import STATE_STYLES, label

MOST_RUNS = 20
MOST_ROWS = 5
LONGEST_NAME = 60


def render(overview: Overview, folder: str) -> RenderableType:
    blocks: list[list[RenderableType]] = [[_headline(overview)], list(_runs(overview.runs, folder))]
    for heading, tallies in (("cause", overview.by_cause), ("line", overview.by_line), ("node", overview.by_node)):
        blocks.append(list(_tallies(heading, tallies, has_gpus=bool(overview.total.gpu_hours_lost))))
    damaged, rest = words.first(overview.damaged, MOST_RUNS)
    blocks.append([styled("skipped: ", "bold yellow") + styled(f"{each.dir}: {each.reason}") for each in damaged])
    blocks[-1] += _more(rest, "damaged run")
    return Group(*[part for block in blocks if block for part in ("", *block)][1:])


def _headline(overview: Overview) -> RenderableType:
    total, runs = overview.total, words.count(len(overview.runs), "run")
    if not total.incidents:
        return styled(f"hangdog: {runs}", "bold") + styled("  no incidents")
    gpus = f" ({total.gpu_hours_lost:,.1f} GPU-hours)" if total.gpu_hours_lost else ""
    sums = f"{duration(total.lost_s)} lost{gpus}, at least {duration(total.saved_s)} saved"
    incidents = f"{words.count(total.incidents, 'incident')} in {total.runs:,} of them"
    return styled(f"hangdog: {runs}", "bold") + styled(f"  {incidents}: {sums}")


def _table(*headings: str) -> Table:
    columns = (Column(heading, overflow="fold") for heading in headings)
    return Table(*columns, box=None, pad_edge=False, header_style="dim")


def _runs(runs: Sequence[Run], folder: str) -> Iterator[RenderableType]:
    shown, rest = words.first(runs, MOST_RUNS)
    table = _table("run", "state", "last seen", "ranks", "incidents", "lost", "last cause")
    for run in shown:
        seen = time.strftime("%b %d %H:%M", time.localtime(run.time)) if run.time else ""
        trouble = [str(len(run.episodes)), duration(run.lost_s), run.episodes[-1].cause] if run.episodes else []
        state = styled(label(run.state), STATE_STYLES.get(run.state, ""))
        rest_of_row = map(styled, (seen, f"{run.ranks:,}", *trouble))
        table.add_row(styled(_end_of(os.path.relpath(run.dir, folder))), state, *rest_of_row)
    yield from [table] if shown else []
    yield from _more(rest, "earlier run")


def _tallies(heading: str, tallies: Sequence[Tally], has_gpus: bool) -> Iterator[RenderableType]:
    shown, rest = words.first(tallies, MOST_ROWS)
    table = _table(heading, "incidents", "runs", "lost", "saved", *(["GPU-hours lost"] if has_gpus else []))
    for each in shown:
        cells = [_end_of(each.name), f"{each.incidents:,}", f"{each.runs:,}", duration(each.lost_s)]
        cells += [duration(each.saved_s), *([f"{each.gpu_hours_lost:,.1f}"] if has_gpus else [])]
        table.add_row(*map(styled, cells))
    yield from [table] if shown else []
    yield from _more(rest, f"more {heading}")


def _end_of(name: str) -> str:
    return name if len(name) <= LONGEST_NAME else "..." + name[3 - LONGEST_NAME :]


def _more(count: int, noun: str) -> list[RenderableType]:
    return [styled(f"and {words.count(count, noun)}; --json lists every one", "dim")] if count else []
