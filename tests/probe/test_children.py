"""The probe's thread stays out of subinterpreters, of children on their way to an exec, and of lost threads' stacks."""

import sys

import pytest

from tests.support.jobs import watched, write_script
from tests.support.probed import compare, every_python, run

SANDBOX = """
    import ctypes, os, pty, subprocess
    def sandbox():
        print(len(os.listdir("/proc/self/task")), ctypes.CDLL(None).unshare(0x10000000), flush=True)
    def become():
        print(len(os.listdir("/proc/self/task")), flush=True)
        os.execvp("true", ["true"])
    class Launcher:
        def launch(self):
            return os.fork() or self.child()
        def child(self):
            become()
"""


@every_python
def test_a_subinterpreter_runs_and_ends_as_it_does_bare(probes, tmp_path, version):
    source = """
        import _testcapi, sys
        _testcapi.run_in_subinterp("print('legacy', flush=True)")
        interpreters = __import__("_interpreters" if sys.version_info >= (3, 13) else "_xxsubinterpreters")
        one = interpreters.create()
        interpreters.run_string(one, "print('isolated', flush=True)")
        interpreters.destroy(one)
    """
    done = compare(probes, version, source, tmp_path)
    if "No module named '_testcapi'" in done.stderr:
        pytest.skip("this Python lacks its test modules")
    assert (done.returncode, done.stdout) == (0, "legacy\nisolated\n")


@every_python
@pytest.mark.parametrize(
    "launch",
    [
        "subprocess.run(['true'], preexec_fn=sandbox.sandbox)",
        "os.waitpid(os.fork() or sandbox.sandbox() or os._exit(0), 0)",
        "os.waitpid(os.fork() or sandbox.become(), 0)",
        "os.waitpid(sandbox.Launcher().launch(), 0)",
    ],
    ids=["preexec_fn", "unshare", "exec", "method"],
)
def test_a_child_on_its_way_to_another_program_has_one_thread(probes, tmp_path, version, launch):
    write_script(tmp_path, SANDBOX, "sandbox.py")
    assert compare(probes, version, f"import os, sandbox, subprocess\n{launch}", tmp_path).stdout.split()[0] == "1"


def test_any_other_child_has_the_probes_thread(probes, tmp_path):
    source = "import os; os.waitpid(os.fork() or os._exit(print(len(os.listdir('/proc/self/task'))) or 0), 0)"
    assert run(probes, [sys.executable, "-uc", source], cwd=tmp_path).stdout == "2\n"


@every_python
@pytest.mark.parametrize("stack_bytes", [0, 1 << 20, 16 << 20])
def test_the_stacks_and_ids_of_threads_lost_in_a_fork_are_left_to_the_job(probes, tmp_path, version, stack_bytes):
    source = f"""
        import os, sys, threading, warnings
        warnings.simplefilter("ignore")
        print(threading.stack_size({stack_bytes}), flush=True)
        lost = threading.Thread(target=threading.Event().wait, daemon=True)
        lost.start()
        ident = lost.ident
        for generation in range(2):
            if pid := os.fork():
                os._exit(os.waitpid(pid, 0)[1])
            print(ident in sys._current_frames(), flush=True)
        print(threading.stack_size())
    """
    assert compare(probes, version, source, tmp_path).stdout.split() == ["0", "False", "False", str(stack_bytes)]


def test_a_child_that_a_side_thread_forked_exits_when_that_thread_ends(tmp_path):
    source = """
        import os, threading
        def save():
            if child := os.fork():
                print(os.waitpid(child, 0)[1])
        threading.Thread(target=save).start()
    """
    with watched(tmp_path, source) as job:
        assert (job.wait(), job.stdout, job.stderr) == (0, "0\n", "")
