"""On a GPU, the state is that of the device's step however far Python is ahead, and following it costs no wait."""

import uuid
from collections import Counter
from pathlib import Path

import psutil
import pytest
import torch

from hangdog.supervise.recover.paused_trainers import PausedTrainers
from tests.remedy.lab import host
from tests.support import standin_gpu
from tests.support.jobs import wait_for

pytestmark = standin_gpu.needs_cuda_torch
needs_abort_hooks = pytest.mark.skipif(torch.__version__ < "2.15", reason="an older torch waits a minute by itself")
slow = pytest.mark.slow
DDP_WAITS = 12  # In its first steps, DDP waits for the GPU to time them.
WAITS = ("Synchronize", "pageable", "cudaFree")


@pytest.fixture(scope="module")
def gpus(tmp_path_factory):
    return standin_gpu.environment(tmp_path_factory.mktemp("gpus"), count=True, queue=1024)


@pytest.fixture(scope="module")
def hosted(gpus):
    with host(["rescue", "resume"], gpus) as running:
        yield running


@pytest.fixture(scope="module")
def hosted_bare(gpus):
    with host([], gpus) as running:
        yield running


def start(lab, world=1, culprit=0, at=None, scenario="train", **options):
    options.update(attempt=uuid.uuid4().hex, world=world)
    return [lab.start(f"on_gpu.{scenario}", rank=n, at=at if n == culprit else None, **options) for n in range(world)]


def finish(lab, **options):
    return [lab.result(pid) for pid in start(lab, **options)]


def assert_resumes(lab, bare, action, firsts, **options):
    """The save has succeeded, and the job goes on from one of these steps to the end of a clean run."""
    assert action.done and "Approximate" not in action.text, action.text
    resumed = finish(lab, **options)
    assert resumed[0]["first"] in firsts
    assert [each["end"] for each in resumed] == [each["end"] for each in finish(bare, **options)]


def await_blocked(pid):
    """Wait until a process has queued all that it can."""
    passed = Path(f"/proc/{pid}/cwd")
    seen = []
    wait_for(lambda: seen.append(len(list(passed.glob("passed-*")))) or len(set(seen[-20:])) == 1 < len(seen) // 20)


def contexts(gpus, pid):
    return sorted(path.name.split("-")[1] for path in Path(gpus["STANDIN_DIR"]).glob(f"gpu-*-{pid}"))


@pytest.mark.parametrize(
    "options",
    [
        {"averaged": True, "summed": True},
        pytest.param({"optimizer": "two"}, marks=slow),
        pytest.param({"optimizer": "fused", "scaled": True}, marks=slow),
        pytest.param({"extra": "fp8"}, marks=slow),
    ],
    ids=str,
)
def test_the_step_before_a_stuck_kernel_is_saved(lab, bare, gpus, options):
    # Python passes steps 4 and 8, at which the training is reviewed, and then blocks on the full queue.
    (pid,) = start(lab, at=3, fault="kernel", steps=80, gpu=1, **options)
    lab.await_file("passed-0-9")
    await_blocked(pid)
    assert not (lab.folder / "passed-0-80").exists()
    action = lab.rescue()
    assert contexts(gpus, pid) == ["1"]
    lab.close()
    assert_resumes(lab, bare, action, [3], steps=80, **options)


@pytest.mark.parametrize("options", [{"snapshot_every": 2}, pytest.param({"extra": "waiting"}, marks=slow)], ids=str)
def test_a_hang_that_surfaces_in_our_own_hook_is_saved(lab, bare, options):
    (pid,) = start(lab, at=3, fault="kernel", **options)
    lab.await_file("stuck-0")
    await_blocked(pid)
    action = lab.save()
    assert "snapshot" not in action.text
    assert_resumes(lab, bare, action, [3], **options)


def test_queued_work_that_can_finish_is_waited_for(lab, bare):
    start(lab, gpu_ms=300, steps=40)
    lab.await_file("passed-0-3")
    assert_resumes(lab, bare, lab.save(is_moving=True), range(3, 40), steps=40)


def test_a_killed_rank_that_was_far_ahead_of_its_gpu_keeps_its_buffers_and_its_place(lab, bare):
    options = {"world": 2, "wrap": "ddp", "steps": 24}
    pids = start(lab, at=DDP_WAITS + 6, fault="kill", slow_from=DDP_WAITS, gpu_ms=60_000, **options)
    wait_for(lambda: not psutil.pid_exists(pids[0]))
    assert_resumes(lab, bare, lab.save(is_moving=True), [DDP_WAITS - 1, DDP_WAITS], **options)


@slow
@pytest.mark.parametrize("wrap", ["fsdp", "offload"])
def test_shards_are_saved_behind_a_stuck_collective(lab, bare, wrap):
    pids = start(lab, world=2, wrap=wrap, culprit=1, at=7, fault="hang")
    lab.await_file("stuck-1")
    await_blocked(pids[0])
    assert_resumes(lab, bare, lab.save(is_moving=True), [7], world=2, wrap=wrap)


@slow
def test_weights_outside_ddp_are_compared_without_a_wait(lab, bare):
    options = {"world": 2, "wrap": "head"}
    pids = start(lab, culprit=1, at=6, slow_from=5, fault="kill", **options)
    wait_for(lambda: not psutil.pid_exists(pids[1]))
    action = lab.save(is_moving=True)
    assert action.done, action.text


@slow
def test_state_that_the_gpu_has_not_computed_is_refused(lab):
    start(lab, at=3, fault="kernel", optimizer="rebinding")
    lab.await_file("passed-0-12")
    assert "makes new tensors at each step" in lab.save().text


@pytest.fixture
def broken_network(gpus):
    yield (flag := Path(gpus["STANDIN_DIR"], "nccl-error")).touch
    flag.unlink(missing_ok=True)


def is_held(lab, pid):
    lab.probes.refresh()
    return lab.probes.pages[pid].notes.get("held")


def hang_with_nccl_mode(lab, mode, **options):
    variables = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": mode, "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "10"}
    pids = start(lab, world=2, wrap="ddp", culprit=1, at=DDP_WAITS, fault="hang", variables=variables, **options)
    lab.await_file("stuck-1")
    lab.await_file(f"passed-0-{DDP_WAITS + 2}")
    return pids


