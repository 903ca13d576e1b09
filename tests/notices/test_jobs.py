"""The notices about one node under `hangdog run`, on real jobs."""

import json
import os

import pytest

from tests.support.jobs import wait_for, watched
from tests.support.standin_gpu.nvml import LOAD_DRIVER

UNEVEN = """
    import contextlib, time, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters())
    loader = torch.utils.data.DataLoader(torch.ones({batches} + dist.get_rank(), 2))
    with {block}:
        for batch in loader:
            time.sleep({pause})
            model(batch).sum().backward()
            optimizer.step()
    dist.destroy_process_group()
"""

LOOP = """
    import ctypes, resource, sys, time
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    kept = []
    {setup}
    while True:
        sys.modules["_hangdog.probe.progress"].mark()
        {step}
        time.sleep(0.2)
"""

EPOCHS = """
    import time, torch
    class Data(torch.utils.data.Dataset):
        def __len__(self): return 2
        def __getitem__(self, index): time.sleep({sample_s}); return index
    loader = torch.utils.data.DataLoader(Data(), num_workers={workers}, worker_init_fn=lambda _: time.sleep({start_s}))
    for epoch in range(5):
        for batch in loader:
            time.sleep(0.3)
"""


def notices(job):
    return [line for line in job.stderr.splitlines() if line.startswith("hangdog: notice [")]


def test_uneven_loaders_are_told_of_once_long_before_the_end_of_the_epoch(tmp_path):
    with watched(tmp_path, UNEVEN.format(batches=9000, block="contextlib.nullcontext()", pause=0.1), ranks=2) as job:
        (line,) = wait_for(lambda: notices(job))
        assert "at train.py:5 has 9000 batches on rank 0 and 9001 on rank 1" in line
        statuses = (tmp_path / "watch").glob
        told = wait_for(
            lambda: [w for path in statuses("status/*.json") for w in json.loads(path.read_text())["warnings"]]
        )
        assert [f"hangdog: notice [uneven-loaders]: {text}" for text in told] == notices(job) == [line]


def test_a_job_that_is_uneven_under_join_is_not_warned(tmp_path):
    with watched(tmp_path, UNEVEN.format(batches=30, block="model.join()", pause=0.1), ranks=2) as job:
        assert (job.wait(), notices(job)) == (0, [])


@pytest.mark.slow
def test_workers_that_are_slow_to_start(tmp_path):
    with watched(tmp_path, EPOCHS.format(workers=1, start_s=2.6, sample_s=0)) as job:
        assert "`persistent_workers=True` would save" in wait_for(lambda: notices(job))[0]


@pytest.mark.slow
def test_a_slow_first_batch_is_not_put_down_to_the_restart(tmp_path):
    with watched(tmp_path, EPOCHS.format(workers=2, start_s=0, sample_s=2.6)) as job:
        assert (job.wait(), notices(job)) == (0, [])


@pytest.mark.slow
def test_too_many_workers(tmp_path):
    one_core = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
    with watched(tmp_path, EPOCHS.format(workers=12, start_s=0, sample_s=1), prefix=one_core) as job:
        wait_for(lambda: any("12 loader workers share 1 core" in line for line in notices(job)))


@pytest.mark.slow
def test_a_straggler(tmp_path):
    source = UNEVEN.format(
        batches="9000 - dist.get_rank()", block="contextlib.nullcontext()", pause="0.3 * dist.get_rank()"
    )
    with watched(tmp_path, source, ranks=2) as job:
        assert "keeps the other ranks waiting" in wait_for(lambda: notices(job))[0]


@pytest.mark.slow
def test_leaked_descriptors(tmp_path):
    with watched(tmp_path, LOOP.format(setup="", step="kept.append(open(__file__))"), "--stall-after", "5") as job:
        assert "file descriptors will run out" in wait_for(lambda: notices(job))[0]


@pytest.mark.slow
def test_growing_gpu_memory(tmp_path, nvml):
    nvml.plug(1)
    used = iter(range(1 << 30, 80 << 30, 1 << 24))
    source = LOOP.format(setup=f"{LOAD_DRIVER}; driver.use(0)", step="")
    with watched(tmp_path, source, "--stall-after", "5") as job:
        lines = wait_for(lambda: nvml.set(0, memory=(next(used), 80 << 30)) or notices(job))
        assert "GPU memory will run out" in lines[0]
