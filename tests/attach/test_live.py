"""hangdog attach, on real processes."""

import json
import os
import re
import subprocess
import sys
import time

import psutil
import pytest

from hangdog.collect.attach.relatives import Machine
from hangdog.collect.kernel import procfs
from tests.support.cases import UNPRIVILEGED
from tests.support.jobs import HANGDOG, Job, hangdog, torchrun, wait_for, watched, write_script
from tests.support.probed import may_trace
from tests.support.terminal import TerminalJob

INVERSION = """
import threading
first, second, both = threading.Lock(), threading.Lock(), threading.Barrier(2)
password = "hunter2-" + "in-a-variable"
def backwards():
    with second:
        both.wait()
        with first:
            pass
threading.Thread(target=backwards).start()
with first:
    both.wait()
    print("ready", flush=True)
    with second:
        pass
"""


def bare(folder, source):
    return Job(folder, [sys.executable, write_script(folder, source)])


def attach(pid, *prefix):
    command = [*prefix, HANGDOG, "attach", "--json", "--watch", "1s", str(pid)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.stderr == ""
    report = json.loads(done.stdout)
    assert done.returncode == (report["verdict"] in ("hung", "stalled"))
    return report


def attach_until(pid, cause, *prefix):
    """On a loaded machine, a job may not have settled yet, and py-spy may miss its deadline."""

    def found():
        report = attach(pid, *prefix)
        return report if [each["cause"] for each in report["findings"][:1]] == [cause] else None

    return wait_for(found, cause)


def switches(pid):
    return [procfs.read_thread(pid, thread.id).switches for thread in psutil.Process(pid).threads()]


@may_trace
def test_a_deadlock_is_found_without_waking_the_job_or_showing_its_variables(tmp_path):
    with bare(tmp_path, INVERSION) as job:
        job.wait_for_output("ready")
        attach_until(job.process.pid, "lock-cycle")
        before = switches(job.process.pid)
        report = attach_until(psutil.Process(job.process.pid).threads()[1].id, "lock-cycle")
        assert report["likely_hung"] and switches(job.process.pid) == before
        assert "hunter2-in" not in json.dumps(report)


def test_with_ptrace_denied_proc_still_shows_a_stopped_child(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = """
    import ctypes, os, signal
    ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)  # not dumpable: seccomp alone leaves /proc/PID/mem open
    if not (child := os.fork()):
        os.kill(os.getpid(), signal.SIGSTOP)
    print("ready", flush=True)
    os.waitpid(child, 0)
    """
    with bare(tmp_path, source) as job:
        job.wait_for_output("ready")
        (child,) = psutil.Process(job.process.pid).children()
        report = attach_until(child.pid, "process-stopped", *UNPRIVILEGED)
        assert report["findings"][0]["processes"][0]["pid"] == child.pid and not report["stacks"]
        assert any("(ptrace) was denied" in line for line in report["unseen"])
        assert child.status() == psutil.STATUS_STOPPED


def test_a_probe_is_used_for_as_long_as_it_answers(tmp_path):
    source = """
    import ctypes, hangdog
    with hangdog.phase("upload"):
        print("ready", flush=True)
        input()
        print("holding the GIL", flush=True)
        ctypes.PyDLL(None).sem_wait(ctypes.create_string_buffer(64))
    """
    with watched(tmp_path, source, "--stall-after", "1h") as job:
        job.wait_for_output("ready")
        (script,) = (each for each in psutil.Process(job.process.pid).children() if each.name().startswith("python"))
        assert attach_until(script.pid, "awaiting-input")["positions"][0]["phase"] == "upload"
        job.process.stdin.write(b"\n")
        job.process.stdin.flush()
        job.wait_for_output("holding the GIL")
        wait_for(lambda: any("got no answer" in line for line in attach(script.pid)["unseen"]))
        assert script.is_running()


@pytest.mark.parametrize("through", ["run", "module", "shell", "watch"])
def test_hangdogs_own_processes_stand_for_the_job(tmp_path, through):
    watch = "import hangdog; hangdog.watch(dir='watch')" if through == "watch" else ""
    script = [sys.executable, write_script(tmp_path, f"import os\n{watch}\nprint(os.getpid(), flush=True)\ninput()")]
    run = ["run", "--dir", "watch", "--", *script]
    command = {
        "run": [HANGDOG, *run],
        "module": [sys.executable, "-m", "hangdog", *run],
        "shell": ["bash", "-c", '"$@"; true', "-", HANGDOG, *run],
        "watch": script,
    }[through]
    with Job(tmp_path, command) as job:
        job.wait_for_output("\n")
        everyone = [process.pid for process in job.survivors()]
        assert len(everyone) > 1
        assert [Machine().job_of(pid) for pid in everyone] == [[int(job.stdout)]] * len(everyone)
        if through == "run":
            (blamed,) = attach_until(job.process.pid, "awaiting-input")["findings"][0]["processes"]
            assert blamed["pid"] == int(job.stdout)


def test_orphans_are_found_but_not_the_shell_or_a_twin_job(tmp_path):
    source = """
    import os, time
    os.pipe()
    if not os.fork():
        if not os.fork():
            print("orphan", os.getpid(), flush=True)
            time.sleep(600)
        os._exit(0)
    os.wait()
    print("top", os.getpid(), flush=True)
    time.sleep(600)
    """
    command = f"{sys.executable} {write_script(tmp_path, source)}"
    with Job(tmp_path, ["bash", "-c", f"{command} > twin.txt & {command}; wait"]) as job:
        wait_for(lambda: "top" in job.stdout and "orphan" in job.stdout)
        pids = [int(word) for word in job.stdout.replace("top", " ").replace("orphan", " ").split()]
        for pid in pids:
            assert sorted(Machine().job_of(pid)) == sorted(pids)


@may_trace
def test_a_training_job_is_healthy_and_then_its_hang_is_found_from_one_rank(tmp_path):
    source = """
    import os, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    model, stop = torch.nn.Linear(64, 64), torch.zeros(1)
    print("ready", flush=True)
    while not stop:
        model(torch.randn(64, 64)).sum().backward()
        stop += os.path.exists("stop")
        dist.all_reduce(stop)
    if dist.get_rank() == 1:
        dist.all_reduce(stop)
    dist.barrier()
    """
    with Job(tmp_path, torchrun(2, write_script(tmp_path, source))) as job:
        wait_for(lambda: job.stdout.count("ready") == 2)
        rank = psutil.Process(job.process.pid).children()[0].pid
        assert Machine().job_of(rank)[0] == job.process.pid and os.getpid() not in Machine().job_of(rank)
        wait_for(lambda: attach(rank)["verdict"] == "healthy")
        (tmp_path / "stop").touch()
        report = attach_until(rank, "collective-mismatch")
        assert (report["verdict"], report["findings"][0]["ranks"]) == ("stalled", [1])


@pytest.mark.parametrize(
    ("argument", "message"), [("0", "not a process id"), ("99999999", "no process 99999999"), ("job", "invalid int")]
)
def test_a_bad_pid_gets_one_line(argument, message):
    done = hangdog("attach", argument)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1) and message in done.stderr


def test_saved_evidence_is_private_gives_the_same_report_and_replaces_nothing(tmp_path):
    saved = tmp_path / "saved.json"
    assert hangdog("attach", "--save", saved, 99999999).returncode == 2 and not saved.exists()
    with bare(tmp_path, "print('ready', flush=True); input()") as job:
        job.wait_for_output("ready")
        arguments = ("attach", "--json", "--watch", "1s", "--save", saved, job.process.pid)
        report = json.loads(hangdog(*arguments).stdout)
        assert "File exists" in hangdog(*arguments).stderr
    assert json.loads(hangdog("explain", "--json", saved).stdout) == report
    assert saved.stat().st_mode & 0o077 == 0


def test_a_process_that_is_not_python_is_refused(tmp_path):
    with Job(tmp_path, ["sleep", "600"]) as job:
        assert "running Python" in hangdog("attach", job.process.pid).stderr


def test_the_drivers_errors_are_in_the_evidence(tmp_path, nvml):
    nvml.plug(1)
    with bare(tmp_path, INVERSION) as job:
        job.wait_for_output("ready")
        command = [HANGDOG, "attach", "--watch", "2s", "--save", "saved.json", str(job.process.pid)]
        with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL) as attached:
            while attached.poll() is None:  # the driver tells only of those that come while somebody listens
                nvml.xid(0, 79)
                time.sleep(0.3)
    events = json.loads((tmp_path / "saved.json").read_text())["events"]
    assert {(event["code"], event["gpu"]) for event in events} == {(79, nvml.uuid(0))}


@may_trace
def test_variables_go_to_the_terminal_and_nowhere_else(tmp_path):
    source = "import time\ndef fetch(shard):\n    print('ready', flush=True)\n    time.sleep(1e6)\nfetch(40_000 + 711)"
    with bare(tmp_path, source) as job:
        job.wait_for_output("ready")
        command = ["attach", "--locals", "--watch", "1s", str(job.process.pid)]
        piped = hangdog(*command)
        assert (piped.returncode, piped.stdout) == (2, "") and "terminal only" in piped.stderr
        (folder := tmp_path / "attach").mkdir()
        script = 'rm -f evidence.json; "$@" --json --save evidence.json > report.json'

        def shows_them():
            with TerminalJob(folder, ["sh", "-c", script, "sh", HANGDOG, *command]) as terminal:
                terminal.wait()
                return "shard = 40711" in terminal.stdout

        wait_for(shows_them)
    for name in ("report.json", "evidence.json"):
        assert "fetch" in (text := (folder / name).read_text()) and not re.search(r"shard\W+40711", text)
