"""The probe gets into every Python that it can, stays out of the way, and is inert everywhere else."""

import shutil
import subprocess
import sys
import textwrap
import venv
from pathlib import Path

import pytest

from tests.support.jobs import HANGDOG, Job, hangdog, write_script
from tests.support.probed import compare, every_python, run
from tests.support.pythons import SUPPORTED, python

PROBED = "import os; print(len(os.listdir('/proc/self/task')) == 2)"


@every_python
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_every_kind_of_child_reports(probes, tmp_path, version, method):
    source = f"""
        import multiprocessing, os, sys
        if __name__ == "__main__":
            child = multiprocessing.get_context("{method}").Process(target=sys.exit, args=(4,))
            child.start()
            child.join()
            print(os.getpid(), child.pid)
    """
    parent, child = map(
        int, run(probes, [python(version), write_script(tmp_path, source)], cwd=tmp_path).stdout.split()
    )
    probes.refresh()
    notes = {page.pid: page.notes for page in probes.departed}
    assert (notes[child]["parent"], notes[child]["code"]) == (parent, 4)
    assert [(told["pid"], told["exit"]["code"]) for told in notes[parent]["exits"]] == [(child, 4)]


@pytest.mark.parametrize("version", ["2.7", "3.6", "3.8"])
def test_an_older_python_is_left_alone(probes, version):
    done = run(probes, [python(version), "-c", PROBED])
    assert (done.stdout, done.stderr) == ("False\n", "")


@pytest.mark.parametrize(("flag", "probed"), [("-I", False), ("-E", False), ("-S", False), ("-s", True), ("-B", True)])
def test_flags_that_skip_the_probe_do_so_silently(probes, flag, probed):
    done = run(probes, [sys.executable, flag, "-c", PROBED])
    assert (done.stdout, done.stderr) == (f"{probed}\n", "")


def test_the_off_switch(probes):
    assert run(probes, [sys.executable, "-c", PROBED], {"HANGDOG_DISABLE": "1"}).stdout == "False\n"


@pytest.mark.parametrize("version", ["2.7", *SUPPORTED])
def test_the_sitecustomize_that_we_hide_still_runs(probes, tmp_path, version):
    (tmp_path / "sitecustomize.py").write_text("theirs = 'ran'\n")
    source = "import sitecustomize; print(sitecustomize.theirs)"
    assert run(probes, [python(version), "-c", source], {"PYTHONPATH": str(tmp_path)}).stdout == "ran\n"


def test_it_runs_even_if_the_probe_is_broken_and_its_own_failure_shows(probes, tmp_path):
    next(probes.folder.glob("cpython-*")).write_text("ours is damaged")
    (tmp_path / "sitecustomize.py").write_text("print('theirs')\nimport missing_package\n")
    done = run(probes, [sys.executable, "-c", "pass"], {"PYTHONPATH": str(tmp_path)})
    assert done.stdout == "theirs\n"
    assert "missing_package" in done.stderr
    assert "ours" not in done.stderr


def test_another_injector_may_chain_to_us(probes, tmp_path):
    chaining = """
        import os, sys
        sys.path.remove(os.path.dirname(__file__))
        this = sys.modules.pop("sitecustomize")
        import sitecustomize
        sys.modules["sitecustomize"] = this
    """
    (tmp_path / "sitecustomize.py").write_text(textwrap.dedent(chaining))
    done = run(probes, ["sh", "-c", f'PYTHONPATH={tmp_path}:$PYTHONPATH exec {sys.executable} -c "{PROBED}"'])
    assert (done.stdout, done.stderr) == ("True\n", "")


