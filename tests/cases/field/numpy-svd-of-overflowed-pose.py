# /// case
# story = "A half-precision prediction overflows to inf on rank 1. The metric projects it onto a rotation with np.linalg.svd, which spins in LAPACK for ever; rank 0 waits in the next backward. (The thread is NumPy's; the training setting is ours.)"
# source = "https://github.com/numpy/numpy/issues/32591"
# thread_fix = "Reject non-finite input before the SVD. A signal time-out cannot interrupt it."
# ranks = 2
# expect = "hang"
# causes = ["busy-loop"]
# blame_ranks = [1]
# provable = false
# fix_says = "finite"
# must_say = ["lapack|openblas|gesdd"]
# needs_ptrace = true
# ///
import time

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def nearest_rotation(matrix):
    left, _, right = np.linalg.svd(matrix)  # blame
    return left @ right


class AngleError:
    def __init__(self):
        self.degrees = []

    def add(self, predicted, scale):
        for matrix in (predicted * scale).half().double().numpy():
            cosine = (np.trace(nearest_rotation(matrix)) - 1) / 2
            self.degrees.append(np.degrees(np.arccos(np.clip(cosine, -1, 1))))


def batches(rank):
    for step in range(200):
        scale = torch.ones(4, 3, 3)
        if rank == 1 and step == 40:
            scale[2, 0, 0] = 1e12
            open("onset", "w").close()
        yield torch.randn(4, 24), scale


def main():
    dist.init_process_group("gloo")
    model = DistributedDataParallel(torch.nn.Linear(24, 9))
    optimizer = torch.optim.Adam(model.parameters())
    error = AngleError()
    for step, (points, scale) in enumerate(batches(dist.get_rank())):
        predicted = model(points).view(-1, 3, 3)
        loss = (predicted - torch.eye(3)).pow(2).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        error.add(predicted.detach(), scale)
        if step % 10 == 0 and dist.get_rank() == 0:
            print(f"step {step} loss {loss.item():.3f} angle {np.mean(error.degrees):.1f}", flush=True)
        time.sleep(0.04)


main()
