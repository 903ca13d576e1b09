"""What a run has told its user by the time it ends: each rank's last count, and each save once."""

import json
import sys

import pytest

from hangdog.model.report import SCHEMA, Action, Report
from hangdog.supervise.output.messenger import Messenger
from tests.support.jobs import HANGDOG, Job, hangdog, write_script

RESUMED = """
import sys, time
from _hangdog.probe import page, wire
page.note(resumed_at=33, **({"rank": int(sys.argv[1])} if sys.argv[1:] else {}))
page.counters[wire.STEPS] = 20
time.sleep(1)
page.counters[wire.STEPS] = 27
"""


@pytest.mark.parametrize(("line", "ranks"), [("$0 $1 1; $0 $1 0", [0, 1]), ("$0 $1", [None])], ids=["ranks", "alone"])
def test_the_last_status_has_every_rank_at_its_last_step_from_the_start_of_training(tmp_path, line, ranks):
    command = ["sh", "-c", line, sys.executable, write_script(tmp_path, RESUMED)]
    with Job(tmp_path, [HANGDOG, "run", "--dir", "watch", "--metrics", "job.prom", "--", *command]) as job:
        assert job.wait() == 0
    (node,) = json.loads(hangdog("status", "--json", tmp_path / "watch").stdout)["nodes"]
    found = sorted((each["rank"], each["steps"], each["phase"]) for each in node["ranks"])
    assert found == [(rank, 60, "exited") for rank in ranks]
    metrics = (tmp_path / "job.prom").read_text().splitlines()
    assert [each.split()[-1] for each in metrics if each.startswith("hangdog_steps{")] == ["60.0"] * len(ranks)


@pytest.mark.parametrize(("done", "times"), [(True, 1), (False, 2)])
def test_a_report_repeats_only_a_save_that_failed(capfd, done, times):
    messenger, save = Messenger(None, "job"), Action("rescue", done, "about step 33")
    report = Report(SCHEMA, "crashed", actions=[save, Action("restart", True, "starting again")])
    messenger.say_action(save)
    messenger.announce(report, None, shown=False)
    messenger.close()
    printed = capfd.readouterr().err
    assert (printed.count(save.text), printed.count("starting again")) == (times, 1)
    assert save in report.actions
