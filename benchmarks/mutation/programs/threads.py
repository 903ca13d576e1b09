"""Audio tagging on one device, with loader workers, a prefetcher and writers in the background."""

import json
import logging
import multiprocessing
import queue
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

logger = logging.getLogger(__name__)
OUT = Path("out")
EPOCHS = 3
BATCH_SIZE = 8
TAGS = 3


def write_shard(index):
    generator = torch.Generator().manual_seed(index)
    tags = torch.randint(0, TAGS, (16,), generator=generator)
    waves = torch.sin(torch.arange(64) * (tags[:, None] + 1) * 0.4) + 0.2 * torch.randn(16, 64, generator=generator)
    path = OUT / f"shard-{index}.pt"
    torch.save((waves, tags), path)
    return path


class Clips(Dataset):
    def __init__(self, shards):
        self.shards = shards
        self.cache = {}
        self.lock = multiprocessing.Lock()
        self.reads = multiprocessing.RawValue("i", 0)

    def __len__(self):
        return 16 * len(self.shards)

    def shard(self, number):
        if number not in self.cache:
            self.lock.acquire()
            self.cache[number] = torch.load(self.shards[number])
            self.reads.value += 1
            self.lock.release()
        return self.cache[number]

    def __getitem__(self, index):
        waves, tags = self.shard(index // 16)
        spectrum = torch.fft.rfft(waves[index % 16]).abs()
        return spectrum.log1p(), tags[index % 16]


def collate(samples):
    features = torch.stack([sample[0] for sample in samples])
    tags = torch.stack([sample[1] for sample in samples])
    return features - features.mean(1, keepdim=True), tags


class Prefetcher:
    def __init__(self, loader, depth=2):
        self.loader = loader
        self.batches = queue.Queue()
        self.room = threading.Semaphore(depth)

    def fill(self):
        for batch in self.loader:
            self.room.acquire()
            self.batches.put(batch)
        self.batches.put(None)

    def __iter__(self):
        thread = threading.Thread(target=self.fill, daemon=True)
        thread.start()
        while (batch := self.batches.get()) is not None:
            self.room.release()
            yield batch
        thread.join()


class MetricsWriter(threading.Thread):
    def __init__(self, path):
        super().__init__(name="metrics")
        self.path = path
        self.rows = queue.Queue(maxsize=8)

    def run(self):
        with open(self.path, "a") as file:
            while (row := self.rows.get()) is not None:
                file.write(json.dumps(row) + "\n")
                file.flush()
                self.rows.task_done()

    def log(self, **row):
        self.rows.put(row)

    def flush(self):
        self.rows.join()

    def close(self):
        self.rows.put(None)
        self.join()


class Checkpointer:
    def __init__(self):
        self.idle = threading.Event()
        self.idle.set()
        self.saved = []

    def write(self, state, path):
        torch.save(state, path)
        self.saved.append(path)
        while len(self.saved) > 2:
            self.saved.pop(0).unlink()
        self.idle.set()

    def save(self, model, epoch):
        self.idle.wait()
        self.idle.clear()
        state = {name: value.clone() for name, value in model.state_dict().items()}
        threading.Thread(target=self.write, args=(state, OUT / f"epoch-{epoch}.pt")).start()

    def finish(self):
        self.idle.wait()


def train_epoch(model, loader, optimizer, metrics, epoch):
    model.train()
    for step, (features, tags) in enumerate(Prefetcher(loader)):
        loss = F.cross_entropy(model(features), tags)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        metrics.log(epoch=epoch, step=step, loss=loss.item())
        if step % 3 == 0:
            logger.info("epoch %d step %d loss %.4f", epoch, step, loss.item())


def count_hits(logits, tags):
    return (logits.argmax(1) == tags).sum().item()


@torch.no_grad()
def evaluate(model, loader, pool):
    model.eval()
    futures = []
    for features, tags in loader:
        futures.append(pool.submit(count_hits, model(features), tags))
    return sum(future.result() for future in futures) / len(loader.dataset)


def main():
    logging.basicConfig(stream=sys.stdout, level=logging.INFO, format="%(asctime)s %(message)s")
    torch.manual_seed(7)
    OUT.mkdir(exist_ok=True)
    pool = ThreadPoolExecutor(2)
    shards = list(pool.map(write_shard, range(5)))
    options = {"batch_size": BATCH_SIZE, "collate_fn": collate, "persistent_workers": True}
    train_loader = DataLoader(Clips(shards[:3]), shuffle=True, num_workers=2, **options)
    val_loader = DataLoader(Clips(shards[3:]), num_workers=1, **options)
    model = nn.Sequential(nn.Linear(33, 16), nn.ReLU(), nn.Linear(16, TAGS))
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    checkpointer = Checkpointer()
    metrics = MetricsWriter(OUT / "metrics.jsonl")
    metrics.start()
    try:
        for epoch in range(EPOCHS):
            train_epoch(model, train_loader, optimizer, metrics, epoch)
            accuracy = evaluate(model, val_loader, pool)
            logger.info("epoch %d accuracy %.3f", epoch, accuracy)
            metrics.log(epoch=epoch, accuracy=accuracy)
            metrics.flush()
            checkpointer.save(model, epoch)
        checkpointer.finish()
    finally:
        metrics.close()
    pool.shutdown()
    logger.info("read %d shards", train_loader.dataset.reads.value)


if __name__ == "__main__":
    main()
