"""What `run` does with a verdict: incidents, stalls that end, giving up, restarts, and faults of our own."""

import json
import os
import re
import signal
import sys
import time

import pytest

from tests.support.jobs import HANGDOG, Job, hangdog, wait_for, watched, write_script
from tests.support.terminal import TerminalJob

DEADLOCK = """
    import os, threading
    print("attempt", os.environ.get("HANGDOG_ATTEMPT"), flush=True)
    lock = threading.Lock()
    with lock:
        with lock:
            pass
"""
PROMPT = """
    import sys
    input()
    print("went on", flush=True)
    with open(sys.executable, "rb") as file:
        while True:
            file.read(), file.seek(0)
"""


def test_by_default_a_hang_is_reported_once_and_the_job_left_alone(tmp_path):
    with watched(tmp_path, DEADLOCK, "--stall-after", "1s") as job:
        report = job.wait_for_report("hung")
        time.sleep(3)
        assert [each["verdict"] for each in job.reports()][-1:] == ["hung"]
        assert job.stderr.count("hangdog: hung [lock-cycle]") == 1
        assert job.process.poll() is None
        incident = job.incidents()[-1]
    assert report["schema"] == 1
    assert report["findings"][0]["locations"][0]["line"] == 5
    newest = max(incident.iterdir(), key=lambda file: file.stat().st_mtime_ns)
    assert {"evidence.json", "report.html", "report.json"} <= {file.name for file in incident.iterdir()}
    assert newest.stat().st_mtime_ns == (incident / "report.json").stat().st_mtime_ns

    for name in (incident, incident / "report.json", incident / "evidence.json", incident.parent, tmp_path / "watch"):
        again = hangdog("explain", "--json", name)
        assert (again.returncode, json.loads(again.stdout)) == (1, report)


def test_kill_stores_the_evidence_before_any_signal(tmp_path):
    source = """
        import glob, os, signal, threading
        def count_reports(*_):
            print(len(glob.glob("watch/*/*/report.json")), flush=True)
            os._exit(0)
        signal.signal(signal.SIGTERM, count_reports)
        threading.Event().wait()
    """
    with watched(tmp_path, source, "--on-hang", "kill") as job:
        assert job.wait() == 124
        assert job.stdout == "1\n"


def test_the_report_starts_on_a_fresh_line_and_honours_no_color(tmp_path):
    script = write_script(
        tmp_path, "import threading\nprint(' 45%|####', end='', flush=True)\nthreading.Event().wait()"
    )
    screens = []
    for variables in ({"TERM": "xterm"}, {"TERM": "xterm", "NO_COLOR": "1"}):
        with TerminalJob(
            tmp_path, [HANGDOG, "run", "--on-hang", "kill", "--", sys.executable, script], variables
        ) as job:
            assert job.wait() == 124
            screens.append(job.stdout)
    assert "\x1b[" in screens[0]
    assert "\x1b[" not in screens[1]
    assert "####\r\nhangdog: hung" in screens[1]


def test_a_stall_is_not_killed_and_its_end_is_announced(tmp_path):
    with watched(tmp_path, PROMPT, "--stall-after", "2s", "--on-hang", "kill") as job:
        assert job.wait_for_report("stalled")["findings"][0]["cause"] == "awaiting-input"
        job.process.stdin.write(b"\n")
        job.process.stdin.flush()
        job.wait_for_output("the job is moving again")
        assert "went on" in job.stdout and "wrong" not in job.stderr


def test_a_job_that_moves_after_hung_is_told_that_the_verdict_was_wrong(tmp_path):
    source = """
        import hangdog, os, threading
        print(os.getpid(), flush=True)
        try:
            threading.Event().wait()
        except KeyboardInterrupt:
            hangdog.progress()
            input()
    """
    with watched(tmp_path, source) as job:
        job.wait_for_report("hung")
        os.kill(pid := int(job.stdout), signal.SIGINT)
        job.wait_for_output("the verdict `hung` was wrong")
        job.process.stdin.write(b"\n")
        job.process.stdin.flush()
        assert job.wait() == 0
    log = (tmp_path / "watch/hangdog.log").read_text()
    assert f"was counted in pids [{pid}]" in log
    assert re.search(r"wrong verdict hung .*incidents/1; hangdog \d.*Python 3\.\d+\.\d+, Linux \d", log)


def test_a_stall_is_killed_once_it_outlasts_give_up_after(tmp_path):
    with watched(tmp_path, PROMPT, "--stall-after", "1s", "--give-up-after", "4s", "--on-hang", "kill") as job:
        assert job.wait() == 124
        last = job.reports()[-1]
    assert last["verdict"] == "stalled"
    assert last["quiet_s"] >= 4


@pytest.mark.slow
def test_a_job_stopped_by_its_scheduler_while_quiet_leaves_evidence(tmp_path):
    with watched(tmp_path, "print('ready', flush=True)\ninput()", "--stall-after", "1h") as job:
        job.wait_for_output("ready")
        time.sleep(17)
        job.process.terminate()
        assert job.wait() == -signal.SIGTERM
        assert [report["findings"][0]["cause"] for report in job.reports()] == ["awaiting-input"]


def test_the_same_hang_twice_is_a_bug_and_is_not_restarted_again(tmp_path):
    with watched(tmp_path, DEADLOCK, "--on-hang", "restart", "--max-restarts", "9") as job:
        assert job.wait() == 124
        assert job.stdout == "attempt 0\nattempt 1\n"
        assert [report["actions"][-1]["kind"] for report in job.reports()] == ["restart", "give-up"]


