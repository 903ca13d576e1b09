"""Odd jobs, which must be neither harmed nor missed."""

import json
import os
import resource
import signal
import sys
import threading
import time

import pytest

from hangdog.cluster.identity import identify
from hangdog.deadline import MOST_ABANDONED, each_within, within
from tests.support.jobs import HANGDOG, Job, watched, write_script

IMPATIENT = ("--on-hang", "kill", "--give-up-after", "3s")
DEADLOCK = "import threading\nlock = threading.Lock()\nwith lock:\n    lock.acquire()\n"


def test_a_step_that_a_process_counts_just_before_it_ends_is_progress(tmp_path):
    source = """
        import hangdog, os, time
        hangdog.progress()
        for _ in range(12):
            time.sleep(0.5)
            os.waitpid(os.fork() or hangdog.progress() or os._exit(0), 0)
    """
    with watched(tmp_path, source, *IMPATIENT) as job:
        assert (job.wait(), job.reports()) == (0, [])


def test_a_busy_program_that_a_forked_python_became_is_working(tmp_path):
    source = """
        import os, subprocess
        subprocess.run(["bash", "-c", "while ((SECONDS < 7)); do :; done"], preexec_fn=os.getpid)
    """
    with watched(tmp_path, source, *IMPATIENT) as job:
        assert (job.wait(), job.reports()) == (0, [])


@pytest.mark.slow
def test_time_spent_suspended_is_not_quiet_even_in_the_middle_of_a_look(tmp_path):
    source = """
        import ctypes, hangdog, os
        hangdog.progress()
        print("ready", flush=True)
        ctypes.PyDLL(None).read(0, ctypes.create_string_buffer(1), 1)  # with the GIL, so that looks are slow
    """
    with watched(tmp_path, source, "--on-hang", "kill", "--give-up-after", "8s") as job:
        job.wait_for_output("ready")
        time.sleep(2)
        os.killpg(job.process.pid, signal.SIGSTOP)
        time.sleep(8)
        os.killpg(job.process.pid, signal.SIGCONT)
        time.sleep(2)
        job.process.stdin.close()
        assert (job.wait(), job.reports()) == (0, [])


def test_native_code_that_sleeps_with_the_gil_is_not_woken(tmp_path):
    source = "import ctypes, hangdog\nhangdog.progress()\nraise SystemExit(ctypes.PyDLL(None).sleep(7))"
    with watched(tmp_path, source, "--stall-after", "1s") as job:
        assert job.wait() == 0
        assert [report["verdict"] for report in job.reports()] == ["stalled"]


def test_a_look_does_not_call_the_str_of_the_jobs_exception(tmp_path):
    source = """
        import threading
        class Odd(Exception):
            def __str__(self):
                print("called", flush=True)
        try:
            raise Odd("no such shard", object())
        except Odd:
            threading.Event().wait()
    """
    with watched(tmp_path, source, "--on-hang", "kill") as job:
        assert (job.wait(), job.stdout) == (124, "")
        assert "no such shard" in (job.incidents()[0] / "evidence.json").read_text()


@pytest.mark.parametrize("beat", ["print('alive', flush=True)", "with hangdog.phase('upload'): pass"])
def test_a_heartbeat_does_not_hide_a_stall(tmp_path, beat):
    source = f"""
        import hangdog, threading, time
        def beat():
            while not time.sleep(0.1):
                {beat}
        threading.Thread(target=beat, daemon=True).start()
        time.sleep(600)
    """
    pipeline = f"{sys.executable} {write_script(tmp_path, source)} | tee log"
    with Job(tmp_path, [HANGDOG, "run", "--dir", "watch", *IMPATIENT, "--", "sh", "-c", pipeline]) as job:
        assert job.wait() == 124


def test_more_processes_than_the_limit_on_descriptors_are_watched_and_keep_that_limit(tmp_path):
    source = f"""import os, resource, signal
print(resource.getrlimit(resource.RLIMIT_NOFILE)[0], flush=True)
for _ in range(70):
    os.fork() or signal.pause()
{DEADLOCK}"""
    limits = (64, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    with watched(
        tmp_path, source, *IMPATIENT, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    ) as job:
        assert (job.wait(), job.stdout, job.reports()[-1]["likely_hung"]) == (124, "64\n", True)


def test_names_that_the_job_chooses_are_made_text_and_cleared_of_secrets(tmp_path):
    source = """
        import hangdog, os, subprocess, threading
        secret = os.environ["HF_TOKEN"]
        command = ["false", "--password", "hunter2" * 2]
        thread = threading.Thread(target=lambda: subprocess.run(command, check=True), name=secret)
        thread.start()
        thread.join()
        with hangdog.phase(os.fsdecode(b"shard-\\xff ") + secret):
            threading.Event().wait()
    """
    with watched(tmp_path, source, "--on-hang", "kill", env={"HF_TOKEN": "very-secret-value"}) as job:
        assert job.wait() == 124
        assert job.reports()[0]["positions"][0]["phase"] == "shard-? ***"
    stored = "".join(file.read_text() for file in (tmp_path / "watch").rglob("*") if file.is_file())
    assert "CalledProcessError" in stored and "very-secret" not in stored and "hunter2hunter2" not in stored


def test_no_restart_is_promised_to_a_job_that_has_been_asked_to_stop(tmp_path):
    source = "import os, signal\nsignal.signal(1, signal.SIG_IGN)\nos.kill(os.getppid(), 1)\n" + DEADLOCK
    with watched(tmp_path, source, "--on-hang", "restart") as job:
        assert job.wait() == 124
        assert "restart not done: the job has been asked to stop" in job.stderr


def test_killing_hung_jobs_does_not_requeue_one_that_crashes(tmp_path):
    (tmp_path / "scontrol").write_text("#!/bin/sh\ntouch requeued\n")
    (tmp_path / "scontrol").chmod(0o700)
    slurm = {"SLURM_JOB_ID": "7", "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    with watched(tmp_path, "raise ValueError", "--on-hang", "kill", "--requeue", env=slurm) as job:
        assert (job.wait(), (tmp_path / "requeued").exists()) == (1, False)


def test_two_jobs_of_one_batch_script_are_different_launches(monkeypatch):
    first = identify({"SLURM_JOB_ID": "7"}, ["python"], "host")
    monkeypatch.setattr(os, "getpid", lambda: 1)
    assert identify({"SLURM_JOB_ID": "7"}, ["python"], "host").launch != first.launch


def test_calls_that_never_return_do_not_pile_up_or_hold_up_other_calls():
    release, calls = threading.Event(), []

    def read(pid):
        calls.append(pid)
        return pid == "sound" or release.wait()

    for _ in range(MOST_ABANDONED + 2):
        each_within(0.01, read, range(30))
    assert each_within(60, read, [0, "sound"]) == {"sound": True}
    assert (calls.count(0), within(60, str, 1)) == (MOST_ABANDONED, "1")
    release.set()


def test_on_a_crowded_node_no_step_and_no_newcomer_is_missed(tmp_path):
    source = """
        import hangdog, os, signal, time
        for _ in range(40):
            os.fork() or signal.pause()
        for step in range(120):
            hangdog.progress()
            time.sleep(0.05)
            if step == 60 and os.fork() == 0:
                hangdog.progress()
                signal.pause()
        time.sleep(0.6)  # The last tick then finds no new step, and lists the processes afresh.
    """
    with watched(tmp_path, source, *IMPATIENT) as job:
        assert (job.wait(), job.reports()) == (0, [])
    assert len(json.loads(next(tmp_path.glob("watch/status/*")).read_text())["ranks"]) == 2
