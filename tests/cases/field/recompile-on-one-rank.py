# /// case
# story = "Compiler collectives are on. Rank 1 alone gets a batch of one sample, fails a guard and recompiles, so it waits in Dynamo's all-gather; rank 0 runs its cached graph and waits in backward. (Two lines stand in for the accelerator that Dynamo expects.)"
# source = "https://github.com/pytorch/pytorch/pull/155558"
# thread_fix = "Guard collectives (torch.compiler.set_enable_guard_collectives(True)): every rank recompiles when one must."
# ranks = 2
# expect = "hang"
# causes = ["collective-mismatch"]
# blame_ranks = [1]
# provable = true
# fix_says = "compile together"
# ///
import contextlib
import time

import torch
import torch._dynamo
import torch.distributed as dist
from torch._dynamo.device_interface import CpuInterface
from torch.nn.parallel import DistributedDataParallel

torch._dynamo.config.enable_compiler_collectives = True  # blame
if not torch.accelerator.is_available():
    torch.accelerator.device_count = lambda: 1
    CpuInterface.device = contextlib.nullcontext


@torch.compile(backend="aot_eager")
def ranking_loss(scores, clicks):
    return (scores.squeeze(-1) - clicks).pow(2).mean()


def bucketed_batches(rank):
    sizes = torch.full((100, 2), 8)
    sizes[30, 1] = 1
    for step in range(100):
        size = sizes[step, rank].item()
        if step == 30:
            open("onset", "w").close()
        yield torch.randn(size, 16), torch.rand(size)


class Learner:
    def __init__(self):
        self.model = DistributedDataParallel(torch.nn.Linear(16, 1))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)

    def step(self, features, clicks):
        loss = ranking_loss(self.model(features), clicks)  # blame
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.item()


def main():
    dist.init_process_group("cpu:gloo")
    learner = Learner()
    for step, batch in enumerate(bucketed_batches(dist.get_rank())):
        loss = learner.step(*batch)
        if step % 10 == 0 and dist.get_rank() == 0:
            print(f"step {step} loss {loss:.3f}", flush=True)
        time.sleep(0.04)


main()
