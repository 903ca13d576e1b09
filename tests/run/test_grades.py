"""Real jobs whose proof is regraded, so that what `run` does with each grade does not hang on the diagnosis."""

import json
import sys

import pytest

from tests.support.jobs import HANGDOG, Job, wait_for, write_script

DEADLOCK = """
    import signal, threading
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    lock = threading.Lock()
    with lock:
        with lock:
            pass
"""
REGRADING = """
    import sys
    import hangdog.diagnose
    from msgspec.structs import replace
    real = hangdog.diagnose.diagnose
    def regraded(*args, **options):
        report = real(*args, **options)
        return replace(report, verdict="stalled", {}) if report.verdict == "hung" else report
    hangdog.diagnose.diagnose = regraded
    from hangdog.cli import main
    sys.exit(main(sys.argv[1:]))
"""


def regraded(folder, fields, *flags):
    supervisor = write_script(folder, REGRADING.format(fields), "supervisor.py")
    job = [sys.executable, write_script(folder, DEADLOCK)]
    return Job(folder, [sys.executable, supervisor, "run", "--dir", "watch", "--grace", "1h", *flags, "--", *job])


def test_a_likely_hang_is_told_early_and_ended_at_the_stall_limit(tmp_path):
    with regraded(tmp_path, "likely_hung=True", "--on-hang", "kill", "--stall-after", "8s") as job:
        job.wait_for_report("stalled")
        (file,) = (tmp_path / "watch" / "status").glob("*.json")
        wait_for(lambda: json.loads(file.read_text())["likely_hung"])
        assert job.wait() == 124
        early, late = job.reports()
    assert (early["likely_hung"], early["actions"], early["quiet_s"] < 8) == (True, [], True)
    assert (late["likely_hung"], late["actions"][0]["kind"], late["quiet_s"] > 8) == (True, "kill", True)
    assert "hangdog: likely hung [lock-cycle]" in job.stderr


@pytest.mark.parametrize("home", ["home", "/proc/nowhere"])
def test_a_working_directory_that_cannot_be_written_does_not_stop_the_job(tmp_path, home):
    (tmp_path / "hangdog-runs").touch()  # root could write to a read-only folder
    command = [HANGDOG, "run", "--", "sh", "-c", "exit 7"]
    with Job(tmp_path, command, {"HOME": str(tmp_path / home), "XDG_STATE_HOME": "", "TMPDIR": str(tmp_path)}) as job:
        assert job.wait() == 7
    (status,) = tmp_path.rglob("status")
    assert job.stderr.strip().endswith(f"the run folder is {status.parent}")
    assert status.parent.stat().st_mode & 0o077 == 0
    with Job(tmp_path, [*command[:2], "--dir", "hangdog-runs/mine", *command[2:]]) as job:
        assert job.wait() == 125
