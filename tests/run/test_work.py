"""A job that takes no steps is stalled only if it shows no work. Real jobs, sampled as the supervisor does."""

import contextlib
import os
import subprocess
import sys
import time

import pytest

from hangdog.collect.activity.work import WorkMeter
from hangdog.collect.kernel import procfs
from hangdog.collect.probe_client.injection import injecting, probe_folder
from hangdog.diagnose import diagnose
from hangdog.model.evidence import FORMAT, Evidence
from hangdog.model.threads import Syscall, Work
from tests.support.cases import recorded
from tests.support.jobs import PATIENCE_S, wait_for, watched, write_script
from tests.support.probed import every_python, look, started

# Each `for n in turns()` runs until the test ends, and says how far it has come.
PRELUDE = """
import itertools, logging, multiprocessing, os, subprocess, sys, threading, time
def turns():
    for n in itertools.count(1):
        yield n
        os.symlink(str(n), "next"), os.rename("next", "turn")
        time.sleep(0.005)
"""
WORK = {
    "prints": ("output", "for n in turns(): print('encoded', n, 'files')"),
    "logs to a file": (
        "output",
        "logging.basicConfig(filename='run.log', level=0)\nfor n in turns(): logging.info('shard %d', n)",
    ),
    "tqdm": ("bar", "import tqdm\nfor n in tqdm.tqdm(turns(), total=10**6, mininterval=0): pass"),
    "hidden tqdm": ("bar", "import tqdm\nbar = tqdm.tqdm(disable=True)\nfor n in turns(): bar.update()"),
    "one tqdm for each epoch": (
        "bar",
        "import tqdm\nfor n in turns():\n  for _ in tqdm.trange(5, mininterval=0): pass",
    ),
    "rich": (
        "bar",
        "import rich.progress as r\nbar = r.Progress()\ntask = bar.add_task('', total=10**6)\n"
        "for n in turns(): bar.advance(task)",
    ),
    "writes": ("writing", "out = open('tokens.bin', 'wb', 0)\nfor n in turns(): out.write(bytes(99))"),
    "reads": (
        "reading",
        "open('corpus', 'wb').truncate(1 << 24)\nsource = open('corpus', 'rb', 0)\nfor n in turns(): source.read(99)",
    ),
    "joins a thread that prints": (
        "output",
        "job = threading.Thread(target=lambda: [print('part', n) for n in turns()])\njob.start()\njob.join()",
    ),
    "awaits a program that prints": (
        "output",
        "subprocess.run(['sh', '-c', 'while :; do n=$((n+1)); echo part $n; ln -sfn $n turn; done'])",
    ),
}
NO_WORK = {
    "retries": "for n in turns(): print('attempt', n)",
    "logs its retries to a file": "out = open('notes.txt', 'w', 1)\nfor n in turns(): print('retry', n, file=out)",
    "rewrites a file": "out = open('part', 'wb', 0)\nfor n in turns(): out.seek(0), out.write(bytes(99))",
    "rereads a file": "source = open('train.py', 'rb', 0)\nfor n in turns(): source.seek(0), source.read()",
    "starts a bar again and again": "import tqdm\nfor n in turns():\n  with tqdm.tqdm(total=50) as bar:\n"
    "    bar.update(3), bar.update(4)",
}


def sampled(folder, source):
    """A look at the job, with only the work that it has shown after its first rounds."""

    def turn():
        return int(os.readlink(folder / "turn")) if os.path.lexists(folder / "turn") else 0

    def pids():
        return [job.pid, *procfs.descendants(job.pid)]

    def sample():
        goal = turn() + 12
        wait_for(lambda: turn() >= goal)
        probes.refresh()
        meter.sample(pids(), 0, 1000)
        return time.monotonic()

    command = [sys.executable, "-u", write_script(folder, PRELUDE + source)]
    with probe_folder() as probes, open(folder / "screen", "w") as screen:
        job = subprocess.Popen(command, cwd=folder, env=injecting(probes, os.environ), stdout=screen, stderr=screen)
        try:
            meter = WorkMeter(probes)
            settled = [sample() for _ in range(5)][2]
            snapshot = look(probes, *pids())
            meter.add_to(snapshot, 0)
            recent_s = time.monotonic() - settled
        finally:
            for pid in pids():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, 9)
            job.wait()
    for thread in (thread for process in snapshot.processes for thread in process.threads):
        thread.work = tuple(each for each in thread.work if each.age_s < recent_s)
    return snapshot


def signs(snapshot):
    return {each.sign for process in snapshot.processes for thread in process.threads for each in thread.work}


def worked_s(snapshot):
    return diagnose(Evidence(FORMAT, "run", (snapshot,), overdue=True), two_looks=False).worked_s


@pytest.mark.parametrize("name", WORK)
def test_work_is_seen(name, tmp_path):
    sign, source = WORK[name]
    snapshot = sampled(tmp_path, source)
    assert sign in signs(snapshot)
    assert worked_s(snapshot) is not None


@pytest.mark.parametrize("name", NO_WORK)
def test_going_over_the_same_ground_is_no_work(name, tmp_path):
    assert signs(sampled(tmp_path, NO_WORK[name])) == set()


def test_a_monitor_beside_a_loop_that_waits_for_ever_is_not_the_jobs_work(tmp_path):
    source = """
def watch():
    out = open('metrics.csv', 'w', 1)
    for n in turns():
        print('sample', n), print(n, file=out)
threading.Thread(target=watch).start()
while True: time.sleep(0.1)
"""
    snapshot = sampled(tmp_path, source)
    assert signs(snapshot) == {"output", "writing"}
    for thread in snapshot.processes[0].threads:  # where a monitor is at nearly any moment
        thread.syscall = Syscall("sleep")
    assert worked_s(snapshot) is None


@pytest.mark.slow
def test_a_working_job_is_not_given_up_until_it_only_retries(tmp_path):
    source = """
        import itertools, os, time
        end = time.monotonic() + 9
        for n in itertools.count():
            print("converted" if time.monotonic() < end else "retrying", n, flush=True)
            time.sleep(0.05)
    """
    with watched(tmp_path, source, "--stall-after", "4s", "--give-up-after", "4s", "--on-hang", "kill") as job:
        assert job.wait() == 124
        assert [report["findings"][0]["cause"] for report in job.reports()] == ["busy-loop"]
        assert job.reports()[0]["quiet_s"] > 11


@every_python
def test_the_taps_change_no_output_and_take_themselves_out(version, tmp_path):
    source = """
        import sys
        print()
        input()
        print("tapped", "write" in vars(sys.stdout))
        input()
        sys.modules["_hangdog.probe.taps"]._until = 0
        print("lease over")
        print("write" in vars(sys.stdout))
    """
    with probe_folder() as probes, started(probes, tmp_path, source, version) as job:

        def printed():
            return list(probes.ask({job.pid: {"ask": "listen"}}, PATIENCE_S)[job.pid]["printed"].values())

        assert printed() == []
        print(file=job.stdin, flush=True)
        assert job.stdout.readline() == "tapped True\n"
        assert printed()[0].startswith("tapped True")
        assert job.communicate("\n")[0] == "lease over\nFalse\n"


def test_the_log_that_a_librarys_own_thread_keeps_is_not_the_jobs_work():
    evidence = recorded("ray-train-barrier-on-rank0")
    threads = [each for process in evidence.snapshots[-1].processes for each in process.threads]
    for thread in (each for each in threads if each.name == "worker.io"):
        thread.work = (Work("output", 0.1),)
    assert any(each.work for each in threads)
    assert diagnose(evidence).worked_s is None