@needs_abort_hooks
@pytest.mark.parametrize("cause", ["error", pytest.param("time-out", marks=slow)])
def test_nccls_abort_waits_until_the_state_is_written(lab, bare, gpus, broken_network, cause):
    pids = hang_with_nccl_mode(lab, "1", steps=24, timeout_s=10 if cause == "time-out" else 600)  # torchrun's mode
    if cause == "error":
        broken_network()
    wait_for(lambda: is_held(lab, pids[0]))
    action = lab.rescue(is_moving=True)
    assert psutil.pid_exists(pids[0])
    PausedTrainers(lab.probes).release(is_final=True)
    wait_for(lambda: not psutil.pid_exists(pids[0]))
    lab.close()
    Path(gpus["STANDIN_DIR"], "nccl-error").unlink(missing_ok=True)
    assert_resumes(lab, bare, action, [DDP_WAITS], world=2, wrap="ddp", steps=24)


@slow
@needs_abort_hooks
def test_updates_that_ran_past_an_aborted_collective_are_never_saved(lab, broken_network):
    pids = hang_with_nccl_mode(lab, "2", steps=80, scenario="outlive_an_error")
    broken_network()
    wait_for(lambda: is_held(lab, pids[0]) and is_held(lab, pids[1]))
    assert f"Saved step {DDP_WAITS}" in lab.rescue(is_moving=True).text
    PausedTrainers(lab.probes).release(is_final=True)
    lab.await_file("failed-0")
    assert "unfinished gradients" in lab.save(is_moving=True).text


def added_calls(lab, bare, **options):
    ours, theirs = (finish(each, **options)[0]["calls"] for each in (lab, bare))
    return [Counter(one) - Counter(other) for one, other in zip(ours, theirs, strict=True)]


@pytest.mark.parametrize(
    "options",
    [
        {"world": 2, "wrap": "head", "optimizer": "fused", "scaled": True},
        pytest.param({"world": 2, "wrap": "fsdp"}, marks=slow),
        pytest.param({"extra": "fp8"}, marks=slow),
        pytest.param({"summed": True}, marks=slow),
    ],
    ids=str,
)
def test_following_a_step_adds_no_wait_and_few_calls(lab, bare, options):
    added = added_calls(lab, bare, **options)
    assert not [name for step in added for name in step if any(wait in name for wait in (*WAITS, "context"))]
    assert added[11]["cudaEventRecordWithFlags"] + added[11]["cudaEventRecord"] in (2, 3, 4)
    assert added[11]["memcpy D2H"] <= 5  # One of them may be the sample of the weights that every watched job takes.


def test_nothing_is_added_while_a_graph_is_captured(lab, bare):
    assert lab.run("on_gpu.capture") == bare.run("on_gpu.capture")
    assert "its optimizer runs in a CUDA graph" in lab.said(lab.pids[0])


def test_no_context_is_made_on_a_gpu_that_the_job_does_not_use(lab, bare):
    assert lab.run("on_gpu.elsewhere") == bare.run("on_gpu.elsewhere")
