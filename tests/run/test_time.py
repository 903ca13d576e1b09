"""Where a run's time went, over its ranks and attempts."""

import json

import msgspec
import pytest

from hangdog.model.pace import MOST_SPANS, CostlyLine
from hangdog.model.status import RankStatus, Status, time_spent
from hangdog.supervise.output.time_ledger import TimeLedger
from tests.support.jobs import hangdog, watched


def published(ledger, ranks, now):
    return ledger.added_to(Status(1, "node", 1, now, 30, "running", ranks=ranks), now)


def spent(split):
    return {part: seconds for part, seconds in split.items() if seconds}


def test_the_parts_add_up_to_the_run_over_a_restart():
    ledger, line = TimeLedger(0), CostlyLine("train.py", 7, "read", 30)
    ledger.add([], 5)
    assert spent(published(ledger, [], 5).spent) == {"startup": 5}
    first = [
        RankStatus(0, 10, 50, time={"startup": 4, "compute": 60, "waiting": 30}),
        RankStatus(1, 11, 50, time={"startup": 4, "compute": 60, "data": 30}, costliest={"data": line}),
    ]
    for now in (100, 101):
        ledger.add(first, now)
    ledger.end_attempt(110)
    second = [RankStatus(rank, 20 + rank, 70, time={"startup": 2, "compute": 20}) for rank in (0, 1)]
    ledger.add(second, 140)
    status = published(ledger, second, 140)
    assert spent(status.spent) == {"startup": 20, "data": 15, "compute": 80, "waiting": 15, "other": 10}
    assert spent(status.ranks[1].time) == {"startup": 20, "data": 30, "compute": 80, "other": 10}
    assert status.costliest == {"data": CostlyLine("train.py", 7, "read", 15)}


def test_processes_without_a_rank_share_one_clock():
    ledger = TimeLedger(0)
    ledger.add(ranks := [RankStatus(None, pid, time={part: 10}) for pid, part in ((1, "data"), (2, "compute"))], 10)
    assert spent(published(ledger, ranks, 10).spent) == {"data": 5, "compute": 5}


def test_nodes_count_by_their_ranks():
    nodes = [(3, {"compute": 100}), (1, {"data": 100}), (8, {})]
    statuses = [Status(1, "n", 1, 0, 30, "running", ranks=[RankStatus(0, 1)] * n, spent=split) for n, split in nodes]
    assert spent(time_spent(statuses)[0]) == {"data": 25, "compute": 75}


def test_a_month_of_history_stays_small_and_even_and_loses_no_step():
    ledger, hours = TimeLedger(0), 30 * 24
    for hour in range(1, hours + 1):
        ledger.add([RankStatus(0, 1, 5000 + 1000 * hour, time={"compute": 3600 * hour})], 3600 * hour)
    spans = ledger.history
    assert len(spans) == MOST_SPANS and len(msgspec.json.encode(spans)) < 16_000
    assert max(span.end - span.start for span in spans) <= 3 * 3600 * hours / MOST_SPANS
    assert sum(span.steps for span in spans) == 1000 * (hours - 1)
    assert sum(sum(span.seconds) for span in spans) == pytest.approx(3600 * hours)


def test_a_real_run_has_its_time_its_line_and_its_restart_in_the_status_the_metrics_and_the_page(tmp_path):
    source = """
        import os, sys, time
        def save_weights():
            time.sleep(600)
        sys.modules["_hangdog.probe.progress"].mark()
        if os.environ["HANGDOG_ATTEMPT"] == "0":
            save_weights()
    """
    flags = ["--on-hang", "restart", "--stall-after", "3s", "--give-up-after", "3s", "--metrics", "job.prom"]
    with watched(tmp_path, source, *flags) as job:
        assert job.wait() == 0
    status = json.loads(hangdog("status", "--json", tmp_path / "watch").stdout)
    assert list(status["time"]) == ["startup", "data", "compute", "waiting", "validation", "saving", "other"]
    assert status["time"]["saving"] > 0 and status["costliest"]["saving"]["line"] == 3
    assert "train.py:3 in save_weights" in hangdog("status", tmp_path / "watch").stdout
    assert 'train.py:3",node=' in (tmp_path / "job.prom").read_text()
    assert hangdog("status", tmp_path / "watch", "--html", tmp_path / "run.html").returncode == 0
    assert all(f'class="row event {lane}"' in (tmp_path / "run.html").read_text() for lane in ("incident", "restart"))
    refused = hangdog("status", tmp_path / "watch", "--html", tmp_path / "absent" / "run.html")
    assert (refused.returncode, "cannot write" in refused.stderr) == (2, True)
