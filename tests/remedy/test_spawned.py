"""Ranks of torch's `spawn` get INT when their launcher dies, and still stop at one step."""

import pytest

from tests.support.jobs import wait_for, watched

SHARDS = """
    import os, pathlib, time
    import torch, hangdog

    def rank(number):
        torch.distributed.init_process_group("gloo", rank=number, world_size=2)
        torch.manual_seed(number)
        model, loader = torch.nn.Linear(2, 2), torch.utils.data.DataLoader(torch.ones(10**5, 2))
        optimizer = torch.optim.SGD(model.parameters())
        hangdog.resume(model=model, optimizer=optimizer, loader=loader)
        launcher = os.getppid()
        for step, batch in enumerate(loader):
            model(batch).sum().backward()
            torch.distributed.barrier()
            if step == 3 and number == 1:  # Rank 0 goes on to the next step.
                while not pathlib.Path("passed-3").exists():
                    time.sleep(0.05)
                os.kill(launcher, 15)
                while os.getppid() == launcher:
                    time.sleep(0.05)
            optimizer.step()
            pathlib.Path(f"passed-{step}").touch()

    torch.multiprocessing.start_processes(rank, nprocs=2, start_method="fork")
"""


@pytest.mark.slow
def test_a_rank_that_is_behind_catches_up_after_its_launcher_has_died(tmp_path):
    with watched(tmp_path, SHARDS, "--resume") as job:
        job.wait()
        assert "Saved step 4 " in job.stderr
        wait_for(lambda: not job.survivors())
