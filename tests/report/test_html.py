import msgspec
import pytest

from hangdog.model.collectives import Group, Membership, Operation
from hangdog.model.evidence import Evidence, Series, Snapshot
from hangdog.model.processes import Process
from hangdog.model.report import Link, Report
from hangdog.report import html
from hangdog.report.page import collectives, graph, plots
from tests.support.reports import HOSTILE, filled, uneven, uneven_evidence

NO_EVIDENCE = Evidence(1, "logs", has_clock=False)


@pytest.fixture
def opened(open_page):
    return lambda report, evidence, *args, **options: open_page(html.render(report, evidence), *args, **options)


@pytest.mark.parametrize(("world", "others"), [(2, "rank 1"), (16384, "ranks 1-16383")])
def test_the_page_shows_the_hang_at_any_size(opened, world, others):
    page = opened(uneven(world), uneven_evidence(world))
    fix = page.locator("#fix").bounding_box()
    assert fix["y"] + fix["height"] < 700
    assert page.locator(".box .name").all_text_contents() == [others, "rank 0"]
    assert page.locator(".box.culprit .name").all_text_contents() == ["rank 0"]
    assert page.locator(".arrow.cycle").count() == 2
    assert page.locator(".calls tr:first-child th").all_inner_texts() == ["", "rank 0", others]
    gather, reduce = page.locator(".differs td").all_inner_texts()
    assert "dist.all_gather(losses, loss)" in gather and "all_reduce" in reduce
    assert page.locator("figure").count() == page.locator("polyline.culprit").count() == 4
    assert "loss.backward()" in page.locator("#stacks").inner_text()
    assert len(page.content()) < 100_000


def test_light_and_dark(opened):
    def brightness(scheme):
        page = opened(uneven(), NO_EVIDENCE, color_scheme=scheme)
        return page.evaluate(
            "['backgroundColor', 'color'].map(name => +getComputedStyle(document.body)[name].match(/\\d+/)[0])"
        )

    (paper, ink), (dark_paper, dark_ink) = brightness("light"), brightness("dark")
    assert min(paper - ink, dark_ink - dark_paper) > 180


def test_the_jobs_text_stays_text_even_on_a_phone(opened):
    def elements(text):
        page = opened(filled(text, 3), uneven_evidence(2, text), width=380)
        return page, page.evaluate("[...document.querySelectorAll('*')].map(e => e.tagName + e.getAttributeNames())")

    page, hostile = elements(HOSTILE)
    assert hostile == elements("plain")[1]
    assert "<script>window.ran=1</script><img src=x onerror='window.ran=1'>\"{{ 7*7 }}\"" in page.inner_text("h1")
    assert "\u202e" not in page.content()


@pytest.mark.parametrize("verdict", ["healthy", "inconclusive"])
def test_a_report_without_a_finding_has_no_empty_section(opened, verdict):
    page = opened(Report(1, verdict), NO_EVIDENCE)
    assert page.title() == f"hangdog: {verdict}"
    assert page.locator("section").count() == 0


def test_long_lists_are_cut():
    assert len(html.render(filled("text", 16384), NO_EVIDENCE)) < 200_000


def test_only_the_cycle_is_marked_and_a_long_ring_still_closes():
    ring = [Link(f"rank {n}", f"rank {(n + 1) % 500}", "send", "cycle" if n == 499 else None) for n in range(500)]
    drawn = graph.layout([Link("launcher", "rank 0", "wait"), *ring], [])
    assert [arrow.in_cycle for arrow in drawn.arrows] == [False, *[True] * 5]
    assert drawn.arrows[3].link == Link("rank 2", "rank 498", "through 496 waits")


def test_no_arrow_is_made_up_between_separate_paths():
    chain = [Link(f"rank {n}", f"lock {n}", "acquire", "dead-end") for n in range(20)]
    drawn = graph.layout(chain, [])
    assert all(arrow.link in chain for arrow in drawn.arrows)
    assert drawn.left_out == 20 - len(drawn.arrows)
    assert {box.end for box in drawn.boxes if box.name.startswith("lock")} == {"dead-end"}


def compared(memberships, world):
    processes = tuple(Process(rank, rank=rank, memberships=(one,)) for rank, one in enumerate(memberships))
    snapshot = Snapshot(0, processes, {"0": Group(tuple(range(world)))})
    return collectives.compare(Evidence(1, "run", (snapshot,)), {0})[0][0]


def test_a_rank_that_is_behind_or_unrecorded_is_told_apart():
    done, open_ = (Operation(4, "barrier"),), (Operation(5, "all_reduce"),)
    table = compared([Membership("0", 4, (), done), Membership("0", 5, open_, done)], world=3)
    assert [(row.label, row.differs) for row in table.rows] == [("#4", False), ("#5", True)]
    assert [late for _, late in table.rows[1].cells] == [True, False]
    assert table.unrecorded == "2"


def test_many_sequences_keep_the_culprit_and_the_majority():
    table = compared([Membership("0", min(rank, 20) + 1) for rank in range(100)], world=100)
    assert [column.who for column in table.columns] == ["rank 0", "rank 1", "rank 2", "ranks 20-99"]
    assert table.left_out == 17


def test_a_band_spans_the_least_and_the_greatest():
    history = tuple(Series("steps", ((0, 0), (10, 20 + rank)), rank=rank) for rank in range(21))
    (plot,) = plots.draw(Evidence(1, "run", history=history), None)
    at_end = {point for point in plot.band.split() if point.startswith(f"{plots.WIDTH}.0,")}
    assert at_end == {f"{plots.WIDTH}.0,0.0", f"{plots.WIDTH}.0,{plots.HEIGHT / 2}"}


@pytest.mark.parametrize("points", [(), ((5, 0),), ((9, 1), (2, 3), (2, 4), (7, 1)), ((0, 0), (3e6, 4e12))])
@pytest.mark.parametrize("many", [1, 40])
def test_odd_histories_stay_inside_their_plots(points, many):
    evidence = msgspec.structs.replace(NO_EVIDENCE, history=(Series("rss", points),) * many, quiet_s=1e9)
    drawn = plots.draw(evidence, None)
    assert len(drawn) == bool(points)
    for plot in drawn:
        for point in " ".join([plot.band, *(line.points for line in plot.lines)]).split():
            x, y = map(float, point.split(","))
            assert 0 <= x <= plots.WIDTH and 0 <= y <= plots.HEIGHT
