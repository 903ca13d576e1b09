import io
from pathlib import Path
from typing import get_args

import pytest
from rich.console import Console

from hangdog.model.notices import Notice
from hangdog.model.status import RankStatus, State, Status
from hangdog.report.status import render
from tests.support.golden import assert_golden
from tests.support.reports import HOSTILE, filled, uneven


def shown(statuses, silent=(), incidents=(), width=110):
    Console(file=(screen := io.StringIO()), width=width, color_system=None).print(render(statuses, silent, incidents))
    return [line.rstrip() for line in screen.getvalue().splitlines()]


def cluster(nodes, state="running"):
    def ranks(node):
        return [RankStatus(8 * node + n, 100 + n, 900 + node % 3, 1800, 2.5, "training") for n in range(8)]

    return [Status(1, f"node{node}", 1, 0, 5, state, ranks=ranks(node)) for node in range(nodes)]


def test_a_large_job_shows_its_odd_ranks_first():
    statuses = cluster(2048)
    statuses[51].ranks[4].rate = 0.4
    statuses[51].notices = [Notice("running-out", "/dev/shm is 95% full.", node="node51")]
    incidents = [(Path(f"runs/7/incidents/{n}"), uneven()) for n in range(1, 6)]
    text = "\n".join(shown(statuses, {"node900"}, incidents)) + "\n"
    assert_golden(Path(__file__).parent / "snapshots" / "status.txt", text)


def test_one_screen_when_every_rank_differs():
    statuses = cluster(2048, "hung")
    for status in statuses[:1000]:
        status.warnings = [f"trouble on {status.node}"]
        for rank in status.ranks:
            rank.waiting = f"recv from {rank.rank + 1}"
    lines = shown(statuses, incidents=[(Path("1"), uneven())] * 500)
    assert len(lines) <= 30
    assert any("more ranks" in line for line in lines)
    assert any(line.startswith("ranks 80") for line in lines)


@pytest.mark.parametrize("state", get_args(State))
def test_every_state_even_before_there_are_ranks(state):
    assert shown([Status(1, "n", 1, 0, 5, state)])[0].startswith(f"hangdog: {state}")


def test_a_job_whose_nodes_are_silent_is_not_called_running():
    assert shown(cluster(1), {"node0"})[0] == "hangdog: not reporting  8 ranks, 1 node"
    assert shown([]) == ["hangdog: no node has reported"]


def test_the_jobs_text_stays_text():
    rank = RankStatus(None, 5, phase=HOSTILE, waiting=HOSTILE)
    status = Status(1, HOSTILE, 1, 0, 5, "hung", ranks=[rank], warnings=[HOSTILE])
    text = "".join(shown([status], {HOSTILE}, [(Path("1"), filled(HOSTILE))], width=1000))
    assert text.isprintable()
    assert text.count(r"\x1b[2J[bold red]x[/]") >= 6
