"""A job may take any descriptor of the probe's for itself, and use faulthandler as it likes."""

import signal
import subprocess
import sys
import textwrap

import pytest

from hangdog.collect.kernel import procfs
from tests.support.cases import UNPRIVILEGED
from tests.support.jobs import HANGDOG, Job, wait_for, watched, write_script
from tests.support.probed import compare, every_python, look, run, started

PRELUDE = """
    import ctypes, faulthandler, os, resource, signal, threading
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    libc = ctypes.CDLL(None)
    def data():
        return os.open("data", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    def refill():
        while data() < max(ours): pass
    def hold_the_gil():
        threading.Timer(0.05, lambda: print() or ctypes.PyDLL(None).read(0, bytes(2), 1)).start()
    ours = [fd for fd in map(int, os.listdir("/proc/self/fd")) if fd > 9]
"""
IN_PYTHON = {
    "closerange": "os.closerange(3, max(ours) + 1); refill()",
    "dup2": "[os.dup2(data(), fd2=fd) for fd in ours]",
}
UNOBSERVED = {
    "close": "[os.close(fd) for fd in ours]; refill()",
    "native dup2": "[libc.dup2(data(), fd) for fd in ours]",
}
TAKEOVERS = IN_PYTHON | UNOBSERVED


def script(*parts):
    return "\n".join(map(textwrap.dedent, (PRELUDE, *parts)))


def wait_until_gil_is_held(pid):
    def reading():
        return any(each.syscall and each.syscall.fds == (0,) for each in procfs.read_process(pid, "").process.threads)

    wait_for(reading, "the read that holds the GIL")


@every_python
def test_the_job_gets_the_descriptor_numbers_that_it_would_have(probes, tmp_path, version):
    source = "import os; print(os.dup(1), flush=True); print(os.waitpid(os.fork() or os._exit(os.dup(1)), 0)[1] >> 8)"
    assert compare(probes, version, source, tmp_path).stdout == "3\n4\n"


@every_python
def test_nothing_of_the_jobs_is_closed_as_the_interpreter_ends(probes, tmp_path, version):
    source = """
        import ctypes
        libc = ctypes.CDLL(None)
        libc.fdopen.restype = ctypes.c_void_p
        libc.fputs(b"flushed after Python has ended", ctypes.c_void_p(libc.fdopen(libc.dup(1), b"w")))
    """
    assert compare(probes, version, source, tmp_path).stdout == "flushed after Python has ended"


@every_python
@pytest.mark.parametrize("takeover", IN_PYTHON)
def test_a_fatal_signal_right_after_a_takeover_writes_nothing(probes, tmp_path, version, takeover):
    done = compare(probes, version, script("ours = ours or [9]", IN_PYTHON[takeover], "os.abort()"), tmp_path)
    assert (done.returncode, (tmp_path / "data").read_text()) == (-signal.SIGABRT, "")


@pytest.mark.parametrize("takeover", TAKEOVERS)
def test_the_probe_comes_back_with_descriptors_of_its_own(probes, tmp_path, takeover):
    spare = "resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)"
    with started(probes, tmp_path, script(spare, TAKEOVERS[takeover], "print(); input(); os.abort()")) as job:
        wait_for(lambda: probes.refresh() or probes.pages[job.pid].has_dump_file(), "a new dump file")
        wait_for(lambda: look(probes, job.pid).processes[0].probe == "answered", "an answer")
        job.communicate("\n")
    assert "Fatal Python error: Aborted" in probes.pages[job.pid].read_dump()
    assert (tmp_path / "data").read_text() == ""


def test_an_exception_after_a_takeover_is_still_noted(probes, tmp_path):
    run(probes, [sys.executable, write_script(tmp_path, script(IN_PYTHON["dup2"], "1 / 0"))], cwd=tmp_path)
    probes.refresh()
    assert [error["type"] for page in probes.departed for error in page.notes["errors"]] == ["ZeroDivisionError"]


