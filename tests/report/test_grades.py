"""Every output shows a likely hang, a stall that may recover, and which assumptions can err."""

import io

import pytest
from msgspec.structs import replace
from rich.console import Console

from hangdog.model.report import Assumed
from hangdog.model.status import Status
from hangdog.report import html, markdown, metrics, notify, status, terminal
from tests.support.reports import uneven, uneven_evidence

ASSUMED = [Assumed("out-of-reach", True, "No side thread reaches it"), Assumed("role", False, "Gloo runs no job code")]
LIKELY = replace(uneven(), verdict="stalled", likely_hung=True, assumed=ASSUMED)
WAY_OUT = replace(uneven(), verdict="stalled", way_out="Its parent has a time limit")


def on_terminal(report):
    terminal.print_report(report, screen := io.StringIO())
    return screen.getvalue()


def on_page(report):
    return html.render(report, uneven_evidence())


@pytest.mark.parametrize("output", [on_terminal, on_page, markdown.render, lambda r: notify._text("stalled", r, "j")])
def test_both_are_said_in_plain_words(output):
    assert "likely hung" in output(LIKELY)
    assert WAY_OUT.way_out in output(WAY_OUT)
    assert "likely hung" not in output(WAY_OUT) + output(uneven())


@pytest.mark.parametrize(("output", "shown"), [(on_terminal, 1), (on_page, 2), (markdown.render, 2)])
def test_the_terminal_lists_only_the_assumptions_that_can_err(output, shown):
    assert [each for each in ASSUMED if each.text in output(LIKELY)] == ASSUMED[:shown]


@pytest.mark.parametrize(("field", "words"), [("likely_hung", "likely hung"), ("has_way_out", "stalled, may recover")])
def test_status_and_metrics_show_both(field, words):
    now = Status(1, "n1", 1, 0.0, 5, "stalled", **{field: True})
    Console(file=(screen := io.StringIO())).print(status.render([now], (), ()))
    assert screen.getvalue().startswith(f"hangdog: {words}  ")
    ones = [line.partition("{")[0] for line in metrics.render(now, "j").splitlines() if line.endswith(" 1.0")]
    assert ones == [f"hangdog_{field}", "hangdog_state"]
