"""What a look says of the inside of a thread's call, and that it runs none of the job's code to say it."""

import importlib.metadata
import sys

from hangdog.collect import pyspy
from hangdog.collect.kernel import procfs
from tests.probe.waiting import examined
from tests.support.jobs import Job, wait_for, write_script
from tests.support.probed import every_python, may_trace
from tests.support.pythons import python


def said_once(examine, words):
    """The first finding's text, once it has these words: the program may not have come to its loop yet."""

    def found():
        text = " ".join(line for each in examine().findings[:1] for line in (each.summary, *each.evidence, each.fix))
        return words in text and text

    return wait_for(found, words)


@every_python
def test_a_spinning_thread_is_in_the_loop_that_it_never_leaves(tmp_path, version):
    source = """
        def attempt(rows):
            for row in rows:
                pass
        def search():
            while True:
                attempt(range(3))
                tries = [None for _ in range(3)]
        for epoch in range(3):
            ready()
            search()
        """
    with examined(tmp_path, python(version), source, describe_calls=True) as examine:
        line = (tmp_path / "train.py").read_text().split("\n").index("    while True:", 15) + 1
        assert f"`while` on line {line} " in said_once(examine, f"loop at train.py:{line}, in `search`")


def test_an_array_gives_its_shape_and_neither_its_values_nor_its_own_code(tmp_path):
    source = """
        import dis, numpy
        class Poses(numpy.ndarray):
            def tell(self, *_):
                open("called", "w").close()
            shape = dtype = property(tell)
            __repr__ = __len__ = tell
        def solve(poses):
            ready()
            numpy.fromiter(map(time.sleep, [1e6, poses]), float)
        solve(numpy.full((2, 3), 31337.0, "float32").view(Poses))
        """
    with examined(tmp_path, sys.executable, source, describe_calls=True) as examine:
        said = said_once(examine, "`poses` (Poses float32[2, 3])")
    assert f"numpy {importlib.metadata.version('numpy')}, `fromiter`" in said
    assert "31337" not in said and not (tmp_path / "called").exists()


@may_trace
def test_a_timed_wait_is_still_read_after_the_pause_for_native_frames(tmp_path):
    script = write_script(tmp_path, "import threading\nprint('ready', flush=True)\nthreading.Event().wait(1e6)")
    with Job(tmp_path, [sys.executable, script]) as job:
        job.wait_for_output("ready")

        def timed_wait():
            call = procfs.read_process(job.process.pid, "").process.main.syscall
            return call if call and (call.kind, call.timed) == ("futex", True) else None

        def native_frames():
            try:
                return pyspy.native_stacks(job.process.pid)[job.process.pid]
            except pyspy.Unreadable:  # it may miss its deadline on a loaded machine
                return None

        before = wait_for(timed_wait)
        assert "libc" in wait_for(native_frames)[0].file
        assert wait_for(timed_wait) == before