def test_a_probe_that_cannot_come_back_is_reported_as_unseen(tmp_path):
    exhausted = "resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3)); os.closerange(3, max(ours) + 1)"
    with watched(tmp_path, script(exhausted, "signal.pause()"), "--stall-after", "3s") as job:
        assert any("hangdog is not inside" in gap for gap in job.wait_for_report("stalled")["unseen"])


def test_a_daemon_that_opens_many_files_finds_them_empty(tmp_path):
    source = """
        import os, threading
        os.closerange(3, os.sysconf("SC_OPEN_MAX"))
        files = [open(f"shard{n}.bin", "wb", buffering=0) for n in range(300)]
        reader = threading.Thread(target=os.read, args=(0, 1))
        reader.start()
        reader.join()
    """
    with watched(tmp_path, source, "--stall-after", "2s") as job:
        job.wait_for_report("stalled")
        job.process.stdin.close()
        assert job.wait() == 0
    assert {shard.stat().st_size for shard in tmp_path.glob("shard*")} == {0}


@every_python
def test_a_process_that_holds_the_gil_has_its_stacks_read_from_outside(probes, tmp_path, version):
    with started(probes, tmp_path, script("hold_the_gil(); threading.Event().wait()"), version) as job:
        wait_until_gil_is_held(job.pid)
        process = look(probes, job.pid).processes[0]
    assert process.probe == "silent"
    assert [thread.stack[0].function for thread in process.threads] == ["wait", "<lambda>"]


def test_a_stack_that_was_read_from_outside_proves_nothing(tmp_path):
    source = script("ctypes.PyDLL(None).sem_wait(ctypes.create_string_buffer(64))")
    with watched(tmp_path, source, "--stall-after", "3s") as job:
        report = job.wait_for_report("stalled")
        assert "hung" not in [each["verdict"] for each in job.reports()]
    assert report["findings"][0]["locations"][0]["file"].endswith("train.py")


def test_where_its_memory_cannot_be_read_either_the_report_says_so(tmp_path):
    not_dumpable = "libc.prctl(4, 0, 0, 0, 0); ctypes.PyDLL(None).pause()"
    command = [HANGDOG, "run", "--dir", "watch", "--stall-after", "3s", "--", sys.executable]
    with Job(tmp_path, [*UNPRIVILEGED, *command, write_script(tmp_path, script(not_dumpable))]) as job:
        unseen = job.wait_for_report("stalled")["unseen"]
    assert any("could not be read from its memory either" in line for line in unseen)


def test_no_signal_is_handled_or_sent(tmp_path):
    source = script("""
        assert {signal.getsignal(number) for number in range(signal.SIGRTMIN, signal.SIGRTMAX)} == {signal.SIG_DFL}
        for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
            libc.signal(number, libc._exit)
        hold_the_gil()
    """)
    with watched(tmp_path, source, "--stall-after", "2s") as job:
        job.wait_for_report("stalled")
        job.process.stdin.close()
        assert job.wait() == 0


@every_python
def test_faulthandler_seems_off_until_the_job_turns_it_on(probes, tmp_path, version):
    source = """
        import faulthandler
        print(faulthandler.is_enabled(), faulthandler.disable(), faulthandler.enable(), faulthandler.is_enabled())
        print(faulthandler.disable(), faulthandler.is_enabled())
    """
    assert compare(probes, version, source, tmp_path).stdout == "False False None True\nTrue False\n"


@pytest.mark.parametrize("afterwards", ["pass", IN_PYTHON["dup2"], "os.fork() and os._exit(os.wait()[1] & 127)"])
def test_the_jobs_own_faulthandler_keeps_its_file(probes, tmp_path, afterwards):
    source = script("faulthandler.is_enabled() or faulthandler.enable()", afterwards, "os.abort()")
    done = run(probes, [sys.executable, write_script(tmp_path, source)], cwd=tmp_path, stdin=subprocess.DEVNULL)
    assert "Fatal Python error: Aborted" in done.stderr


def test_a_native_handler_for_crashes_outlives_a_takeover(probes, tmp_path):
    source = script("libc.signal(signal.SIGSEGV, libc._exit)", IN_PYTHON["dup2"], "ctypes.string_at(0)")
    assert compare(probes, "3.11", source, tmp_path).returncode == signal.SIGSEGV
