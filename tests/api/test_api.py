"""hangdog.watch(), progress() and phase(), in real processes."""

import os
import pty
import subprocess
import sys
import time

import pytest

import hangdog
from tests.support.jobs import Job, torchrun, wait_for, watched, write_script

ORPHANED = """
import threading, hangdog
hangdog.watch(dir="watch", on_hang="kill")
hangdog.progress()
lock = threading.Lock()
thread = threading.Thread(target=lock.acquire)
thread.start()
thread.join()
with hangdog.phase("upload", patience="1h"):
    lock.acquire()
"""


def bare(folder, source, **options):
    return Job(folder, [sys.executable, write_script(folder, source)], **options)


def report_of(job):
    """The job may be gone by then, since the supervisor is not its parent."""
    return wait_for(job.reports, "a report")[0]


def quiet_for(job, seconds):
    """Long enough for a stall to have been reported. On a loaded machine it can only pass too easily."""
    time.sleep(seconds)
    return not job.reports()


def test_importing_loads_nothing_heavy():
    script = "import sys; old = set(sys.modules); import hangdog; hangdog.progress(); print(*set(sys.modules) - old)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert {name for name in loaded if name.partition(".")[0] not in sys.stdlib_module_names} == {"hangdog"}


def test_a_phase_checks_its_patience_and_lets_exceptions_through():
    with pytest.raises(ValueError, match="'soon' is not a duration"), hangdog.phase("upload", patience="soon"):
        pass
    with pytest.raises(KeyError), hangdog.phase("upload", patience=5):
        raise KeyError


@pytest.mark.parametrize(("option", "message"), [("stall_after='soon'", "duration"), ("on_hang='restart'", "run`")])
def test_a_bad_option_raises(tmp_path, option, message):
    with bare(tmp_path, f"import hangdog; hangdog.watch({option})") as job:
        assert job.wait() == 1
        assert job.stderr.splitlines()[-1].startswith("ValueError") and message in job.stderr


def test_a_job_that_cannot_be_watched_still_runs(tmp_path):
    with bare(tmp_path, "import hangdog; hangdog.watch(dir='train.py/watch'); print('trained')") as job:
        assert (job.wait(), job.stdout) == (0, "trained\n")
        assert "not watched: cannot write to" in job.stderr


def test_a_hang_is_proved_and_ended_whatever_the_patience(tmp_path):
    with bare(tmp_path, ORPHANED) as job:
        report = report_of(job)
        assert (report["verdict"], report["findings"][0]["cause"]) == ("hung", "orphaned-lock")
        assert report["positions"][0]["phase"] == "upload"
        assert job.wait() < 0
        wait_for(lambda: not job.survivors(), "the supervisor to end")
        assert "hung [orphaned-lock]" in job.stderr


def test_the_supervisor_is_no_child_and_ends_with_a_killed_process(tmp_path):
    source = """
    import os, hangdog
    hangdog.watch(dir="watch")
    hangdog.watch(dir="second")
    try:
        os.wait()
    except ChildProcessError:
        print("childless", flush=True)
    input()
    """
    with bare(tmp_path, source) as job:
        job.wait_for_output("childless")
        assert len(job.survivors()) >= 2 and not (tmp_path / "second").exists()
        job.process.kill()
        wait_for(lambda: not job.survivors(), "the supervisor to end")


def test_under_run_watch_does_nothing_and_patience_lasts_as_long_as_its_phase(tmp_path):
    source = """
    import hangdog
    hangdog.watch(dir="second")
    with hangdog.phase("upload", patience="1h"):
        print("uploading", flush=True)
        input()
    input()
    """
    with watched(tmp_path, source, "--stall-after", "2s") as job:
        job.wait_for_output("uploading")
        assert quiet_for(job, 5) and not (tmp_path / "second").exists()
        job.process.stdin.write(b"\n")
        job.process.stdin.flush()
        assert job.wait_for_report("stalled")["findings"][0]["cause"] == "awaiting-input"


def test_a_wait_on_an_unwatched_parent_is_never_a_proof(tmp_path):
    source = """
    import multiprocessing, time, hangdog
    def work(go):
        hangdog.watch(dir="watch", stall_after=3)
        hangdog.progress()
        go.wait()
    go = multiprocessing.Event()
    multiprocessing.Process(target=work, args=(go,)).start()
    time.sleep(600)
    """
    with bare(tmp_path, source) as job:
        assert report_of(job)["verdict"] == "stalled"


def test_ranks_that_call_it_after_joining_make_one_diagnosis(tmp_path):
    source = """
    import torch, torch.distributed as dist, hangdog
    dist.init_process_group("gloo")
    hangdog.watch(dir="watch")
    dist.barrier()
    hangdog.progress()
    if dist.get_rank() == 0:
        dist.all_reduce(torch.ones(1))
    dist.barrier()
    """
    with Job(tmp_path, torchrun(2, write_script(tmp_path, source))) as job:
        report = report_of(job)
        first = report["findings"][0]
        assert (report["verdict"], first["cause"], first["ranks"]) == ("hung", "collective-mismatch", [0])


CELLS = ("import hangdog, time; hangdog.watch(dir='watch', stall_after=2); hangdog.progress()", "time.sleep(600)")


def test_a_repl_is_stalled_only_while_it_runs_a_line(tmp_path):
    ours, theirs = pty.openpty()
    with Job(tmp_path, [sys.executable, "-q"], stdin=theirs) as job:
        os.write(ours, f"{CELLS[0]}; print('watching', flush=True)\n".encode())
        job.wait_for_output("watching\n")
        assert quiet_for(job, 5)
        os.write(ours, f"{CELLS[1]}\n".encode())
        assert report_of(job)["verdict"] == "stalled"
    os.close(ours)
    os.close(theirs)


def test_a_notebook_is_stalled_only_while_it_runs_a_cell(tmp_path):
    pytest.importorskip("ipykernel")
    source = f"""
    from jupyter_client.manager import KernelManager
    manager = KernelManager(transport="ipc", ip="kernel")
    manager.start_kernel()
    client = manager.client()
    client.start_channels()
    client.wait_for_ready(100)
    print(client.execute({CELLS[0]!r}, reply=True)["content"]["status"], flush=True)
    input()
    client.execute({CELLS[1]!r}, reply=True)
    """
    with bare(tmp_path, source) as job:
        wait_for(lambda: job.stdout == "ok\n", "the first cell")
        assert quiet_for(job, 5)
        job.process.stdin.write(b"\n")
        job.process.stdin.flush()
        assert report_of(job)["verdict"] == "stalled"


def test_ending_the_job_clears_the_shared_memory_that_it_leaked(tmp_path):
    leak = "import os\nprint(name := f'/dev/shm/torch_{os.getpid()}_1_0', flush=True)\nopen(name, 'w').close()\n"
    with bare(tmp_path, leak + ORPHANED) as job:
        assert job.wait() < 0
        wait_for(lambda: not job.survivors(), "the supervisor to end")
        assert job.stdout.startswith("/dev/shm/") and not os.path.exists(job.stdout.strip())
