"""The page of a whole run, in a browser."""

import functools
import random
from pathlib import Path

import pytest
from msgspec.structs import replace

from hangdog.model.notices import Notice
from hangdog.model.pace import PARTS, CostlyLine, Span, mean_split
from hangdog.model.report import Location
from hangdog.model.status import RankStatus, Status
from hangdog.report import run_page
from tests.support.reports import HOSTILE, uneven

BEGAN, DAY_S = 1_790_000_000, 86400
USUAL = dict(zip(PARTS, (0.01, 0.05, 0.6, 0.22, 0.07, 0.03, 0.02), strict=True))


@functools.cache
def month(world, restarts=3, text="Rank 412 keeps the other ranks waiting."):
    """Return the page of a million steps in 30 days, in which rank 412 is slow and the job slows down on day 20."""
    chance, statuses = random.Random(0), []
    for node in range(world // 8):
        ranks = []
        for rank in range(8 * node, 8 * node + 8):
            shares = USUAL | ({"data": 0.26, "waiting": 0.01} if rank == 412 else {})
            time = {part: 30 * DAY_S * share * chance.uniform(0.95, 1.05) for part, share in shares.items()}
            ranks.append(RankStatus(rank, 1, 1_000_000, time=time))
        status = Status(1, f"node{node}", 1, 0, 30, "finished", ranks=ranks, spent=mean_split([r.time for r in ranks]))
        status.costliest = {part: CostlyLine("/src/train.py", 40, text[:4], status.spent[part] / 2) for part in PARTS}
        statuses.append(status)
    first, width_s, step = statuses[0], 30 * DAY_S / 150, 0
    for index in range(150):
        steps, shares = (7500, USUAL) if index < 100 else (5000, USUAL | {"waiting": 0.72})
        seconds = tuple(width_s * share * chance.uniform(0.9, 1.1) for share in shares.values())
        step += steps
        first.history.append(Span(BEGAN + index * width_s, BEGAN + (index + 1) * width_s, step, steps, seconds))
    at = [Location("/src/data.py", 88, "read", text)]
    first.notices = [Notice("slow-rank", text, "Check its storage.", locations=at, time=BEGAN + 20 * DAY_S)]
    first.restarts = [BEGAN + 30 * DAY_S * (index + 1) / (restarts + 1) for index in range(restarts)]
    incidents = [
        (Path(f"run/incidents/{n}"), replace(uneven(), time=time - 60)) for n, time in enumerate(first.restarts)
    ]
    return run_page.render(text[:40], "finished", statuses, [], incidents)


def middle(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2


@pytest.mark.parametrize(("width", "scheme"), [(1100, "light"), (360, "dark")])
def test_pace_and_events_share_one_axis_and_the_odd_rank_comes_first(open_page, width, scheme):
    page = open_page(month(1024), width, color_scheme=scheme)
    assert "1,024 ranks · 128 nodes · 1,000,000 steps" in page.inner_text("header")
    fast, slow = (page.locator(".pace rect").nth(index).bounding_box() for index in (99, 100))
    assert slow["height"] / fast["height"] == pytest.approx(2 / 3, abs=0.03)
    assert middle(page.locator(".lane.notice a")) == pytest.approx(slow["x"], abs=1.5)
    assert middle(page.locator(".lane.restart a").nth(1)) == pytest.approx(middle(page.locator(".pace")), abs=1.5)
    assert page.locator(".lane.incident a").count() == 3
    assert page.locator(".row.rank b").first.inner_text() == "rank 412"
    page.click(".lane.notice a")
    assert "data.py:88" in page.inner_text(".event:target")


@pytest.mark.parametrize("world", [1024, 16384])
def test_the_page_stays_small(world):
    assert len(month(world, restarts=100).encode()) < 500_000


def test_the_jobs_text_is_never_markup(open_page):
    page = open_page(month(8, text=HOSTILE))
    assert page.locator("script, img").count() == 0
    assert page.locator(".row.rank").count() == 8


def test_a_status_of_an_earlier_release_gives_a_page():
    status = Status(1, "node", 1, BEGAN, 30, "finished", ranks=[RankStatus(0, 1, 45)], warnings=["/dev/shm is full"])
    text = run_page.render("run", "finished", [status], [], [])
    assert "No time was recorded" in text and "/dev/shm is full" in text


def test_the_history_is_that_of_the_nodes_that_trained_and_not_of_a_spare_beside_them():
    def status(node, start, end, steps):
        return Status(1, node, 1, BEGAN, 30, "finished", history=[Span(start, end, end, steps, (1,) * len(PARTS))])

    earlier = [status("spare", 0, 200, 0), status("lost", 1, 100, 99)]
    text = run_page.render("run", "finished", [status("new", 100, 200, 100)], earlier, [])
    assert text.count("1 steps per second") == 2
