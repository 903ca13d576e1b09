import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from hangdog.model.base import UsageError
from hangdog.model.status import RankStatus, Status
from hangdog.report import metrics
from hangdog.report.text import printable
from tests.support.reports import HOSTILE

RULES = Path(__file__).parents[2] / "docs" / "alerts.yml"
needs_promtool = pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not on PATH")


def status(state="hung", time=1000.0, node="n1"):
    ranks = [RankStatus(0, 10, 45), RankStatus(None, 12, 9), RankStatus(None, 13, 2)]
    return Status(1, node, 1, time, 5, state, quiet_s=12.5, attempt=2, ranks=ranks)


def promtool(*arguments, text=None):
    result = subprocess.run(["promtool", *arguments], input=text, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_values_and_labels():
    families = text_string_to_metric_families(metrics.render(status(), HOSTILE))
    samples = [sample for family in families for sample in family.samples]
    assert {(one.labels.pop("run"), one.labels.pop("node")) for one in samples} == {(printable(HOSTILE), "n1")}
    assert {(one.name, *one.labels.values()): one.value for one in samples if one.value} == {
        ("hangdog_quiet_seconds",): 12.5,
        ("hangdog_restarts",): 2,
        ("hangdog_written_timestamp_seconds",): 1000,
        ("hangdog_state", "hung"): 1,
        ("hangdog_steps", "0"): 45,
        ("hangdog_steps", ""): 9,
    }


@needs_promtool
def test_promtool_accepts_the_metrics():
    promtool("check", "metrics", text=metrics.render(status(node=HOSTILE), HOSTILE))


@needs_promtool
def test_the_alerts_fire_on_our_metrics_and_only_when_they_should(tmp_path):
    def case(state, written, firing, likely=False):
        now = status(state, written)
        now.likely_hung = likely
        lines = [line for line in metrics.render(now, "j").splitlines() if line[0] != "#"]
        series = [{"series": name, "values": f"{value}+0x20"} for name, value in map(str.split, lines)]
        query = 'count by (alertname) (ALERTS{alertstate="firing"})'
        expected = [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in firing]
        return {
            "interval": "1m",
            "input_series": series,
            "promql_expr_test": [{"expr": query, "eval_time": "15m", "exp_samples": expected}],
        }

    cases = [
        case("running", 899, []),
        case("hung", 899, ["TrainingHung"]),
        case("stalled", 899, ["TrainingStalled"]),
        case("stalled", 899, ["TrainingLikelyHung"], likely=True),
        case("running", 1, ["HangdogSilent"]),
        case("finished", 1, []),
    ]
    (tmp_path / "cases.yml").write_text(json.dumps({"rule_files": [str(RULES)], "tests": cases}))
    promtool("check", "rules", RULES)
    promtool("test", "rules", tmp_path / "cases.yml")


def test_a_missing_extra_is_named(monkeypatch):
    metrics.require()
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    with pytest.raises(UsageError, match="pip install prometheus-client"):
        metrics.require()
