"""A stall without a proof, in a real job whose process group times out long before the stall limit."""

import json
import sys

import pytest

from tests.support.jobs import HANGDOG, Job, hangdog, watched, write_script
from tests.support.nodes import PROMPT_ON_RANK_1

pytestmark = pytest.mark.slow


def test_report_and_rescue_come_first_and_the_abort_is_explained_by_the_hang(tmp_path):
    with watched(tmp_path, PROMPT_ON_RANK_1, "--rescue", "--on-hang", "kill", "--give-up-after", "30m", ranks=2) as job:
        assert job.wait() == 1
        stall, crash = job.reports()
    assert (stall["verdict"], crash["verdict"]) == ("stalled", "crashed")
    assert [(action["kind"], action["done"]) for action in stall["actions"]] == [("rescue", True)]
    for report in (stall, crash):
        assert (report["findings"][0]["cause"], report["findings"][0]["ranks"]) == ("awaiting-input", [1])
    assert 0 not in {rank for finding in crash["findings"] for rank in finding["ranks"]}
    assert json.loads(hangdog("explain", "--json", job.incidents()[-1]).stdout)["findings"] == crash["findings"]


def test_where_no_launcher_ends_the_other_ranks_the_one_that_timed_out_is_still_not_blamed(tmp_path):
    rank = f"{sys.executable} {write_script(tmp_path, PROMPT_ON_RANK_1)}"
    flags = ["--dir", "watch", "--on-hang", "kill", "--give-up-after", "40s"]
    command = [HANGDOG, "run", *flags, "--", "sh", "-c", f"export WORLD_SIZE=2; RANK=0 {rank} & RANK=1 {rank}"]
    with Job(tmp_path, command) as job:
        assert job.wait() == 124
        first, last = job.reports()
    assert "Timed out" in job.stderr
    assert [finding["ranks"] for finding in first["findings"][:1] + last["findings"]] == [[1], [1]]
