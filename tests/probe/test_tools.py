"""Memory limits, coverage, profilers and pickle find a probed Python as they find a bare one."""

import subprocess
import sys

import pytest

from tests.support.jobs import PATIENCE_S, write_script
from tests.support.probed import compare, every_python, look, run, started

ADDRESS_SPACE = "int(open('/proc/self/statm').read().split()[0]) * resource.getpagesize()"


@every_python
def test_programs_that_fit_a_limit_on_address_space_still_do(probes, tmp_path, version):
    source = """
        import os, resource, subprocess, sys
        def limit(megabytes):
            resource.setrlimit(resource.RLIMIT_AS, (megabytes << 20,) * 2)
        print(resource.getrlimit(resource.RLIMIT_AS), flush=True)
        for most, use in ((64, 20), (256, 200), (256, 260)):
            program = f"bytes({use} << 20)"
            inside = f"import resource; resource.setrlimit(resource.RLIMIT_AS, ({most} << 20,) * 2); {program}"
            for code, before in ((inside, None), (program, lambda: limit(most))):
                print(subprocess.run([sys.executable, "-c", code], preexec_fn=before, capture_output=True).returncode)
        sys.stdout.flush()
        print(os.waitpid(os.fork() or limit(256) or os._exit(not bytes(200 << 20)), 0)[1])
    """
    assert compare(probes, version, source, tmp_path).stdout.splitlines()[1:] == list("0000110")


def test_a_look_takes_no_address_space_from_a_process_with_little(probes, tmp_path):
    source = f"""
        import resource
        resource.setrlimit(resource.RLIMIT_AS, (512 << 20,) * 2)
        before = {ADDRESS_SPACE}
        print()
        input()
        print({ADDRESS_SPACE} - before)
    """
    with started(probes, tmp_path, source) as job:
        snapshot = look(probes, job.pid)
        assert int(job.communicate("\n")[0]) < 4 << 20
    assert snapshot.processes[0].main.stack[0].file.endswith("train.py")
    assert "RLIMIT_AS" in snapshot.gaps[0]


@every_python
def test_the_probes_small_stack_holds_the_deepest_recursion(probes, tmp_path, version):
    source = """
        import marshal, sys
        def deeper(request):
            return deeper(request)
        def nested(request):
            for _ in range(1900):
                request = [request]
            return {"size": len(marshal.dumps(request))}
        sys.modules["_hangdog.probe.server"].handlers.update(deeper=deeper, nested=nested)
        print()
        input()
    """
    with started(probes, tmp_path, source, version) as job:
        assert probes.ask({job.pid: {"ask": "deeper"}}, PATIENCE_S) == {job.pid: {"failed": "RecursionError"}}
        assert probes.ask({job.pid: {"ask": "nested"}}, PATIENCE_S)[job.pid]["size"] > 1900


def test_coverage_reports_the_same_files(probes, tmp_path):
    coverage = [sys.executable, "-m", "coverage"]
    script = write_script(tmp_path, "import threading, _pytest.runner\nthreading.Thread(target=print).start()\n")
    reports = []
    for start in (subprocess.run, lambda command, cwd: run(probes, command, cwd=cwd)):
        start([*coverage, "run", script], cwd=tmp_path)
        reports.append(subprocess.check_output([*coverage, "report"], cwd=tmp_path, text=True))
    assert reports[0] == reports[1] and "train.py" in reports[0]


@pytest.mark.parametrize("version", ["3.12", "3.13"])
def test_cprofile_sees_nothing_of_a_look(probes, tmp_path, version):
    source = """
        import cProfile, pstats, sys
        def train():
            print()
            input()
        with cProfile.Profile() as profile:
            train()
        rows = pstats.Stats(profile).stats
        print([name for file, _, name in rows if "_hangdog" in file], [sys.monitoring.get_tool(n) for n in (3, 4)])
    """
    with started(probes, tmp_path, source, version) as job:
        assert look(probes, job.pid).processes[0].probe == "answered"
        assert job.communicate("\n")[0] == "[] [None, None]\n"


def test_what_is_wrapped_pickles_and_shows_its_signature_as_before(probes, tmp_path):
    source = """
        import faulthandler, inspect, logging, os, pickle, subprocess, sys, threading, tqdm
        bar = tqdm.tqdm(total=3, disable=True)
        print()
        input()
        for each in (bar.update, tqdm.tqdm.update, os.dup2, threading.Thread.start, subprocess.Popen.send_signal):
            print(pickle.loads(pickle.dumps(each)).__qualname__, inspect.signature(each), inspect.getdoc(each))
        print(sys.stdout.write.__name__, inspect.signature(sys.stdout.write))
    """
    with started(probes, tmp_path, source) as job:
        assert "bars" in probes.ask({job.pid: {"ask": "listen"}}, PATIENCE_S)[job.pid]
        probed = job.communicate("\n")[0]
    assert "\n" + probed == subprocess.check_output([sys.executable, "train.py"], cwd=tmp_path, input="\n", text=True)


@every_python
def test_a_failing_hook_leaves_the_jobs_locals_alone(probes, tmp_path, version):
    source = """
        import threading
        kept = []
        class Odd(threading.Thread):
            @property
            def name(self):  # which the probe reads
                rate = 1
                kept.append(locals())
                kept[0]["rate"] = 8
                raise ValueError
        Odd().start()
        print(kept[0]["rate"] if kept else 8)
    """
    assert compare(probes, version, source, tmp_path).stdout == "8\n"
