"""Sequence tagging with Accelerate."""

import argparse
import json
import logging
import os
import random
import sys

import torch
from accelerate import Accelerator
from accelerate.logging import get_logger
from accelerate.utils import broadcast_object_list, gather_object, set_seed
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from tqdm import tqdm

logger = get_logger(__name__)
IGNORE = -100


def parse_args():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--num_train_epochs", type=int, default=2)
    parser.add_argument("--per_device_batch_size", type=int, default=4)
    parser.add_argument("--gradient_accumulation_steps", type=int, default=2)
    parser.add_argument("--learning_rate", type=float, default=2e-2)
    parser.add_argument("--checkpointing_steps", type=int, default=3)
    parser.add_argument("--target_loss", type=float, default=0.001)
    parser.add_argument("--output_dir", default="out")
    return parser.parse_args()


def load_sentences(path, count, seed):
    if not os.path.exists(path):
        source = random.Random(seed)
        sentences = [[source.randrange(1, 30) for _ in range(source.randrange(4, 12))] for _ in range(count)]
        with open(path, "w") as file:
            json.dump(sentences, file)
    with open(path) as file:
        return [{"ids": ids, "tags": [each % 3 for each in ids]} for ids in json.load(file)]


def collate(examples):
    ids = pad_sequence([torch.tensor(each["ids"]) for each in examples], batch_first=True)
    tags = pad_sequence([torch.tensor(each["tags"]) for each in examples], batch_first=True, padding_value=IGNORE)
    return ids, tags


def get_dataloaders(accelerator, args):
    with accelerator.main_process_first():
        train = load_sentences(os.path.join(args.output_dir, "train.json"), 64, seed=1)
        validation = load_sentences(os.path.join(args.output_dir, "validation.json"), 21, seed=2)
    options = {"batch_size": args.per_device_batch_size, "collate_fn": collate}
    return DataLoader(train, shuffle=True, **options), DataLoader(validation, **options)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(30, 12, padding_idx=0)
        self.context = nn.Conv1d(12, 12, 3, padding=1)
        self.classifier = nn.Linear(12, 3)

    def forward(self, ids):
        hidden = self.embedding(ids)
        hidden = hidden + self.context(hidden.transpose(1, 2)).transpose(1, 2).tanh()
        return self.classifier(hidden)


def name_run(accelerator):
    name = [f"tagger-{os.getpid()}"]
    broadcast_object_list(name)
    accelerator.print("run", name[0])
    return name[0]


@torch.no_grad()
def evaluate(accelerator, model, loader):
    model.eval()
    right = total = 0
    for ids, tags in loader:
        predictions = model(ids).argmax(-1)
        predictions = accelerator.pad_across_processes(predictions, dim=1, pad_index=IGNORE)
        tags = accelerator.pad_across_processes(tags, dim=1, pad_index=IGNORE)
        predictions, tags = accelerator.gather_for_metrics((predictions, tags))
        mask = tags != IGNORE
        right += (predictions[mask] == tags[mask]).sum().item()
        total += mask.sum().item()
    return right / max(total, 1)


@torch.no_grad()
def log_samples(accelerator, model, epoch, args):
    ids = torch.arange(1, 7).unsqueeze(0) + accelerator.process_index
    samples = accelerator.unwrap_model(model)(ids).argmax(-1).tolist()
    samples = gather_object(samples)
    if accelerator.is_main_process:
        with open(os.path.join(args.output_dir, f"samples-{epoch}.json"), "w") as file:
            json.dump(samples, file)


def save_checkpoint(accelerator, step, args):
    accelerator.wait_for_everyone()
    accelerator.save_state(os.path.join(args.output_dir, f"step_{step}"))
    logger.info(f"saved step {step}")


def train_epoch(accelerator, model, loader, optimizer, scheduler, progress, completed, args):
    model.train()
    for ids, tags in loader:
        with accelerator.accumulate(model):
            loss = F.cross_entropy(model(ids).transpose(1, 2), tags, ignore_index=IGNORE)
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        if loss.item() < args.target_loss:
            accelerator.set_trigger()
        if accelerator.sync_gradients:
            completed += 1
            progress.update()
            loss = accelerator.reduce(loss.detach(), "mean")
            logger.info(f"step {completed} loss {loss.item():.4f}")
            if completed % args.checkpointing_steps == 0:
                save_checkpoint(accelerator, completed, args)
    return completed


def main():
    args = parse_args()
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=args.gradient_accumulation_steps)
    logging.basicConfig(stream=sys.stdout, level=logging.INFO, format="%(asctime)s - %(name)s - %(message)s")
    set_seed(42)
    if accelerator.is_main_process:
        os.makedirs(args.output_dir, exist_ok=True)
    accelerator.wait_for_everyone()
    name_run(accelerator)
    train_loader, eval_loader = get_dataloaders(accelerator, args)
    model = Tagger()
    optimizer = torch.optim.AdamW(model.parameters(), args.learning_rate)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, total_iters=16)
    model, optimizer, train_loader, eval_loader, scheduler = accelerator.prepare(
        model, optimizer, train_loader, eval_loader, scheduler
    )
    steps = args.num_train_epochs * len(train_loader) // args.gradient_accumulation_steps
    progress = tqdm(total=steps, disable=not accelerator.is_local_main_process)
    completed = 0
    for epoch in range(args.num_train_epochs):
        completed = train_epoch(accelerator, model, train_loader, optimizer, scheduler, progress, completed, args)
        accelerator.print(f"epoch {epoch}: accuracy", evaluate(accelerator, model, eval_loader))
        log_samples(accelerator, model, epoch, args)
        if accelerator.check_trigger():
            break
    progress.close()
    accelerator.wait_for_everyone()
    accelerator.save_model(model, args.output_dir)
    accelerator.end_training()


if __name__ == "__main__":
    main()
