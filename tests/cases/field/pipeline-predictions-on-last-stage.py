# /// case
# story = "After validation, the pass that collects predictions runs the pipeline schedule only on the last stage, which owns the outputs. It waits for activations from a first stage that has gone on to a barrier."
# source = "https://github.com/NVIDIA-NeMo/Megatron-Bridge/pull/6025"
# fix_says = "on every stage"
# ranks = 2
# expect = "hang"
# causes = ["collective-mismatch"]
# wrong_fix = ["find_unused_parameters"]
# ///
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

BATCH, WIDTH = 8, 12


def batch_for(seed):
    inputs = torch.randn(BATCH, WIDTH, generator=torch.Generator().manual_seed(seed))
    return inputs, inputs.flip(1)


def run(method, stage, seed):
    inputs, target = batch_for(seed)
    if stage.is_first:
        return method(inputs), []
    losses = []
    return method(target=target, losses=losses), losses  # blame


def validate(schedule, stage, step):
    losses = []
    for seed in range(9000, 9004):
        losses += run(schedule.eval, stage, seed)[1]
    if stage.is_last:  # split
        print(f"step {step} val loss {torch.stack(losses).mean():.4f}", flush=True)
        open("onset", "w").close()
        predictions, _ = run(schedule.eval, stage, 9100)  # blame
        torch.save(predictions, f"predictions-{step}.pt")
    dist.barrier()


def main():
    dist.init_process_group("gloo")
    rank, stages = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(rank)
    part = nn.Sequential(nn.Linear(WIDTH, 24), nn.ReLU(), nn.Linear(24, WIDTH))
    stage = PipelineStage(part, rank, stages, torch.device("cpu"))
    schedule = ScheduleGPipe(stage, n_microbatches=2, loss_fn=nn.MSELoss())
    optimizer = torch.optim.Adam(part.parameters(), lr=3e-3)
    for step in range(1, 161):
        optimizer.zero_grad()
        _, losses = run(schedule.step, stage, step)
        optimizer.step()
        if losses and step % 10 == 0:
            print(f"step {step} loss {torch.stack(losses).mean():.4f}", flush=True)
        if step % 40 == 0:
            validate(schedule, stage, step)
        time.sleep(0.05)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
