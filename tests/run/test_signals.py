"""Signals, Ctrl-C and process groups: the job gets what it would get without us, once."""

import os
import signal
import sys
import time

import psutil
import pytest

from tests.support.jobs import HANGDOG, Job, wait_for, watched, write_script
from tests.support.terminal import TerminalJob

ECHO = """
    import os, signal, sys, time

    def echo(number, _):
        os.write(1, f"got {signal.Signals(number).name}\\n".encode())
        if number == signal.SIGUSR2:
            sys.exit(7)

    for name in ("INT", "TERM", "HUP", "QUIT", "USR1", "USR2", "XCPU", "URG", "RTMIN"):
        signal.signal(getattr(signal, "SIG" + name), echo)
    print("ready", flush=True)
    while True:
        time.sleep(0.02)
"""

both = pytest.mark.parametrize("start", [Job, TerminalJob], ids=["pipes", "terminal"])


def wrapped(folder, source, *flags):
    return [HANGDOG, "run", "--dir", "watch", *flags, "--", sys.executable, write_script(folder, source)]


@both
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1"])
def test_a_signal_sent_to_us_reaches_the_job_once_and_the_job_decides(tmp_path, start, name):
    with start(tmp_path, wrapped(tmp_path, ECHO)) as job:
        job.wait_for_output("ready")
        job.process.send_signal(getattr(signal, name))
        job.wait_for_output(f"got {name}")
        job.process.send_signal(signal.SIGUSR2)
        assert job.wait() == 7
        assert job.stdout.count(f"got {name}") == 1


def test_any_signal_that_a_scheduler_may_warn_with_is_passed_on(tmp_path):
    with Job(tmp_path, wrapped(tmp_path, ECHO)) as job:
        job.wait_for_output("ready")
        for name in ("SIGXCPU", "SIGURG", "SIGRTMIN", "SIGUSR2"):
            job.process.send_signal(getattr(signal, name))
            job.wait_for_output(f"got {name}")
        assert job.wait() == 7


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1"])
def test_a_signal_to_the_whole_group_is_not_doubled_and_the_next_is_still_passed_on(tmp_path, name):
    number = getattr(signal, name)
    with Job(tmp_path, wrapped(tmp_path, ECHO)) as job:
        job.wait_for_output("ready")
        job.process.send_signal(signal.SIGSTOP)  # so that the two copies could not merge
        os.killpg(job.process.pid, number)
        job.wait_for_output(f"got {name}")
        job.process.send_signal(signal.SIGCONT)
        time.sleep(1.5)
        job.process.send_signal(signal.SIGUSR1)
        time.sleep(0.5)
        job.process.send_signal(signal.SIGUSR2)
        assert job.wait() == 7
        assert job.stdout.splitlines() == ["ready", f"got {name}", "got SIGUSR1", "got SIGUSR2"]


def test_ctrl_c_is_not_doubled(tmp_path):
    with TerminalJob(tmp_path, wrapped(tmp_path, ECHO)) as job:
        job.wait_for_output("ready")
        # Stopped, we cannot forward until the job has handled the terminal's copy, so the two could not merge.
        job.process.send_signal(signal.SIGSTOP)
        job.type(b"\x03")
        job.wait_for_output("got SIGINT")
        job.process.send_signal(signal.SIGCONT)
        job.process.send_signal(signal.SIGUSR2)
        assert job.wait() == 7
        assert job.stdout.count("got SIGINT") == 1


def test_ctrl_c_ends_us_as_it_ends_the_job_and_is_no_incident(tmp_path):
    source = "import time\nprint('ready', flush=True)\ntime.sleep(600)"
    with TerminalJob(tmp_path, wrapped(tmp_path, source, "--on-hang", "restart")) as job:
        job.wait_for_output("ready")
        job.type(b"\x03")
        assert job.wait() == -signal.SIGINT
        assert job.stdout.count("ready") == 1
        assert job.incidents() == []


def test_closing_the_terminal_hangs_up_on_the_job(tmp_path):
    # An unbuffered `print` writes twice, and the second write would fail on a closed terminal.
    with TerminalJob(tmp_path, wrapped(tmp_path, "import os, time\nos.write(1, b'ready')\ntime.sleep(600)")) as job:
        job.wait_for_output("ready")
        job.hang_up()
        assert job.wait() == -signal.SIGHUP


