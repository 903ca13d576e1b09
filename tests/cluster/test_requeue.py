import os

import pytest

from hangdog.supervise.process.scheduler import Requeues


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Starts the nth run of job 7, whose scontrol only notes what it is asked."""
    (tmp_path / "scontrol").write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/asked\n')
    (tmp_path / "scontrol").chmod(0o700)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("SLURM_JOB_ID", "7")

    def start(number):
        monkeypatch.setenv("SLURM_RESTART_COUNT", str(number))
        return Requeues(tmp_path, True, lambda: None)

    return start


def test_a_task_of_an_array_is_named_by_its_index(run, tmp_path, monkeypatch):
    assert run(0).request() is None
    monkeypatch.setenv("SLURM_ARRAY_JOB_ID", "7")
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "0")
    assert run(0).request() is None
    assert (tmp_path / "asked").read_text() == "requeue 7\nrequeue 7_0\n"


def test_only_our_own_requeues_and_runs_that_we_know_nothing_of_are_counted(run):
    assert [run(number).used for number in range(4)] == [0, 0, 0, 0]  # pre-empted each time
    run(4).request()
    assert run(5).used == 1
    assert run(8).used == 3


def test_the_count_begins_again_once_the_job_has_got_further(run):
    for number in range(3):
        run(number).request()
    (further := run(3)).note_progress()
    further.request()
    assert (further.used, run(4).used) == (0, 1)