def test_nested_in_itself_the_job_has_one_probe(tmp_path):
    done = hangdog("run", "--", HANGDOG, "run", "--", sys.executable, "-c", PROBED, cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (0, "True\n", "")


def test_a_job_without_a_probe_is_watched_from_proc_and_the_report_says_so(tmp_path):
    source = "import threading; lock = threading.Lock(); lock.acquire(); lock.acquire()"
    with Job(tmp_path, [HANGDOG, "run", "--dir", "watch", "--", sys.executable, "-I", "-c", source]) as job:
        assert "hangdog is not inside" in job.wait_for_report("stalled")["unseen"][0]


def test_the_probe_gets_past_a_launch_script_that_overwrites_pythonpath(probes, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('theirs')\n")
    venv.create(tmp_path / "venv")
    source_folder, packages = Path(__file__).parents[2] / "src", next(tmp_path.glob("venv/lib/*/site-packages"))
    shutil.copy(source_folder / "hangdog.pth", packages)
    (packages / "hangdog").symlink_to(source_folder / "hangdog")
    source = f"{PROBED}; import sys; print([each for each in sys.path if '_boot' in each])"
    done = run(probes, ["sh", "-c", f'PYTHONPATH={tmp_path} exec {tmp_path}/venv/bin/python -c "{source}"'])
    assert (done.stdout, done.stderr) == ("theirs\nTrue\n[]\n", "")


def test_where_it_cannot_that_is_said_at_the_start_and_first_in_a_report_with_a_line_that_works(probes, tmp_path):
    without_hangdog = sys._base_executable
    script = f"export PYTHONPATH=$PWD; {without_hangdog} -c 'import time; time.sleep(600)'"
    with Job(tmp_path, [HANGDOG, "run", "--dir", "watch", "--stall-after", "5s", "--", "sh", "-c", script]) as job:
        job.wait_for_output("[blind-spot]: hangdog is not inside")
        report = job.wait_for_report("stalled")
        job.wait_for_output("hangdog: stalled")
        assert job.stderr.partition("hangdog: stalled")[2].splitlines()[1].startswith("unseen: hangdog is not inside")
    assert report["unseen"][0] == report["blind"]
    line = report["blind"].split("`")[1]
    done = run(probes, ["sh", "-c", f'export PYTHONPATH=$PWD; {line}; {without_hangdog} -c "{PROBED}"'])
    assert done.stdout == "True\n"


def test_one_that_starts_once_the_job_is_under_way_is_told_of_too(tmp_path):
    source = """
        import itertools, subprocess, sys, time, hangdog
        for step in itertools.count():
            hangdog.progress()
            time.sleep(0.05)
            if step == 40:
                late = subprocess.Popen([sys.executable, "-I", "-c", "import time; time.sleep(600)"])
    """
    command = [HANGDOG, "run", "--stall-after", "3s", "--", sys.executable, write_script(tmp_path, source)]
    with Job(tmp_path, command) as job:
        job.wait_for_output("as it was started with -I")
        assert job.stderr.count("[blind-spot]: hangdog is not inside") == 1


def test_a_working_job_without_a_probe_is_not_accused(tmp_path):
    source = "import time\nend = time.monotonic() + 8\nwhile time.monotonic() < end: pass"
    done = hangdog("run", "--stall-after", "4s", "--", sys.executable, "-I", "-c", source, cwd=tmp_path)
    (warning,) = done.stderr.strip().splitlines()
    assert done.returncode == 0 and "as it was started with -I" in warning


@every_python
def test_the_probe_loads_only_built_in_modules(probes, version):
    listing = (
        "import sys; print(*(n for n, m in sys.modules.items() if str(getattr(m, '__file__', '')).endswith('.py')))"
    )
    bare = subprocess.check_output([python(version), "-c", listing], text=True).split()
    added = set(run(probes, [python(version), "-c", listing]).stdout.split()) - set(bare)
    assert {name for name in added if not name.startswith("_hangdog")} <= {"sitecustomize", "__future__"}


@every_python
def test_a_fork_gives_no_new_warning(probes, tmp_path, version):
    source = """
        import os, threading
        for _ in range(2):
            os.waitpid(os.fork() or os._exit(0), 0)
    """
    compare(probes, version, source, tmp_path, "-W", "always")


def test_the_jobs_own_fork_warning_is_kept(probes, tmp_path):
    source = """
        import os, threading
        os.waitpid(os.fork() or os._exit(0), 0)
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        os.waitpid(os.fork() or os._exit(0), 0)
    """
    done = run(probes, [python("3.12"), write_script(tmp_path, source)], cwd=tmp_path)
    assert done.stderr.count("is multi-threaded") == 1


@every_python
def test_the_probes_thread_takes_none_of_the_jobs_signals(probes, tmp_path, version):
    source = """
        import os, signal
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        os.kill(os.getpid(), signal.SIGTERM)
        print(signal.sigwait([signal.SIGTERM]))
    """
    assert compare(probes, version, source, tmp_path).returncode == 0


@pytest.mark.parametrize("version", SUPPORTED[2:])
def test_tracebacks_and_log_records_are_unchanged(probes, tmp_path, version):
    source = """
        import logging, subprocess, threading
        logging.basicConfig(format="%(funcName)s:%(lineno)d %(message)s")
        thread = threading.Thread(target=lambda: 1 / 0, name="side")
        thread.start()
        thread.join()
        try:
            subprocess.Popen(["/no/such/program"])
        except OSError:
            logging.exception("failed")
        thread.start()
    """
    assert "threads can only be started once" in compare(probes, version, source, tmp_path).stderr


@every_python
def test_a_job_that_closes_our_descriptors_and_reuses_their_numbers_keeps_its_files(probes, tmp_path, version):
    source = """
        import os, threading, warnings
        warnings.simplefilter("ignore")  # of a fork, if the joined thread has yet to leave the kernel
        os.closerange(3, 1024)
        fds = [os.open("data", os.O_RDWR | os.O_CREAT) for _ in range(300)]
        thread = threading.Thread(target=exit)
        thread.start()
        thread.join()
        pid = os.fork()
        os.write(1, b"%d %d\\n" % (os.path.getsize("data"), len({os.fstat(fd).st_ino for fd in fds})))
        os.waitpid(pid or os._exit(0), 0)
    """
    assert compare(probes, version, source, tmp_path).stdout == "0 1\n0 1\n"
