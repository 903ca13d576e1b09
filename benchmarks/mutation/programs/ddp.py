"""Image classification with DistributedDataParallel."""

import argparse
import json
import logging
import os
import random
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler

log = logging.getLogger("train")


def parse_args():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--lr", type=float, default=0.05)
    parser.add_argument("--patience", type=int, default=3)
    parser.add_argument("--log-every", type=int, default=3)
    parser.add_argument("--seed", type=int, default=11)
    parser.add_argument("--output", type=Path, default=Path("out"))
    return parser.parse_args()


def setup(args):
    dist.init_process_group("gloo")
    args.rank = dist.get_rank()
    args.world_size = dist.get_world_size()
    level = logging.INFO if args.rank == 0 else logging.WARNING
    logging.basicConfig(stream=sys.stdout, level=level, format="%(asctime)s %(levelname)s %(message)s")
    random.seed(args.seed + args.rank)
    torch.manual_seed(args.seed)


def prepare_data(args):
    path = args.output / "images.pt"
    if args.rank == 0 and not path.exists():
        args.output.mkdir(exist_ok=True)
        generator = torch.Generator().manual_seed(0)
        labels = torch.randint(0, 4, (144,), generator=generator)
        images = torch.randn(144, 3, 8, 8, generator=generator) + labels.view(-1, 1, 1, 1) * 0.4
        torch.save({"images": images, "labels": labels}, path)
    dist.barrier()
    return torch.load(path)


class Images(Dataset):
    def __init__(self, images, labels, augment):
        self.images = images
        self.labels = labels
        self.augment = augment

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        image = self.images[index]
        if self.augment and random.random() < 0.5:
            image = image.flip(-1)
        return image, self.labels[index]


def make_loaders(data, args):
    train_set = Images(data["images"][:96], data["labels"][:96], augment=True)
    val_set = Images(data["images"][96:], data["labels"][96:], augment=False)
    train_sampler = DistributedSampler(train_set, seed=args.seed)
    val_sampler = DistributedSampler(val_set, shuffle=False)
    train_loader = DataLoader(train_set, args.batch_size, sampler=train_sampler, num_workers=1, drop_last=True)
    return train_loader, DataLoader(val_set, args.batch_size, sampler=val_sampler)


class SmallNet(nn.Module):
    def __init__(self, classes=4):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
        self.block = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8))
        self.head = nn.Linear(8, classes)

    def forward(self, x):
        x = self.stem(x)
        x = F.relu(x + self.block(x))
        return self.head(x.mean((2, 3)))


class AverageMeter:
    def __init__(self):
        self.total = 0.0
        self.count = 0

    def update(self, value, n=1):
        self.total += value * n
        self.count += n

    def all_reduce(self):
        packed = torch.tensor([self.total, self.count], dtype=torch.float64)
        dist.all_reduce(packed)
        self.total, self.count = packed.tolist()

    @property
    def average(self):
        return self.total / max(self.count, 1)


def reduce_mean(tensor):
    tensor = tensor.detach().clone()
    dist.all_reduce(tensor)
    return tensor / dist.get_world_size()


def train_one_epoch(model, loader, optimizer, scheduler, epoch, args):
    model.train()
    losses = AverageMeter()
    started = time.time()
    for step, (images, labels) in enumerate(loader):
        logits = model(images)
        loss = F.cross_entropy(logits, labels, label_smoothing=0.1)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 2.0)
        optimizer.step()
        scheduler.step()
        losses.update(loss.item(), len(labels))
        if step % args.log_every == 0:
            mean_loss = reduce_mean(loss)
            log.info("epoch %d step %d/%d loss %.4f", epoch, step, len(loader), mean_loss)
    losses.all_reduce()
    log.info("epoch %d took %.1fs", epoch, time.time() - started)
    return losses.average


@torch.no_grad()
def validate(model, loader, args):
    model.eval()
    accuracy = AverageMeter()
    confusion = torch.zeros(4, 4, dtype=torch.long)
    for images, labels in loader:
        predictions = model(images).argmax(1)
        accuracy.update((predictions == labels).float().mean().item(), len(labels))
        confusion += torch.bincount(labels * 4 + predictions, minlength=16).view(4, 4)
    accuracy.all_reduce()
    dist.reduce(confusion, dst=0)
    if args.rank == 0:
        recall = confusion.diag() / confusion.sum(1).clamp(min=1)
        log.info("recall by class: %s", [round(each, 2) for each in recall.tolist()])
    return accuracy.average


def save_checkpoint(model, optimizer, epoch, args):
    if args.rank == 0:
        state = {"model": model.module.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}
        torch.save(state, args.output / "last.tmp")
        os.replace(args.output / "last.tmp", args.output / "last.pt")
    dist.barrier()


def load_checkpoint(model, optimizer, args):
    try:
        state = torch.load(args.output / "last.pt")
    except FileNotFoundError:
        log.info("no checkpoint, starting from scratch")
        return 0
    model.module.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    return state["epoch"] + 1


def should_stop(history, args):
    flag = torch.zeros(1)
    if args.rank == 0:
        scores = [each["accuracy"] for each in history]
        flag += len(scores) > args.patience and max(scores[-args.patience :]) < max(scores)
    dist.broadcast(flag, src=0)
    return bool(flag.item())


def main():
    args = parse_args()
    setup(args)
    train_loader, val_loader = make_loaders(prepare_data(args), args)
    model = DistributedDataParallel(SmallNet())
    optimizer = torch.optim.SGD(model.parameters(), args.lr, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs * len(train_loader))
    history = []
    for epoch in range(load_checkpoint(model, optimizer, args), args.epochs):
        train_loader.sampler.set_epoch(epoch)
        train_loss = train_one_epoch(model, train_loader, optimizer, scheduler, epoch, args)
        accuracy = validate(model, val_loader, args)
        history.append({"epoch": epoch, "loss": train_loss, "accuracy": accuracy})
        log.info("epoch %d loss %.4f accuracy %.3f", epoch, train_loss, accuracy)
        save_checkpoint(model, optimizer, epoch, args)
        if should_stop(history, args):
            break
    if args.rank == 0:
        (args.output / "history.json").write_text(json.dumps(history))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