def test_a_crash_is_restarted_until_it_succeeds_or_restarts_run_out(tmp_path):
    source = "import os, sys\nprint(attempt := int(os.environ['HANGDOG_ATTEMPT']))\nsys.exit(0 if attempt == 2 else 5)"
    with watched(tmp_path, source, "--on-hang", "restart") as job:
        assert (job.wait(), job.stdout) == (0, "0\n1\n2\n")
    with watched(tmp_path, source, "--on-hang", "restart", "--max-restarts", "1") as job:
        assert (job.wait(), job.stdout) == (5, "0\n1\n")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_stop_during_the_back_off_is_final(tmp_path, number):
    with watched(tmp_path, "print('ran')\nraise SystemExit(5)", "--on-hang", "restart", "--max-restarts", "99") as job:
        wait_for(lambda: job.stderr.count("starting the job again") >= 5, "a long back-off")
        job.process.send_signal(number)
        assert job.wait() == -number
        assert job.stdout.count("ran") <= 6


def test_a_restart_clears_the_shared_memory_that_the_job_leaked_and_only_that(tmp_path):
    source = """
        import os, threading
        if os.environ["HANGDOG_ATTEMPT"] == "0":
            names = [f"/dev/shm/torch_{os.getpid()}_1_0", f"/dev/shm/staged_{os.getpid()}"]
            files = [open(name, "w") for name in names]
            print(*names, flush=True)
            threading.Event().wait()
    """
    foreign = f"/dev/shm/torch_{os.getpid()}_1_0"
    open(foreign, "w").close()
    with watched(tmp_path, source, "--on-hang", "restart") as job:
        assert job.wait() == 0
        names = [*job.stdout.split(), foreign]
    left = [os.path.exists(name) for name in names]
    for name in filter(os.path.exists, names):
        os.unlink(name)
    assert left == [False, True, True]


def test_a_closed_or_full_stderr_does_not_keep_us_from_acting(tmp_path):
    for close in (True, False):
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        os.write(writer, bytes(1 << 20))
        os.set_blocking(writer, True)
        if close:
            os.close(reader)
        with watched(tmp_path, DEADLOCK, "--on-hang", "kill", stderr=writer) as job:
            assert job.wait() == 124
        os.close(writer)
    os.close(reader)


@pytest.mark.skipif(os.geteuid() != 0, reason="mounting a small disk needs root")
def test_a_full_disk_costs_the_incident_and_not_the_verdict(tmp_path):
    script = write_script(tmp_path, DEADLOCK)
    inner = f"cat /dev/zero > disk/filler 2>/dev/null; exec {sys.executable} {script}"
    shell = (
        f"mkdir disk; mount -t tmpfs -o size=64k none disk; exec {HANGDOG} run --dir disk/w --on-hang kill -- sh -c "
        f"'{inner}'"
    )
    with Job(tmp_path, ["unshare", "--mount", "sh", "-c", shell]) as job:
        assert job.wait() == 124
        assert "No space left" in job.stderr
        assert "hung [lock-cycle]" in job.stderr


def test_a_bug_in_the_diagnosis_does_not_reach_the_job(tmp_path):
    broken = """
        import sys
        import hangdog.diagnose
        hangdog.diagnose.diagnose = lambda *_: 1 / 0
        from hangdog.cli import main
        sys.exit(main(["run", "--on-hang", "kill", "--", "sh", "-c", "read line; exit 3"]))
    """
    with Job(tmp_path, [sys.executable, write_script(tmp_path, broken)]) as job:
        job.wait_for_output("internal error")
        job.process.stdin.close()
        assert job.wait() == 3
    assert "in <lambda>" in next(tmp_path.glob("hangdog-runs/*/hangdog.log")).read_text()


def test_neither_secrets_nor_the_values_of_variables_are_stored(tmp_path):
    source = """
        import logging, os, threading
        patient = "".join(["Jane", "Roe"])
        try:
            raise ValueError("rejected " + os.environ["SERVICE_TOKEN"])
        except ValueError:
            logging.getLogger().addHandler(logging.NullHandler())
            logging.exception("login")
        (lambda password: threading.Event().wait())(password="hunter2hunter2")
    """
    command = [
        HANGDOG,
        "run",
        "--dir",
        "watch",
        "--on-hang",
        "kill",
        "--",
        sys.executable,
        write_script(tmp_path, source),
    ]
    with Job(tmp_path, [*command, "--key", "argument-secret"], {"SERVICE_TOKEN": "variable-secret"}) as job:
        assert job.wait() == 124
        stored = job.stderr + "".join(file.read_text() for file in (tmp_path / "watch").rglob("*") if file.is_file())
    assert "rejected ***" in stored
    assert [secret for secret in ("JaneRoe", "hunter2", "argument-secret", "variable-secret") if secret in stored] == []


def test_the_last_line_after_a_kill_says_why(tmp_path):
    with watched(tmp_path, DEADLOCK, "--on-hang", "kill") as job:
        assert job.wait() == 124
        verdict, summary, fix, more = job.stderr.splitlines()[-4:]
    assert verdict == "hangdog: ended the job, which was hung [lock-cycle]"
    assert "holds itself" in summary and fix.startswith("fix: release") and more.endswith("incidents/1/report.html")
