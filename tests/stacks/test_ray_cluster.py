"""A Ray cluster that was started first, on two test hosts that reach nothing else."""

import contextlib
import shutil
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.support import stacks
from tests.support.jobs import BIN, HANGDOG, Job, wait_for, write_script
from tests.support.network import Network

pytestmark = pytest.mark.slow

HEAD = f"{Network.address(0)}:6399"
JOIN = f"import ray; ray.init(address='{HEAD}', _node_ip_address='{Network.address(0)}')"

DRIVER = f"""
    import threading, time
    {JOIN}

    @ray.remote(resources={{"far": 1}})
    class Learner:
        def __init__(self):
            self.lock = threading.Lock()
        def train(self, seconds):
            import hangdog
            for _ in range(seconds * 5):
                time.sleep(0.2)
                hangdog.progress()
        def save(self):
            with self.lock:
                with self.lock:
                    pass

    learner = Learner.remote()
    ray.get(learner.train.remote(45))
    print("trained", flush=True)
    ray.get(learner.save.remote())
"""
BYSTANDER = f"""
    import sys
    {JOIN}

    @ray.remote(resources={{"far": 1}})
    class Other:
        def is_probed(self):
            return "_hangdog" in sys.modules

    other = Other.remote()
    for _ in range(2):
        print("probed:", ray.get(other.is_probed.remote()), flush=True)
        input()
"""


class Cluster:
    def __init__(self, network, home, stack):
        self._network, self.home, self._stack = network, home, stack
        self._env = stacks.private_home(home) | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}
        (home / ".ray").mkdir()
        (home / ".ray/auth_token").write_text("0" * 64)

    def run(self, name, host, *command, source=None):
        (folder := self.home / name).mkdir(exist_ok=True)
        if source:
            write_script(folder, source)
        return self._stack.enter_context(Job(folder, self._network.on(host, *command), self._env))

    def start(self, host, *options, prefix=()):
        common = ["--block", f"--node-ip-address={Network.address(host)}", "--object-store-memory=100000000"]
        node = self.run(f"node{host}", host, *prefix, BIN / "ray", "start", *common, "--disable-usage-stats", *options)
        node.wait_for_output("will now block")


def end_those_in(folder):
    """Ray's processes overwrite their environment with their titles, so they are known by their folder."""
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if Path(process.cwd()).is_relative_to(folder):
                process.kill()


@pytest.fixture
def cluster():
    stacks.require("ray")
    with contextlib.ExitStack() as stack:
        home = Path(tempfile.mkdtemp(prefix="ray-"))  # short, for Ray's sockets
        stack.callback(shutil.rmtree, home, ignore_errors=True)
        network = stack.enter_context(Network(2))
        stack.callback(end_those_in, home)
        started = Cluster(network, home, stack)
        started.start(0, "--head", "--port=6399", "--include-dashboard=false", "--num-cpus=0")
        (home / "driver").mkdir()
        without_the_script = ["sh", "-c", f'mount -t tmpfs none {home}/driver && exec "$@"', "sh"]
        started.start(1, f"--address={HEAD}", "--num-cpus=2", '--resources={"far": 2}', prefix=without_the_script)
        yield started
        for log in (*home.glob("*/stderr.txt"), *home.glob("ray/session_latest/logs/raylet*.err")):
            print(log, log.read_text()[-3000:], sep="\n")  # shown if the test has failed


def agents(home):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if "supervise.ray.agent" in " ".join(process.cmdline()) and process.environ().get("HOME") == str(home):
                found.append(process)
    return found


def test_one_verdict_names_the_actor_its_node_and_its_line_and_no_other_job_is_touched(cluster):
    bystander = cluster.run("bystander", 0, sys.executable, "train.py", source=BYSTANDER)
    bystander.wait_for_output("probed: False")
    flags = ["--dir", "watch", "--stall-after", "40s", "--give-up-after", "40s", "--on-hang", "kill"]
    job = cluster.run("driver", 0, HANGDOG, "run", *flags, "--", sys.executable, "train.py", source=DRIVER)
    wait_for(lambda: "trained" in job.stdout or job.process.poll() is not None, "the healthy part", 200)
    assert len(agents(cluster.home)) == 1

    assert job.wait() == 124
    assert {report["findings"][0]["summary"] for report in job.reports()} == {
        "Actor Learner on node1 waits for lock `self.lock`, which it holds itself."
    }
    report = job.reports()[0]
    finding = report["findings"][0]
    assert report["likely_hung"] and not report["blind"]
    assert [each["host"] for each in finding["processes"]] == ["node1"]
    assert (finding["locations"][0]["line"], finding["locations"][0]["code"]) == (15, "with self.lock:")

    wait_for(lambda: not agents(cluster.home), "the agent to go")
    bystander.process.stdin.write(b"\n")
    bystander.process.stdin.flush()
    wait_for(lambda: bystander.stdout.count("probed: False") == 2, "the other job's actor to answer again")
