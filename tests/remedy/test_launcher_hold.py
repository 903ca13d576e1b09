"""A launcher's KILL waits for a rank that is saving, and never for a supervisor that is gone."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from hangdog.collect.probe_client.injection import injecting, probe_folder
from hangdog.probe import wire
from tests.support.jobs import HANGDOG, PATIENCE_S, Job, torchrun, wait_for

SLOW_DISK = str(Path(__file__).with_name("programs") / "slow_disk.py")
# As torchrun, multiprocessing and DeepSpeed's launcher do it.
KILLS = ["os.killpg(rank.pid, signal.SIGKILL)", "rank.kill()", "psutil.Process(rank.pid).kill()"]
LAUNCHER = """
import os, psutil, signal, subprocess, sys, time
rank = subprocess.Popen(["sleep", "300"], start_new_session=True)
sys.modules["_hangdog.remedy.launcher_hold"].GRACE_S = {grace_s}
sleep = time.sleep
time.sleep = lambda seconds: (print("held", flush=True), sleep(seconds))
print(rank.pid, flush=True)
input()
{kill}
print(rank.wait())
"""


@contextlib.contextmanager
def killing(kill=KILLS[0], grace_s=0.3, is_saving=True):
    """Yield a launcher that has been told to kill its rank, that rank, and the supervisor's folder."""
    with probe_folder(["rescue"]) as probes:
        command = [sys.executable, "-c", LAUNCHER.format(kill=kill, grace_s=grace_s)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=injecting(probes, os.environ), **pipes) as launcher:
            rank = psutil.Process(int(launcher.stdout.readline()))
            try:
                (probes.folder / wire.WRITERS).write_text(f"1 {rank.pid}" if is_saving else "1")
                print(file=launcher.stdin, flush=True)
                yield launcher, rank, probes.folder
            finally:
                with contextlib.suppress(psutil.NoSuchProcess):
                    rank.kill()


def await_hold(launcher, rank):
    assert [launcher.stdout.readline() for _ in range(5)] == ["held\n"] * 5
    assert rank.status() != psutil.STATUS_ZOMBIE


def status_of_rank(launcher):
    return int(launcher.communicate(timeout=PATIENCE_S)[0].split()[-1])


@pytest.mark.parametrize("kill", KILLS)
def test_a_kill_waits_until_the_save_is_over(kill):
    with killing(kill) as (launcher, rank, folder):
        await_hold(launcher, rank)
        (folder / wire.WRITERS).unlink()
        assert status_of_rank(launcher) == -signal.SIGKILL


def test_the_rank_may_then_end_by_the_term_that_it_held_back():
    with killing(grace_s=1000) as (launcher, rank, folder):
        (folder / wire.WRITERS).touch()
        await_hold(launcher, rank)
        (folder / wire.WRITERS).unlink()
        rank.terminate()
        assert status_of_rank(launcher) == -signal.SIGTERM


def test_a_kill_goes_through_once_the_supervisor_is_gone():
    with killing(grace_s=1000) as (launcher, rank, folder):
        await_hold(launcher, rank)
        (folder / wire.SUPERVISOR).unlink()
        assert status_of_rank(launcher) == -signal.SIGKILL


def test_a_kill_goes_through_once_the_supervisor_has_long_been_stuck():
    with killing() as (launcher, rank, folder):
        await_hold(launcher, rank)
        os.utime(folder / wire.WRITERS, (0, 0))
        assert status_of_rank(launcher) == -signal.SIGKILL


def test_a_process_that_is_not_saving_is_killed_at_once():
    with killing(is_saving=False) as (launcher, _, _):
        assert launcher.communicate(timeout=PATIENCE_S)[0] == "-9\n"


def on_a_slow_disk(folder, launcher, seconds, ending, *flags):
    command = [*(torchrun(2, SLOW_DISK) if launcher == "torchrun" else [sys.executable, SLOW_DISK]), seconds, ending]
    return Job(folder, [HANGDOG, "run", "--dir", "watch", "--resume", *flags, "--", *command])


@pytest.mark.slow
@pytest.mark.parametrize(("launcher", "seconds"), [("torchrun", "120"), ("spawn", "45")])
def test_a_long_write_survives_a_killed_rank(tmp_path, launcher, seconds):
    with on_a_slow_disk(tmp_path, launcher, seconds, "kill", "--on-hang", "restart") as job:
        assert job.process.wait(PATIENCE_S + 240) == 0
        assert "Saved step 3" in job.stderr and job.stdout.count("begins at 3") == 2
        assert job.stderr.count("the state is under 1 MiB, and writing it takes under 1 s") == 1
        assert job.reports()[0]["findings"][0]["ranks"] == [1]


@pytest.mark.slow
def test_a_long_write_survives_a_term_to_every_process(tmp_path):
    with on_a_slow_disk(tmp_path, "torchrun", "45", "preemption") as job:
        job.process.wait(PATIENCE_S + 120)
        assert "Saved step 3" in job.stderr


@pytest.mark.slow
def test_torchrun_ends_its_job_if_hangdog_is_killed_during_the_write(tmp_path):
    with on_a_slow_disk(tmp_path, "torchrun", "1000", "kill") as job:
        wait_for((tmp_path / "flushing").exists)
        job.process.kill()
        wait_for(lambda: not job.survivors())
        assert "ChildFailedError" in job.stderr
