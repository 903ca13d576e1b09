"""A real Slurm with three nodes, of which one fails."""

import json
import os
import signal
import sys
from pathlib import Path

import psutil
import pytest

from tests.remedy.lab import PROGRAMS
from tests.support.jobs import BIN, HANGDOG, free_port, wait_for
from tests.support.slurm import real_slurm

pytestmark = pytest.mark.slow

SRUN = f"srun --no-kill --kill-on-bad-exit=0 {HANGDOG} run --dir watch --on-hang restart --requeue --grace 5s"


@pytest.fixture
def slurm(tmp_path_factory):
    with real_slurm(tmp_path_factory.mktemp("slurm"), nodes=("alpha", "beta", "gamma")) as cluster:
        yield cluster


def kill_tasks_on(node, folder):
    found = [each for each in psutil.process_iter(["cwd", "environ"]) if each.info["cwd"] == str(folder)]
    tasks = [
        each
        for each in found
        if (own := each.info["environ"]).get("SLURMD_NODENAME") == node and "SLURM_STEP_ID" in own
    ]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for each in tasks:
            os.kill(each.pid, number)


def submit(slurm, folder, script, *options):
    (folder / "job.sh").write_text(f"#!/bin/bash\n{script}\n")
    return slurm.job(folder, "sbatch", "--requeue", "--output=out", "--open-mode=append", *options, "job.sh")


def test_a_spare_takes_the_place_of_a_node_that_goes_down(slurm, tmp_path):
    meet = f"--nnodes 2 --node-rank $SLURM_NODEID --master-addr node0 --master-port {free_port()}"
    training = f"sh -c 'exec {BIN}/torchrun {meet} {PROGRAMS}/stacks.py ddp'"
    script = f"export GLOO_SOCKET_IFNAME=eth0 STEP_S=0.5 EPOCHS=5; {SRUN} --resume -- {training}"
    with submit(slurm, tmp_path, script, "-N3", "--no-kill") as job:
        wait_for(lambda: (log := tmp_path / "log-1.jsonl").exists() and '"step": 8' in log.read_text())
        kill_tasks_on("beta", tmp_path)
        slurm.ask("scontrol", "update", "NodeName=beta", "State=DOWN", "Reason=test")
        wait_for(lambda: not slurm.ask("squeue", "--noheader", "--states=RUNNING,PENDING"), "the job's end", 300)
        (report,) = job.reports()
    assert (report["faulty_nodes"], "the job goes on with gamma" in (tmp_path / "out").read_text()) == (["beta"], True)
    log = [json.loads(line) for line in (tmp_path / "log-1.jsonl").read_text().splitlines()]
    assert [each["resumed"] >= 7 for each in log if "resumed" in each] == [False, True] and "weights" in log[-1]


def test_a_requeue_avoids_the_node_that_was_lost(slurm, tmp_path):
    rank = f"RANK=$SLURM_PROCID WORLD_SIZE=2 exec {sys.executable} {Path(__file__).with_name('light.py')}"
    script = f"echo on $SLURM_JOB_NODELIST; {SRUN} -- sh -c '{rank}'"
    with submit(slurm, tmp_path, script, "-N2", "--no-kill"):
        wait_for(lambda: len(list(tmp_path.glob("ran-0.*"))) == 2)
        kill_tasks_on("beta", tmp_path)
        (tmp_path / "finish").touch()
        wait_for(lambda: (tmp_path / "out").read_text().count("on alpha") == 2, "the requeued job", 300)
    placed = [line for line in (tmp_path / "out").read_text().splitlines() if line.startswith("on ")]
    assert placed == ["on alpha,beta", "on alpha,gamma"]
