"""Pretraining of a small language model, sharded with FSDP2."""

import json
import math
import os
import shutil
import time
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset

RANK = int(os.environ["RANK"])
WORLD_SIZE = int(os.environ["WORLD_SIZE"])


@dataclass
class Settings:
    vocab: int = 32
    width: int = 16
    layers: int = 2
    context: int = 12
    batch_size: int = 4
    steps: int = 8
    warmup: int = 2
    lr: float = 1e-2
    log_interval: int = 2
    eval_interval: int = 4
    save_interval: int = 4
    keep: int = 1
    out_dir: str = "out"


def log(message):
    if RANK == 0:
        print(time.strftime("[%H:%M:%S]"), message, flush=True)


class TokenStream(IterableDataset):
    def __init__(self, settings, seed, documents):
        self.settings = settings
        self.seed = seed
        self.documents = documents

    def __iter__(self):
        generator = torch.Generator().manual_seed(self.seed * WORLD_SIZE + RANK)
        for _ in range(self.documents):
            strides = torch.randint(1, 4, (self.settings.context + 1,), generator=generator)
            tokens = strides.cumsum(0) % self.settings.vocab
            yield tokens[:-1], tokens[1:]


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm1 = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.norm2 = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).chunk(3, dim=-1)
        x = x + F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return x + self.mlp(self.norm2(x))


class LanguageModel(nn.Module):
    def __init__(self, settings):
        super().__init__()
        self.tokens = nn.Embedding(settings.vocab, settings.width)
        self.positions = nn.Embedding(settings.context, settings.width)
        self.blocks = nn.ModuleList(Block(settings.width) for _ in range(settings.layers))
        self.head = nn.Linear(settings.width, settings.vocab)

    def forward(self, inputs, targets):
        x = self.tokens(inputs) + self.positions(torch.arange(inputs.shape[1]))
        for block in self.blocks:
            x = block(x)
        return F.cross_entropy(self.head(x).flatten(0, 1), targets.flatten())


def build_model(settings, mesh):
    torch.manual_seed(0)
    model = LanguageModel(settings)
    for block in model.blocks:
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    log(f"{sum(p.numel() for p in model.parameters()):,} parameters")
    return model


def learning_rate(step, settings):
    if step <= settings.warmup:
        return settings.lr * step / settings.warmup
    progress = (step - settings.warmup) / (settings.steps - settings.warmup)
    return settings.lr * (0.55 + 0.45 * math.cos(math.pi * progress))


def global_stats(loss, tokens):
    mean, worst = loss.detach().clone(), loss.detach().clone()
    seen = torch.tensor(tokens)
    dist.all_reduce(mean)
    dist.all_reduce(worst, op=dist.ReduceOp.MAX)
    dist.all_reduce(seen)
    return mean.item() / WORLD_SIZE, worst.item(), seen.item()


@torch.no_grad()
def estimate_perplexity(model, settings):
    model.eval()
    totals = torch.zeros(2)
    for inputs, targets in DataLoader(TokenStream(settings, 99, 12), settings.batch_size):
        totals += torch.stack([model(inputs, targets), torch.ones(())])
    dist.all_reduce(totals)
    model.reshard()
    model.train()
    return math.exp(totals[0] / totals[1])


def prune_checkpoints(settings):
    folders = sorted(name for name in os.listdir(settings.out_dir) if name.startswith("step-"))
    for name in folders[: -settings.keep]:
        shutil.rmtree(os.path.join(settings.out_dir, name), ignore_errors=True)


def save_checkpoint(model, step, settings):
    folder = os.path.join(settings.out_dir, f"step-{step:06d}")
    dcp.save({"model": model.state_dict()}, checkpoint_id=folder)
    if RANK == 0:
        prune_checkpoints(settings)
    dist.barrier()
    log(f"saved {folder}")


def export(model, results, settings):
    weights = {}
    for name, shard in model.state_dict().items():
        weights[name] = shard.full_tensor()
    if RANK == 0:
        torch.save(weights, os.path.join(settings.out_dir, "model.pt"))
        with open(os.path.join(settings.out_dir, "results.json"), "w") as file:
            json.dump(results, file)


def train(model, optimizer, settings):
    batches = iter(DataLoader(TokenStream(settings, 1, 400), settings.batch_size))
    results = {}
    tokens = 0
    for step in range(1, settings.steps + 1):
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(step, settings)
        inputs, targets = next(batches)
        loss = model(inputs, targets)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        tokens += inputs.numel()
        if step % settings.log_interval == 0:
            log("step {} | loss {:.3f} | max {:.3f} | tokens {}".format(step, *global_stats(loss, tokens)))
        if step % settings.eval_interval == 0:
            results[step] = estimate_perplexity(model, settings)
            log(f"step {step} | perplexity {results.get(step)}")
        if step % settings.save_interval == 0:
            save_checkpoint(model, step, settings)
    return results


def main():
    settings = Settings()
    dist.init_process_group("gloo")
    os.makedirs(settings.out_dir, exist_ok=True)
    model = build_model(settings, init_device_mesh("cpu", (WORLD_SIZE,)))
    optimizer = torch.optim.AdamW(model.parameters(), settings.lr, weight_decay=0.1)
    results = train(model, optimizer, settings)
    export(model, results, settings)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
