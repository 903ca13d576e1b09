"""A healthy job sees and does the same with and without us."""

import json
import os
import signal
import stat
import subprocess
import sys

import pytest

from tests.support.jobs import HANGDOG, Job, hangdog, watched, write_script
from tests.support.terminal import TerminalJob

SURROUNDINGS = """
    import gc, json, os, signal, sys, threading

    ours = ("PYTHONPATH", "HANGDOG_ATTEMPT", "HANGDOG_PROBE", "TORCH_", "NCCL_", "TEST_JOB", "MASTER_PORT")
    json.dump({
        "argv": sys.argv,
        "path": sys.path,
        "environment": {name: value for name, value in os.environ.items() if not name.startswith(ours)},
        "terminals": [os.isatty(fd) for fd in (0, 1, 2)],
        "in the foreground": os.isatty(0) and os.tcgetpgrp(0) == os.getpgrp(),
        "blocked": sorted(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
        "handlers": [repr(signal.getsignal(number)) for number in range(1, 32)],
        "threads": [thread.name for thread in threading.enumerate()],
        "hooks": [sys.excepthook is sys.__excepthook__, threading.excepthook is threading.__excepthook__],
        "tracing": [sys.gettrace(), sys.getprofile()],
        "collector": [gc.isenabled(), gc.get_threshold()],
        "bytecode": sys.dont_write_bytecode,
        "loader": type(threading.__spec__.loader).__name__,
        "torch": "torch" in sys.modules,
        "umask": os.umask(0),
    }, open("seen.json", "w"))
    print("out")
    print("err", file=sys.stderr)
"""


@pytest.mark.parametrize("start", [Job, TerminalJob], ids=["pipes", "terminal"])
def test_the_job_sees_the_same_surroundings(tmp_path, start):
    command = [sys.executable, write_script(tmp_path, SURROUNDINGS), "--dir", "a b", "--", "$HOME;", ""]
    runs = []
    for prefix in ([], [HANGDOG, "run", "--"]):
        with start(tmp_path, prefix + command) as job:
            assert job.wait() == 0
            runs.append((json.loads((tmp_path / "seen.json").read_text()), job.stdout, job.stderr))
    assert runs[0] == runs[1]


def test_a_c_locale_gains_no_variable(tmp_path):
    done = hangdog("run", "--", "env", cwd=tmp_path, env={"PATH": os.environ["PATH"]})
    names = {line.partition("=")[0] for line in done.stdout.splitlines()}
    assert "LC_CTYPE" not in names
    assert not done.stdout.partition("PYTHONPATH=")[2].splitlines()[0].endswith(":")


def test_the_users_variables_are_kept_and_the_webhook_is_not(tmp_path):
    given = {"TORCH_FR_BUFFER_SIZE": "0", "PYTHONPATH": "/mine", "HANGDOG_NOTIFY": "http://127.0.0.1:9/s3cret"}
    lines = hangdog("run", "--", "env", cwd=tmp_path, env=os.environ | given).stdout.splitlines()
    assert "TORCH_FR_BUFFER_SIZE=0" in lines
    assert next(line for line in lines if line.startswith("PYTHONPATH=")).endswith(":/mine")
    assert not any("s3cret" in line for line in lines)


def test_an_inherited_descriptor_reaches_the_job(tmp_path):
    with open(tmp_path / "given", "w") as given:
        source = f"import os; os.write({given.fileno()}, b'through')"
        hangdog("run", "--", sys.executable, "-c", source, cwd=tmp_path, pass_fds=[given.fileno()])
    assert (tmp_path / "given").read_text() == "through"


@pytest.mark.parametrize("status", [0, 1, 2, 124, 255])
def test_the_jobs_status_is_ours(tmp_path, status):
    done = hangdog("run", "--", "sh", "-c", f"exit {status}", cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (status, "", "")


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSEGV, signal.SIGTERM])
def test_we_die_of_the_signal_that_killed_the_job(tmp_path, number):
    assert hangdog("run", "--", "sh", "-c", f"ulimit -c 0; kill -{number} $$", cwd=tmp_path).returncode == -number
    assert not list(tmp_path.glob("core*"))


def test_a_command_that_cannot_run_gives_a_shells_status(tmp_path):
    (tmp_path / "plain").write_text("exit 9\n")
    missing = hangdog("run", "--", "no-such-program", cwd=tmp_path)
    assert (missing.returncode, missing.stderr.strip()) == (127, "hangdog: no-such-program: command not found")
    assert hangdog("run", "--", "./plain", cwd=tmp_path).returncode == 126
    (tmp_path / "plain").chmod(0o755)
    assert hangdog("run", "--", "./plain", cwd=tmp_path).returncode == 9


@pytest.mark.parametrize(
    ("flags", "variables", "named"),
    [
        (["--frobnicate"], {}, "--frobnicate"),
        (["--stall-after", "soon"], {}, "--stall-after: 'soon'"),
        (["--give-up-after", "0s"], {}, "--give-up-after"),
        (["--on-hang", "panic"], {}, "'panic'"),
        (["--max-restarts", "many"], {}, "--max-restarts"),
        (["--dir", "/proc/none"], {}, "/proc/none"),
        (["--metrics", "/proc/none/job.prom"], {}, "--metrics"),
        ([], {"HANGDOG_STALL_AFTER": "5 days"}, "HANGDOG_STALL_AFTER"),
        ([], {"HANGDOG_HEAL": "maybe"}, "HANGDOG_HEAL"),
    ],
)
def test_bad_input_is_refused_in_one_line_before_the_job_starts(tmp_path, flags, variables, named):
    done = hangdog("run", *flags, "--", "touch", "started", cwd=tmp_path, env=os.environ | variables)
    assert done.returncode == 125
    assert len(done.stderr.splitlines()) == 1
    assert named in done.stderr
    assert not (tmp_path / "started").exists()


def test_a_flag_beats_its_variable_and_the_folder_is_private(tmp_path):
    variables = os.environ | {"HANGDOG_DIR": "from-variable"}
    hangdog("run", "--", "true", cwd=tmp_path, env=variables)
    hangdog("run", "--dir", "from-flag", "--", "true", cwd=tmp_path, env=variables)
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()}
    assert modes == {"from-variable": 0o700, "from-flag": 0o700}


def test_another_system_gets_a_clear_message():
    source = "import sys; from hangdog.cli import main; sys.platform = 'darwin'; sys.exit(main(['run', '--', 'true']))"
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert done.returncode == 125
    assert "only Linux" in done.stderr


def test_a_daemon_that_a_healthy_job_leaves_behind_is_left_alone(tmp_path):
    with watched(tmp_path, "import subprocess; subprocess.Popen(['sleep', '600'])") as job:
        assert job.wait() == 0
        assert [process.name() for process in job.survivors()] == ["sleep"]


def test_the_probes_folder_is_removed(tmp_path):
    listing = hangdog("run", "--", "sh", "-c", "ls $HANGDOG_PROBE_DIR; echo $HANGDOG_PROBE_DIR", cwd=tmp_path).stdout
    assert "supervisor" in listing.split()
    assert not os.path.exists(listing.split()[-1])