def test_the_job_reads_the_terminal(tmp_path):
    with TerminalJob(tmp_path, wrapped(tmp_path, "print('hello', input('name? '))")) as job:
        job.wait_for_output("name?")
        job.type(b"ada\n")
        assert job.wait() == 0
        assert "hello ada" in job.stdout


def test_under_nohup_a_hang_up_stays_ignored(tmp_path):
    source = """
        import signal, sys
        print(signal.getsignal(signal.SIGHUP) == signal.SIG_IGN, flush=True)
        sys.stdin.readline()
    """
    with Job(tmp_path, ["nohup", *wrapped(tmp_path, source)]) as job:
        job.wait_for_output("True")
        job.process.send_signal(signal.SIGHUP)
        job.process.stdin.close()
        assert job.wait() == 0


def test_a_pipeline_in_the_job_still_dies_of_sigpipe(tmp_path):
    with Job(tmp_path, [HANGDOG, "run", "--", "bash", "-c", "yes | head -1; echo ${PIPESTATUS[0]}"]) as job:
        job.wait()
        assert (job.stdout, job.stderr) == ("y\n141\n", "")


@both
def test_sigterm_ends_stopped_orphaned_and_deaf_processes(tmp_path, start):
    source = """
        import os, signal, subprocess, time
        subprocess.Popen(["sh", "-c", "trap '' TERM; (sleep 600 &); exec sleep 600"], start_new_session=True)
        if (pid := os.fork()) == 0:
            signal.signal(signal.SIGTERM, lambda *_: (open("handled", "w").close(), os._exit(0)))
            os.kill(os.getpid(), signal.SIGSTOP)
            time.sleep(600)
        os.waitpid(pid, os.WUNTRACED)
        print("ready", flush=True)
        time.sleep(600)
    """
    with start(tmp_path, wrapped(tmp_path, source, "--grace", "3s")) as job:
        job.wait_for_output("ready")
        job.process.terminate()
        assert job.wait() == -signal.SIGTERM
        assert job.survivors() == []
        assert (tmp_path / "handled").exists()


def test_on_sigterm_the_workers_live_until_the_job_has_saved(tmp_path):
    source = """
        import signal, subprocess, sys, time
        worker = subprocess.Popen(["sleep", "600"])

        def save(*_):
            time.sleep(3)
            sys.exit(0 if worker.poll() is None else 1)

        signal.signal(signal.SIGTERM, save)
        print("ready", flush=True)
        time.sleep(600)
    """
    with watched(tmp_path, source) as job:
        job.wait_for_output("ready")
        job.process.terminate()
        assert job.wait() == 0
        assert job.survivors() == []


def test_the_job_carries_on_when_we_are_killed(tmp_path):
    source = """
        import multiprocessing, subprocess, sys, threading
        print("ready", flush=True)
        sys.stdin.readline()
        child = multiprocessing.get_context("fork").Process(target=print, args=("forked",))
        child.start()
        child.join()
        subprocess.run([sys.executable, "-c", "import os; print('threads', len(os.listdir('/proc/self/task')))"])
    """
    with watched(tmp_path, source) as job:
        job.wait_for_output("ready")
        job.process.kill()
        job.process.wait()
        job.process.stdin.close()
        wait_for(lambda: not job.survivors(), "the job to finish")
        assert (job.stdout, job.stderr) == ("ready\nforked\nthreads 1\n", "")


def test_orphans_come_to_us_and_are_reaped(tmp_path):
    source = """
        import subprocess, sys
        print(subprocess.check_output("sleep 600 >/dev/null & echo $!", shell=True, text=True), "ready", flush=True)
        sys.stdin.readline()
        sys.exit(3)
    """
    with watched(tmp_path, source) as job:
        job.wait_for_output("ready")
        orphan = psutil.Process(int(job.stdout.split()[0]))
        assert orphan.ppid() == job.process.pid
        orphan.kill()
        wait_for(lambda: not psutil.pid_exists(orphan.pid), "the orphan to be reaped")
        job.process.stdin.close()
        assert job.wait() == 3


@pytest.mark.skipif(os.geteuid() != 0, reason="a pid namespace needs root")
def test_as_pid_1_a_fatal_signal_becomes_128_plus_n(tmp_path):
    command = wrapped(tmp_path, "import os\nos.kill(os.getpid(), 9)")
    with Job(tmp_path, ["unshare", "--pid", "--fork", "--mount-proc", *command]) as job:
        assert job.wait() == 137
