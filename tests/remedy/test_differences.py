"""A resume's differences are told and kept in the status, and a grave one ends the job before it can save anything."""

import contextlib
import json
import sys

import pytest

from hangdog.model.status import Resume, merge_resumes
from tests.support.jobs import HANGDOG, Job, free_port, hangdog, write_script

REPORTS = """
    import os, pathlib, sys
    import torch, torch.distributed as dist
    from _hangdog.remedy.state.tracking import resumes

    if world := int(os.environ.get("WORLD_SIZE", 0)):
        dist.init_process_group("gloo")
    try:
        resumes.begin(7)
        resumes.tell("the draws differ")
        if not world or dist.get_rank() == world - 1:
            resumes.stop("the rate differs")
        if world and dist.get_rank() == 0:
            dist.barrier()
        resumes.confirm()
    finally:
        pathlib.Path("overwritten").touch()
"""


def resumes_in(folder):
    found = json.loads(hangdog("status", "--json", folder).stdout)["resumes"]
    return [(each["step"], each["exact"], each["stopped"], sorted(each["differences"])) for each in found]


def test_a_grave_difference_ends_the_job_without_its_finally_unless_it_is_allowed(tmp_path):
    command = ["--dir", "d", "--resume", "--on-hang", "restart", "--", sys.executable, write_script(tmp_path, REPORTS)]
    with Job(tmp_path, [HANGDOG, "run", *command]) as job:
        assert job.wait() == 124
        assert not job.survivors()
    assert job.stderr.count("the rate differs") == job.stderr.count("the draws differ") == 1
    assert "--allow-inexact" in job.stderr
    assert not (tmp_path / "overwritten").exists()

    with Job(tmp_path, [HANGDOG, "run", "--allow-inexact", *command]) as job:
        assert job.wait() == 0
    differences = ["the draws differ", "the rate differs"]
    assert resumes_in(tmp_path / "d") == [(7, False, True, differences), (7, False, False, differences)]
    text = hangdog("status", tmp_path / "d").stdout
    assert "resume after step 7: the job was ended" in text
    assert "the rate differs" in text


@pytest.mark.slow
def test_no_rank_on_another_node_runs_its_finally(tmp_path):
    script, port = write_script(tmp_path, REPORTS), str(free_port())
    command = [HANGDOG, "run", "--dir", tmp_path / "d", "--nodes", "3", "--resume", "--", sys.executable]
    with contextlib.ExitStack() as stack:
        jobs = []
        for rank in map(str, range(3)):
            (tmp_path / rank).mkdir()
            place = {"RANK": rank, "WORLD_SIZE": "3", "MASTER_PORT": port}
            jobs.append(stack.enter_context(Job(tmp_path / rank, [*command, tmp_path / script], place)))
        assert [job.wait() for job in jobs] == [124] * 3
    assert not list(tmp_path.glob("*/overwritten"))
    assert resumes_in(tmp_path / "d") == [(7, False, True, ["the draws differ", "the rate differs"])]


def test_the_reports_of_all_ranks_make_one_record_for_each_resume():
    reports = [Resume(9, id="b", time=2), Resume(5, id="a", time=1), Resume(5, differences=["x"], id="a", time=1)]
    merged = merge_resumes([*reports, *reports])
    assert [(each.step, each.exact, each.differences) for each in merged] == [(5, False, ["x"]), (9, True, [])]
