"""Runs a training on hosts of their own, and loses one of them. For the tests and benchmarks/nodes.py."""

import contextlib
import json
import signal
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import psutil

from tests.remedy import nights
from tests.remedy.lab import PROGRAMS
from tests.support import standin_gpu
from tests.support.jobs import BIN, HANGDOG, Job, wait_for
from tests.support.network import Network

LOSSES = ("killed", "powered off", "frozen", "cut off")
GIVE_UP_S, EPOCHS, STEP_S, LOST_AT = 30, 5, 0.5, 10
PATIENCE_S = 600


class Cluster:
    """Hosts that each have a network namespace and a /dev/shm, and share one working folder."""

    def __init__(self, folder, network, stack):
        self.folder, self.network, self._stack, self.jobs = folder, network, stack, {}
        (folder / "work").mkdir(parents=True)

    def start(self, host, flags, command, name=None, **variables):
        """Without `flags`, hangdog is left out."""
        (own := self.folder / (name or f"node{host}")).mkdir()
        watcher = [] if flags is None else [HANGDOG, "run", "--dir", "watch", *flags.split(), "--"]
        line = self.network.on(host, "env", "-C", self.folder / "work", *watcher, *command, own_shm=True)
        self.jobs[host] = self._stack.enter_context(Job(own, line, {"GLOO_SOCKET_IFNAME": "eth0", **variables}))
        return self.jobs[host]

    def signal(self, host, number):
        for process in self.jobs[host].survivors():
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)

    def lose(self, host, how):
        if how == "cut off":
            self.network.cut(host)
            return
        if how == "powered off":
            self.network.unplug(host)
        self.signal(host, signal.SIGSTOP)  # Otherwise some would live to see the others die.
        if how != "frozen":
            self.signal(host, signal.SIGKILL)

    def reports(self):
        files = sorted(self.folder.glob("work/watch/incidents/*/report.json"), key=lambda path: int(path.parent.name))
        return [json.loads(file.read_text()) for file in files]

    def log(self, rank):
        path = self.folder / "work" / f"log-{rank}.jsonl"
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def strike_after(self, step, host, how):
        """Lose a host once rank 0 has finished this step, and return the time of that."""

        def has_come():
            assert self.jobs[host].process.poll() is None, "the job has ended too early"
            return max(nights.values(self.log(0), "step"), default=0) >= step

        wait_for(has_come, f"step {step}", PATIENCE_S)
        self.lose(host, how)
        (self.folder / "work" / "struck-0").write_text(str(struck := time.time()))
        return struck


@contextlib.contextmanager
def cluster_of(folder, hosts):
    with Network(hosts) as network, contextlib.ExitStack() as stack:
        yield Cluster(folder, network, stack)


def torchrun(stack, *options):
    script = PROGRAMS / ("frameworks.py" if stack in nights.FRAMEWORKS else "stacks.py")
    # The time of each launch is noted first.
    return ["sh", "-c", 'date +%s.%N >> launches; exec "$@"', "sh", BIN / "torchrun", *options, script, stack]


def static(stack, host):
    return torchrun(stack, "--nnodes=2", f"--node-rank={host}", "--master-addr=node0", "--master-port=29500")


def elastic(stack, nodes, *options):
    meet = ("--rdzv-backend=c10d", "--rdzv-endpoint=node0:29400")
    return torchrun(stack, f"--nnodes={nodes}", *meet, *options)


def light_rank(cluster, host, rank, size, flags, name=None):
    """Start a supervisor whose rank has no torch, and fails when another is lost."""
    variables = {"RANK": str(rank), "WORLD_SIZE": str(size), "MASTER_ADDR": "node0", "MASTER_PORT": "29500"}
    return cluster.start(host, flags, [sys.executable, Path(__file__).with_name("light.py")], name, **variables)


def ranks_running(cluster, attempt):
    """Return the host of each rank that has taken a step in this attempt."""
    return dict(path.name.split(".")[1:] for path in cluster.folder.glob(f"work/ran-{attempt}.*"))


def variables_of(folder, gpu=False):
    variables = {**nights.QUIET, "EPOCHS": str(EPOCHS), "STEP_S": str(STEP_S), "ONE_SEED": "1"}
    return variables | ({**standin_gpu.environment(folder, gpus=3, network=True), "ON_GPU": "1"} if gpu else {})


def outcome(cluster, struck):
    """Return the steps that were done again, and the seconds from the loss to the new launch and to training."""
    logs = [cluster.log(rank) for rank in (0, 1)]
    resumed = next(entry for entry in logs[0] if "resumed" in entry and entry["time"] > struck)
    reached = max(nights.values([each for log in logs for each in log if each["time"] < resumed["time"]], "step"))
    launches = [each for each in map(float, (cluster.folder / "work/launches").read_text().split()) if each > struck]
    return SimpleNamespace(
        again=max(0, reached - resumed["resumed"]),
        launch_s=max(launches, default=struck) - struck,
        training_s=resumed["time"] - struck,
        weights=[nights.values(log, "weights")[-1:] for log in logs],
        reports=cluster.reports(),
    )


def lose_a_node(folder, stack, how, host, gpu=False):
    """Run two nodes and a spare, lose one, and return the `outcome` once the job has finished."""
    snapshots = "" if stack in nights.REPLICATED else "--snapshot-every 2"
    flags = f"--resume --on-hang restart --give-up-after {GIVE_UP_S}s --grace 5s {snapshots}"
    with cluster_of(folder, 3) as cluster:
        variables = variables_of(folder, gpu)
        for each in range(3):
            cluster.start(each, flags, static(stack, each), CUDA_VISIBLE_DEVICES=str(each), **variables)
        struck = cluster.strike_after(LOST_AT, host, how)
        assert [cluster.jobs[each].process.wait(PATIENCE_S) for each in range(3) if each != host] == [0, 0]
        return outcome(cluster, struck)


def clean_weights(folder, stack, gpu=False):
    return [[each] for each in nights.run(folder, stack, EPOCHS, gpu=gpu, ONE_SEED="1").weights]
