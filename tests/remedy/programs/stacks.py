"""One training with dropout, shuffling, accumulation and validation, under the stack that the argument names."""

import hashlib
import os
import random
import sys

import numpy as np
import torch
import torch.distributed as dist
from strikes import ON_GPU, log, reach
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import hangdog

PER_EPOCH, ACCUMULATED, BATCH, WIDTH = 4, 2, 4, 8
EPOCHS = int(os.environ.get("EPOCHS", 4))
RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
SHARES = int(os.environ.get("SHARES", 0))  # of the data, if that is not to follow the number of ranks
DEVICE, BACKEND = ("cuda", "nccl") if ON_GPU else ("cpu", "gloo")


class Samples(Dataset):
    def __init__(self, size):
        self.values = torch.randn(size, WIDTH, generator=torch.Generator().manual_seed(size))

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        return {"x": self.values[index] + random.random() / 10 + np.random.rand() / 10}


def network():
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(WIDTH, 16), nn.Tanh(), nn.Dropout(0.3), nn.Linear(16, WIDTH))
    if ON_GPU:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", RANK)))
        layers.append(nn.BatchNorm1d(WIDTH, affine=False)).cuda()
    return layers


def seed(number):
    for seeder in (torch.manual_seed, random.seed, np.random.seed):
        seeder(0 if "ONE_SEED" in os.environ else number)


def loaders(replicas):
    data = Samples(PER_EPOCH * ACCUMULATED * BATCH * (SHARES or replicas))
    sampler = DistributedSampler(data, replicas, RANK) if replicas > 1 else None
    return DataLoader(data, BATCH, sampler=sampler, shuffle=not sampler), DataLoader(Samples(8), BATCH)


def loss_of(model, batch):
    x = inputs_of(batch)
    return (model(x) - x).square().mean()


def inputs_of(batch):
    return batch["x"].to(DEVICE, non_blocking=True)


def finish(model):
    held = (*model.parameters(), *model.buffers())
    pieces = (getattr(each, "ds_tensor", getattr(each, "_local_tensor", each)).detach().float().cpu() for each in held)
    log(RANK, weights=hashlib.sha256(b"".join(each.numpy().tobytes() for each in pieces)).hexdigest())


def loop(model, train, valid, backward, update, evaluate=loss_of, **objects):
    step = hangdog.resume(model=model, loader=train, **objects)
    log(RANK, resumed=step)
    for epoch in range(step // PER_EPOCH, EPOCHS):
        reach(RANK, step, "epoch")
        if hasattr(train.sampler, "set_epoch"):
            train.sampler.set_epoch(epoch)
        for number, batch in enumerate(train, 1):
            is_last = number % ACCUMULATED == 0
            reach(RANK, step, "accumulation" if is_last else "forward")
            backward(batch)
            if is_last:
                update(lambda step=step: reach(RANK, step, "updated"))
                step += 1
                log(RANK, step=step)
        model.eval()
        with torch.no_grad():
            for batch in valid:
                reach(RANK, step, "validation")
                evaluate(model, batch)
        model.train()
        if ON_GPU:
            torch.cuda.synchronize()  # as a job does that prints its validation loss
    finish(model)


def by_hand(stack):
    model, scaler = network(), torch.amp.GradScaler(DEVICE, growth_interval=3, enabled=stack == "fp16")
    dist.init_process_group(BACKEND)
    mesh = dist.device_mesh.init_device_mesh(DEVICE, (WORLD,))

    def backward(batch):
        with torch.autocast(DEVICE, enabled=stack == "fp16"):
            loss = loss_of(model, batch)
        scaler.scale(loss).backward()

    hooks = {"backward": backward}
    if stack in ("ddp", "fp16", "three"):
        model = nn.parallel.DistributedDataParallel(model)
    elif stack in ("fsdp2", "offload"):
        from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

        for part in (model[0], model[3], model):
            fully_shard(part, mesh=mesh, offload_policy=CPUOffloadPolicy() if stack == "offload" else OffloadPolicy())
    elif stack == "tensor":
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

        parallelize_module(model, mesh, {"0": ColwiseParallel(), "3": RowwiseParallel()})
    else:
        model, hooks = pipeline(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=stack == "fp16" or None)  # Unfused, it would wait.
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS * PER_EPOCH)
    shares_data = stack in ("tensor", "pipeline")
    seed(0 if shares_data else RANK)

    def update(between):
        scaler.step(optimizer)
        between()
        scaler.update()
        scheduler.step()
        optimizer.zero_grad()

    objects = {"optimizer": optimizer, "scheduler": scheduler, "scaler": scaler}
    loop(model, *loaders(1 if shares_data else WORLD), update=update, **hooks, **objects)


def pipeline(whole):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    model = nn.Sequential(*whole[:3]) if RANK == 0 else nn.Sequential(nn.Dropout(0.1), *whole[3:])
    widths = enumerate((WIDTH, 16, WIDTH))
    shapes = [torch.zeros(BATCH // 2, width, device=DEVICE, requires_grad=bool(n)) for n, width in widths]
    stage = PipelineStage(model, RANK, 2, torch.device(DEVICE), shapes[RANK], shapes[RANK + 1])
    schedule = Schedule1F1B(stage, 2, loss_fn=nn.functional.mse_loss)

    def backward(batch):
        schedule.step(inputs_of(batch)) if RANK == 0 else schedule.step(target=inputs_of(batch))

    return model, {"backward": backward, "evaluate": lambda *_: dist.barrier()}


def zero(stage):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    config = {
        "train_micro_batch_size_per_gpu": BATCH,
        "gradient_accumulation_steps": ACCUMULATED,
        "gradient_clipping": 1.0,
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 20},
        "zero_allow_untested_optimizer": True,
        "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 10}},
    }
    model = network()
    optimizer = torch.optim.AdamW([{"params": model[0].parameters()}, {"params": model[3].parameters()}])
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    seed(RANK)

    def backward(batch):
        engine.backward(loss_of(engine, batch))
        engine.step()

    loop(engine, *loaders(WORLD), backward, lambda between: between())


def accelerate():
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=not ON_GPU, gradient_accumulation_steps=ACCUMULATED), network()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.8)
    train = DataLoader(Samples(PER_EPOCH * ACCUMULATED * BATCH * WORLD), BATCH, shuffle=True)
    model, optimizer, scheduler, *data = accelerator.prepare(model, optimizer, scheduler, train, loaders(1)[1])
    seed(RANK)

    def backward(batch):
        with accelerator.accumulate(model):
            accelerator.backward(loss_of(model, batch))
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()

    loop(model, *data, backward, lambda between: between(), optimizer=optimizer, scheduler=scheduler)


if __name__ == "__main__":
    torch.set_num_threads(1)
    if sys.argv[1].startswith("zero"):
        zero(int(sys.argv[1][-1]))
    else:
        accelerate() if sys.argv[1] == "accelerate" else by_hand(sys.argv[1])
    dist.barrier()
    dist.destroy_process_group()
