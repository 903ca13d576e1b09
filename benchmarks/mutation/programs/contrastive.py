"""Contrastive training of two towers, with negatives from every rank and gradient accumulation."""

import contextlib
import copy
import json
import os
from collections import defaultdict
from dataclasses import asdict, dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


@dataclass
class Config:
    epochs: int = 2
    batch_size: int = 4
    accumulate: int = 2
    lr: float = 3e-3
    ema_decay: float = 0.9
    eval_every: int = 3
    run_dir: str = ""


def is_main_process():
    return not dist.is_initialized() or dist.get_rank() == 0


def print0(*values):
    if is_main_process():
        print(*values, flush=True)


def agree_on_run_dir():
    names = [f"out/run-{os.getpid()}" if is_main_process() else None]
    dist.broadcast_object_list(names, src=0)
    os.makedirs(names[0], exist_ok=True)
    return names[0]


def gather_features(features):
    parts = [torch.zeros_like(features) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, features.detach())
    parts[dist.get_rank()] = features
    return torch.cat(parts)


def make_pairs(count, seed):
    generator = torch.Generator().manual_seed(seed)
    latent = torch.randn(count, 12, generator=generator)
    return TensorDataset(latent.repeat(1, 2), latent + 0.1 * torch.randn(count, 12, generator=generator))


class Towers(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.image = nn.Sequential(nn.Linear(24, width), nn.GELU(), nn.Linear(width, 8))
        self.text = nn.Sequential(nn.Linear(12, width), nn.GELU(), nn.Linear(width, 8))
        self.scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, images, texts):
        images = F.normalize(self.image(images), dim=-1)
        texts = F.normalize(self.text(texts), dim=-1)
        return images * self.scale.exp(), texts


class MetricLogger:
    def __init__(self):
        self.values = defaultdict(list)

    def update(self, **values):
        for name, value in values.items():
            self.values[name].append(float(value))

    def synchronize(self):
        means = {}
        for name in sorted(self.values):
            total = torch.tensor([sum(self.values[name]), len(self.values[name])])
            dist.all_reduce(total)
            means[name] = round((total[0] / total[1]).item(), 4)
        self.values.clear()
        return means


class Trainer:
    def __init__(self, config):
        self.config = config
        self.rank = dist.get_rank()
        self.model = DDP(Towers())
        self.ema = copy.deepcopy(self.model.module).requires_grad_(False)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), config.lr)
        self.metrics = MetricLogger()
        self.train_loader = self.loader(make_pairs(72, 0), shuffle=True)
        self.val_loader = self.loader(make_pairs(24, 1), shuffle=False)
        self.step = 0
        self.best = -1.0

    def loader(self, dataset, shuffle):
        sampler = DistributedSampler(dataset, shuffle=shuffle)
        return DataLoader(dataset, self.config.batch_size, sampler=sampler)

    def compute_loss(self, images, texts):
        images, texts = self.model(images, texts)
        images = gather_features(images)
        texts = gather_features(texts)
        logits = images @ texts.T
        target = torch.arange(len(logits))
        return (F.cross_entropy(logits, target) + F.cross_entropy(logits.T, target)) / 2

    @torch.no_grad()
    def update_ema(self):
        for average, current in zip(self.ema.parameters(), self.model.parameters(), strict=True):
            average.lerp_(current, 1 - self.config.ema_decay)

    def optimizer_step(self):
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), 5.0)
        if torch.isfinite(norm):
            self.optimizer.step()
        self.optimizer.zero_grad()
        self.metrics.update(grad_norm=norm)
        self.update_ema()
        self.step += 1

    def train_epoch(self, epoch):
        self.train_loader.sampler.set_epoch(epoch)
        for index, (images, texts) in enumerate(self.train_loader, 1):
            boundary = index % self.config.accumulate == 0
            with contextlib.nullcontext() if boundary else self.model.no_sync():
                loss = self.compute_loss(images, texts)
                (loss / self.config.accumulate).backward()
            self.metrics.update(loss=loss.item())
            if not boundary:
                continue
            self.optimizer_step()
            print0(f"step {self.step}", self.metrics.synchronize())
            if self.step % self.config.eval_every == 0:
                self.evaluate_and_save()

    @torch.no_grad()
    def recall(self):
        local = []
        for images, texts in self.val_loader:
            local.append(self.ema(images, texts))
        everyone = [[] for _ in range(dist.get_world_size())]
        dist.all_gather_object(everyone, local)
        images = torch.cat([pair[0] for part in everyone for pair in part])
        texts = torch.cat([pair[1] for part in everyone for pair in part])
        return ((images @ texts.T).argmax(1) == torch.arange(len(images))).float().mean().item()

    def evaluate_and_save(self):
        score = self.recall()
        print0(f"step {self.step} recall@1 {score:.3f}")
        if score >= self.best:
            self.best = score
            self.save("best.pt")

    def save(self, name):
        generators = [None] * dist.get_world_size() if self.rank == 0 else None
        dist.gather_object(torch.get_rng_state(), generators, dst=0)
        if self.rank == 0:
            state = {"model": self.model.module.state_dict(), "ema": self.ema.state_dict(), "rng": generators}
            torch.save(state, os.path.join(self.config.run_dir, name))
        dist.barrier()

    def fit(self):
        for epoch in range(self.config.epochs):
            self.train_epoch(epoch)
            self.save(f"epoch-{epoch}.pt")


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(3)
    config = Config()
    config.run_dir = agree_on_run_dir()
    if is_main_process():
        with open(os.path.join(config.run_dir, "config.json"), "w") as file:
            json.dump(asdict(config), file)
    trainer = Trainer(config)
    trainer.fit()
    print0("best recall", trainer.best)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
