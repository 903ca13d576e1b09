"""A job that dies is blamed on the first failure, not on whoever noticed."""

import os
import textwrap
from pathlib import Path

import pytest

from tests.support.jobs import wait_for, watched

TWO_RANKS = """\
import torch, torch.distributed as dist
dist.init_process_group("gloo")
rank = dist.get_rank()
dist.barrier()
"""
LOADER = """\
import time, torch
class Rows(torch.utils.data.Dataset):
    kept = []
    def __len__(self):
        return 10_000
    def __getitem__(self, index):
        {sample}
for batch in torch.utils.data.DataLoader(Rows(), num_workers=1):
    pass
"""
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


def first_finding(folder, source, **options):
    with watched(folder, source, **options) as job:
        assert job.wait() == 1
        assert "hangdog: crashed" in job.stderr
        return job.reports()[-1]["findings"][0]


def test_the_first_rank_to_raise(tmp_path):
    found = first_finding(tmp_path, TWO_RANKS + "{0: 0}[rank]\ndist.barrier()\n", ranks=2)
    assert (found["cause"], found["ranks"], found["locations"][0]["line"]) == ("rank-exception", [1], 5)
    assert "KeyError" in found["summary"]


def test_a_rank_that_runs_out_of_data_and_exits(tmp_path):
    source = """
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for batch in torch.utils.data.DataLoader(torch.randn(5 + 3 * rank, 4)):
            model(batch).sum().backward()
            optimizer.step()
        dist.destroy_process_group()
    """
    found = first_finding(tmp_path, TWO_RANKS + textwrap.dedent(source), ranks=2)
    assert (found["cause"], found["ranks"]) == ("uneven-data", [0])


def test_tensors_of_different_sizes_under_gloo(tmp_path):
    found = first_finding(tmp_path, TWO_RANKS + "dist.all_reduce(torch.ones(10 + 1000 * rank))\n", ranks=2)
    assert (found["cause"], found["locations"][0]["line"]) == ("collective-mismatch", 5)


def test_different_calls_that_gloo_pairs_are_not_put_down_to_their_sizes(tmp_path):
    calls = "if rank == 0:\n    dist.all_reduce(torch.ones(10))\ndist.all_reduce(torch.ones(1000))\n"
    found = first_finding(tmp_path, TWO_RANKS + calls, ranks=2)
    # Which rank Gloo aborts is a race, and so is whether the other's call is seen.
    assert (found["cause"], found["diverged_at"]["line"]) == ("collective-mismatch", 5)
    assert "make the call on every rank" in found["fix"]


def test_an_exception_in_a_worker_is_placed_in_the_dataset(tmp_path):
    found = first_finding(tmp_path, LOADER.format(sample="return 1 / (3 - index)"))
    assert (found["cause"], found["locations"][0]["line"]) == ("rank-exception", 7)


@needs_root
def test_a_worker_that_fills_shared_memory(tmp_path):
    small = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=16m none /dev/shm && exec "$@"', "sh"]
    found = first_finding(tmp_path, LOADER.format(sample="return torch.ones(10_000_000)"), prefix=small)
    assert found["cause"] == "resource-exhausted"
    assert "--shm-size" in found["fix"]


@pytest.fixture
def memory_limit():
    """The start of a command that runs in a new cgroup with 900 MB."""
    version_1 = Path("/sys/fs/cgroup/memory")
    parent, limit = (version_1, "memory.limit_in_bytes") if version_1.is_dir() else (version_1.parent, "memory.max")
    group = parent / f"hangdog-test-{os.getpid()}"
    try:
        group.mkdir()
    except OSError as error:
        pytest.skip(f"cannot make a cgroup: {error}")
    try:
        if not (group / limit).exists():
            pytest.skip("the memory controller is not delegated here")
        (group / limit).write_text(str(900 << 20))
        yield ["sh", "-c", f'echo $$ > {group}/cgroup.procs && exec "$@"', "sh"]
    finally:
        wait_for(lambda: not (group / "cgroup.procs").read_text(), "the cgroup to empty")
        group.rmdir()


@needs_root
def test_a_worker_killed_for_memory_comes_with_the_record_and_not_with_its_start_up(tmp_path, memory_limit):
    leak = "return time.sleep(0.1) or self.kept.append(b'x' * 40_000_000) or 0"
    found = first_finding(tmp_path, LOADER.format(sample=leak), prefix=memory_limit)
    evidence = " ".join(found["evidence"])
    assert found["cause"] == "resource-exhausted"
    assert "at the limit of 900 MiB" in evidence
    assert "had grown from" not in evidence
