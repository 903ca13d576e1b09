"""Whole jobs that are struck again and again end with the weights of an undisturbed run."""

import json
import re
import sys

import pytest

from tests.remedy import nights
from tests.remedy.lab import PROGRAMS
from tests.support import stacks, standin_gpu
from tests.support.jobs import BIN, HANGDOG, free_port, wait_for
from tests.support.slurm import real_slurm


def assert_nothing_lost(night, strikes, stack):
    assert night.is_exact
    for (ending, *_), (steps, _) in zip(strikes, night.costs, strict=True):
        assert steps <= (1 + nights.SNAPSHOT_EVERY if ending == "kill" and stack not in nights.REPLICATED else 1)


@pytest.mark.timeout(1500)
@pytest.mark.parametrize(
    "stack", [each if each == "ddp" else pytest.param(each, marks=pytest.mark.slow) for each in nights.STACKS]
)
def test_every_ending_is_survived(tmp_path, stack):
    if stack.startswith("zero"):
        stacks.require("deepspeed")
    strikes = nights.plan(seed=nights.STACKS.index(stack))
    assert_nothing_lost(nights.night(tmp_path, stack, strikes), strikes, stack)


@standin_gpu.needs_cuda_torch
@pytest.mark.timeout(1500)
@pytest.mark.parametrize(
    "stack", ["fp16", *(pytest.param(each, marks=pytest.mark.slow) for each in ("ddp", "fsdp2", "offload", "three"))]
)
def test_every_ending_is_survived_with_python_ahead_of_the_gpu(tmp_path, stack):
    ranks = 3 if stack == "three" else 2
    strikes = nights.plan(seed=nights.GPU_STACKS.index(stack), ranks=ranks, gpu=True)
    night = nights.night(tmp_path, stack, strikes, ranks=ranks, gpu=True)
    assert_nothing_lost(night, strikes, stack)
    if stack in nights.REPLICATED:  # A shard comes from a snapshot, which is older.
        said = (night.folder / "stderr.txt").read_text()
        assert set(re.findall(r"hangdog: crashed .* after step (\d+)", said)) <= set(
            re.findall(r"Saved step (\d+)", said)
        )


@pytest.mark.slow
@pytest.mark.parametrize("stack", ["trainer", "lightning"])
def test_a_framework_resumes_with_no_edit(tmp_path, stack):
    strikes = [["exception", 0, 6, "accumulation"]]
    night = nights.night(tmp_path, stack, strikes, ranks=1)
    assert_nothing_lost(night, strikes, stack)
    assert nights.values(night.logs[0], "resumed") == [0, 6]


@pytest.mark.slow
def test_a_stopped_rank_and_a_hang_without_proof_are_survived(tmp_path):
    strikes = nights.plan(seed=1, endings=("stop", "sleep"))
    assert_nothing_lost(nights.night(tmp_path, "ddp", strikes, give_up_after="20s"), strikes, "ddp")


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_night_under_slurm(tmp_path):
    strikes = [["stop", 1, 2, "forward"], ["sleep", 0, 4, "validation"], ["requeue", 1, 6, "accumulation"]]
    meet = f"--nnodes 2 --node-rank $SLURM_NODEID --master-addr node0 --master-port {free_port()}"
    (tmp_path / "node.sh").write_text(f"exec {BIN}/torchrun {meet} {PROGRAMS}/stacks.py ddp")
    variables = f"EPOCHS=2 STRIKES='{json.dumps(strikes)}'"
    script = f"{variables} srun {HANGDOG} run {' '.join(nights.NIGHT)} 20s -- sh node.sh && touch done"
    (folder := tmp_path / "slurm").mkdir()
    with real_slurm(folder) as slurm, slurm.job(tmp_path, "sbatch", "-N2", "--requeue", "--wrap", script):
        for name in ("struck-0", "struck-1", "struck-2", "done"):
            wait_for((tmp_path / name).exists, name)
    night = nights.read(tmp_path, ranks=2)
    assert night.weights == nights.run(tmp_path / "clean", "ddp", 2).weights
    assert all(steps <= 1 for steps, _ in nights.costs(night, strikes))
    assert not list(tmp_path.glob("hangdog-runs/*/state"))


def test_resume_does_nothing_in_a_job_that_is_not_watched():
    import hangdog

    assert "_hangdog.remedy" not in sys.modules
    assert hangdog.resume(model=object()) == 0
