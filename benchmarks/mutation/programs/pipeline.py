"""Forecasting with a model that is split into pipeline stages."""

import argparse
import csv
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

WINDOW = 16
HIDDEN = 24


def get_args():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--microbatches", type=int, default=4)
    parser.add_argument("--lr", type=float, default=5e-3)
    parser.add_argument("--clip", type=float, default=1.0)
    parser.add_argument("--save-dir", default="out")
    return parser.parse_args()


class Windows(Dataset):
    def __init__(self, start, count):
        time_axis = torch.arange(start, start + count + WINDOW) * 0.3
        self.series = time_axis.sin() + 0.3 * (2.7 * time_axis).cos()
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.series[index : index + WINDOW], self.series[index + WINDOW].unsqueeze(0)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(HIDDEN)
        self.linear = nn.Linear(HIDDEN, HIDDEN)

    def forward(self, x):
        return x + F.silu(self.linear(self.norm(x)))


def build_part(rank, stages):
    torch.manual_seed(100 + rank)
    layers = [Residual(), Residual()]
    if rank == 0:
        layers.insert(0, nn.Linear(WINDOW, HIDDEN))
    if rank == stages - 1:
        layers.append(nn.Linear(HIDDEN, 1))
    return nn.Sequential(*layers)


class Engine:
    def __init__(self, args):
        self.args = args
        self.rank = dist.get_rank()
        self.stages = dist.get_world_size()
        self.part = build_part(self.rank, self.stages)
        self.stage = PipelineStage(self.part, self.rank, self.stages, torch.device("cpu"))
        self.schedule = Schedule1F1B(self.stage, args.microbatches, loss_fn=F.mse_loss)
        self.optimizer = torch.optim.Adam(self.part.parameters(), args.lr)

    def forward_backward(self, inputs, targets):
        losses = []
        if self.stage.is_first:
            self.schedule.step(inputs)
        elif self.stage.is_last:
            self.schedule.step(target=targets, losses=losses)
        else:
            self.schedule.step()
        return torch.stack(losses).mean().detach() if losses else torch.zeros(())

    def clip_gradients(self):
        gradients = [p.grad for p in self.part.parameters() if p.grad is not None]
        squares = sum((g.square().sum() for g in gradients), torch.zeros(()))
        dist.all_reduce(squares)
        scale = (self.args.clip / (squares.sqrt() + 1e-6)).clamp(max=1.0)
        for gradient in gradients:
            gradient.mul_(scale)

    def train_step(self, inputs, targets):
        self.optimizer.zero_grad()
        loss = self.forward_backward(inputs, targets)
        self.clip_gradients()
        self.optimizer.step()
        dist.broadcast(loss, src=self.stages - 1)
        return loss.item()

    @torch.no_grad()
    def predict(self, inputs):
        if not self.stage.is_first:
            inputs = torch.zeros(len(inputs), HIDDEN)
            dist.recv(inputs, src=self.rank - 1)
        outputs = self.part(inputs)
        if not self.stage.is_last:
            dist.send(outputs, dst=self.rank + 1)
        return outputs

    def evaluate(self, loader):
        errors = torch.zeros(2)
        for inputs, targets in loader:
            outputs = self.predict(inputs)
            if self.stage.is_last:
                errors += torch.stack([(outputs - targets).abs().sum(), torch.tensor(float(len(targets)))])
        dist.broadcast(errors, src=self.stages - 1)
        return (errors[0] / errors[1]).item()

    def save(self, epoch):
        path = os.path.join(self.args.save_dir, f"stage{self.rank}-epoch{epoch}.pt")
        torch.save({"part": self.part.state_dict(), "optimizer": self.optimizer.state_dict()}, path)
        dist.barrier()
        if self.rank == 0:
            with open(os.path.join(self.args.save_dir, "latest"), "w") as file:
                file.write(str(epoch))


def report_sizes(engine):
    sizes = [0] * engine.stages
    dist.all_gather_object(sizes, sum(p.numel() for p in engine.part.parameters()))
    if engine.rank == 0:
        print("parameters by stage:", sizes, flush=True)


def append_row(args, row):
    try:
        with open(os.path.join(args.save_dir, "metrics.csv"), "a", newline="") as file:
            csv.writer(file).writerow(row)
    except OSError as error:
        print("could not write metrics:", error)


def run_epoch(engine, loader, epoch):
    running = 0.0
    for step, (inputs, targets) in enumerate(loader):
        running += engine.train_step(inputs, targets)
        if engine.stage.is_last and step % 2 == 1:
            print(f"epoch {epoch} step {step} loss {running / (step + 1):.4f}", flush=True)
    return running / len(loader)


def main():
    args = get_args()
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    os.makedirs(args.save_dir, exist_ok=True)
    order = torch.Generator().manual_seed(5)
    train_loader = DataLoader(Windows(0, 64), args.batch_size, shuffle=True, generator=order, drop_last=True)
    val_loader = DataLoader(Windows(200, 48), args.batch_size)
    engine = Engine(args)
    report_sizes(engine)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(engine.optimizer, patience=1)
    for epoch in range(args.epochs):
        loss = run_epoch(engine, train_loader, epoch)
        error = engine.evaluate(val_loader)
        plateau.step(error)
        if rank == 0:
            print(f"epoch {epoch} mean absolute error {error:.4f}", flush=True)
            append_row(args, [epoch, loss, error])
        engine.save(epoch)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
