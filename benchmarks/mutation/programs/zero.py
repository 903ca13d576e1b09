"""A reward model, trained on pairs of answers with DeepSpeed's ZeRO."""

import argparse
import json
import os

import deepspeed
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, DistributedSampler

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled on first use


def parse_args():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--micro_batch_size", type=int, default=4)
    parser.add_argument("--accumulation", type=int, default=2)
    parser.add_argument("--zero_stage", type=int, default=2)
    parser.add_argument("--eval_interval", type=int, default=4)
    parser.add_argument("--output_dir", default="out")
    return parser.parse_args()


def engine_config(args):
    return {
        "train_micro_batch_size_per_gpu": args.micro_batch_size,
        "gradient_accumulation_steps": args.accumulation,
        "gradient_clipping": 1.0,
        "steps_per_print": 1000,
        "optimizer": {"type": "Adam", "params": {"lr": 1e-2, "torch_adam": True}},
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": args.zero_stage, "reduce_bucket_size": 10000, "allgather_bucket_size": 10000},
    }


def print_rank_0(message):
    if dist.get_rank() == 0:
        print(message, flush=True)


def all_reduce_mean(tensor):
    dist.all_reduce(tensor)
    return tensor / dist.get_world_size()


class Preferences(Dataset):
    def __init__(self, count, seed):
        generator = torch.Generator().manual_seed(seed)
        self.answers = torch.randint(0, 24, (count, 2, 10), generator=generator)

    def __len__(self):
        return len(self.answers)

    def __getitem__(self, index):
        first, second = self.answers[index]
        if first.sum() < second.sum():
            first, second = second, first
        return first, second


def make_loader(dataset, args, shuffle):
    sampler = DistributedSampler(dataset, shuffle=shuffle)
    return DataLoader(dataset, args.micro_batch_size, sampler=sampler)


class RewardModel(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.embedding = nn.Embedding(24, width)
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(2))
        self.value = nn.Linear(width, 1)

    def forward(self, chosen, rejected):
        hidden = self.embedding(torch.cat([chosen, rejected]))
        for layer in self.layers:
            hidden = hidden + layer(hidden).tanh()
        rewards = self.value(hidden.mean(1)).squeeze(-1)
        return rewards.chunk(2)


class RunningMoments:
    def __init__(self):
        self.count = 0
        self.mean = 0.0

    def update(self, rewards):
        parts = [torch.zeros_like(rewards) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, rewards.detach())
        everyone = torch.cat(parts)
        self.count += len(everyone)
        self.mean += (everyone.sum().item() - len(everyone) * self.mean) / self.count


@torch.no_grad()
def evaluate(engine, loader):
    engine.eval()
    accuracy = torch.zeros(())
    for chosen, rejected in loader:
        better, worse = engine(chosen, rejected)
        accuracy += (better > worse).float().mean() / len(loader)
    accuracy = all_reduce_mean(accuracy)
    engine.train()
    return accuracy.item()


def train_epoch(engine, train_loader, eval_loader, moments, args):
    for step, (chosen, rejected) in enumerate(train_loader, 1):
        better, worse = engine(chosen, rejected)
        loss = -F.logsigmoid(better - worse).mean()
        engine.backward(loss)
        engine.step()
        moments.update(better)
        if step % args.accumulation == 0:
            loss = all_reduce_mean(loss.detach().clone())
            print_rank_0(f"step {engine.global_steps} loss {loss:.4f} mean reward {moments.mean:.3f}")
        if step % args.eval_interval == 0:
            print_rank_0(f"accuracy {evaluate(engine, eval_loader):.3f}")


def export(engine, moments, args):
    if args.global_rank == 0:
        torch.save(engine.module.state_dict(), os.path.join(args.output_dir, "reward_model.pt"))
        with open(os.path.join(args.output_dir, "normalization.json"), "w") as file:
            json.dump({"mean": moments.mean}, file)
    dist.barrier()


def main():
    args = parse_args()
    deepspeed.init_distributed(dist_backend="gloo")
    args.global_rank = dist.get_rank()
    torch.manual_seed(1234)
    os.makedirs(args.output_dir, exist_ok=True)
    dist.barrier()
    train_loader = make_loader(Preferences(64, seed=0), args, shuffle=True)
    eval_loader = make_loader(Preferences(16, seed=1), args, shuffle=False)
    model = RewardModel()
    engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=engine_config(args))
    moments = RunningMoments()
    print_rank_0(f"accuracy before training {evaluate(engine, eval_loader):.3f}")
    for epoch in range(args.epochs):
        train_loader.sampler.set_epoch(epoch)
        train_epoch(engine, train_loader, eval_loader, moments, args)
        engine.save_checkpoint(args.output_dir, client_state={"epoch": epoch})
    export(engine, moments, args)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
