"""A look changes none of the job's variables, and copies none of a forked child's data."""

import pytest

from tests.probe.waiting import examined
from tests.support.jobs import wait_for
from tests.support.probed import every_python
from tests.support.pythons import python

PAUSE = """
sys.stdout.reconfigure(line_buffering=True)
def pause():
    ready()
    while not os.path.exists("go"):
        time.sleep(0.01)
"""
# Each prints what it would print with nobody looking.
UNCHANGED = {
    "the dictionary that locals() gave": """
        def train(lr=0.1, ranks=8):
            config = locals()
            config["lr"] *= config.pop("ranks")
            model = object()
            pause()
            print(config == {"lr": 0.8})
        train()
        """,
    "the dictionary that a callee took from its caller's frame": """
        def hyperparameters():
            return sys._getframe(1).f_locals
        def train(lr=0.1):
            config = hyperparameters()
            config["lr"] = 0.8
            pause()
            print(config["lr"] == 0.8)
        train()
        """,
    "an assignment in a debugger": """
        import bdb
        class Debugger(bdb.Bdb):
            def user_line(self, frame):
                frame.f_locals["lr"] = 0.001
                pause()
                self.set_continue()
        def train():
            lr = 0.1
            Debugger().set_trace()
            pass
            print(lr == 0.001)
        train()
        """,
    "the variables under a profile hook": """
        def hook(*args):
            if args[1] == "c_call" and args[2] is abs:
                pause()
        def train():
            lr = 0.1
            abs(0)
            print(lr == 0.1)
        sys.setprofile(hook)
        train()
        """,
}


def output_after_a_look(folder, version, source):
    with examined(folder, python(version), source, prelude=PAUSE, describe_calls=True) as examine:
        report = examine()
        assert not [line for line in report.unseen if "probe failed" in line]
        (folder / "go").touch()
        printed = folder / "stdout.txt"
        wait_for(lambda: printed.read_text().endswith("\n"))
        return printed.read_text().removeprefix("ready").strip()


@every_python
@pytest.mark.parametrize("name", UNCHANGED)
def test_a_look_leaves_alone(tmp_path, name, version):
    assert output_after_a_look(tmp_path, version, UNCHANGED[name]) == "True"


@every_python
def test_variables_are_read_safely_while_their_frames_come_and_go(tmp_path, version):
    source = """
        from _hangdog.probe import variables
        def churn(depth, shared):
            own = [depth]
            inner = lambda: shared
            if depth % 2:
                del own
            return depth and churn(depth - 1, shared)
        thread = start(lambda: [churn(30, "cell") for _ in iter(int, 1)])
        sys.setswitchinterval(1e-5)
        seen = set()
        for _ in range(2000):
            frame = sys._current_frames()[thread.ident]
            while frame:
                found = variables.of_frame(frame)
                if frame.f_code.co_name == "churn" and "inner" in found:
                    seen.add((found["shared"], found.get("own", [found["depth"]]) == [found["depth"]]))
                frame = frame.f_back
        pause()
        print(seen == {("cell", True)})
    """
    assert output_after_a_look(tmp_path, version, source) == "True"


def test_a_look_copies_none_of_a_forked_childs_data(tmp_path):
    source = """
        import gc
        gc.disable()
        records = [[] for _ in range(2_000_000)]
        def private_mb():
            lines = [line for line in open("/proc/self/smaps_rollup") if line.startswith("Private_Dirty")]
            return int(lines[0].split()[1]) >> 10
        def work(records):
            start(lambda: (time.sleep(600), records[0]))
            before = private_mb()
            pause()
            print(private_mb() - before, flush=True)
        child = mp.Process(target=work, args=(records,))
        child.start(), child.join()
    """
    assert int(output_after_a_look(tmp_path, "3.11", source)) < 12  # The records have over 120.
