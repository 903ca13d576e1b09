# /// case
# story = "close() sets a stop flag, joins the prefetch thread and only then closes the source. The thread is inside the source's next(), waiting for records or for that very close, and never sees the flag."
# source = "https://github.com/google/grain/pull/1373"
# fix_says = "before joining it"
# ranks = 0
# expect = "hang"
# causes = ["lock-cycle", "producer-gone", "exit-blocked"]
# ///
import queue
import threading
import time
from collections import deque

import torch
from torch import nn


class RecordStream:
    def __init__(self):
        self.records = deque()
        self.changed = threading.Condition()
        self.closed = False

    def extend(self, records):
        with self.changed:
            self.records.extend(records)
            self.changed.notify_all()

    def next(self):
        with self.changed:
            self.changed.wait_for(lambda: self.records or self.closed)  # blame
            return self.records.popleft() if self.records else None

    def close(self):
        with self.changed:
            self.closed = True
            self.changed.notify_all()


class Prefetch:
    def __init__(self, parent):
        self.parent = parent
        self.buffer = queue.Queue(maxsize=4)
        self.stop = threading.Event()
        self.thread = threading.Thread(target=self.fill, daemon=True)
        self.thread.start()

    def fill(self):
        while not self.stop.is_set():
            self.buffer.put(self.parent.next())  # blame

    def next(self):
        return self.buffer.get()

    def close(self):
        self.stop.set()
        self.thread.join()  # blame
        self.parent.close()


def main():
    model = nn.Linear(5, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for phase in ("warm-up", "main"):
        stream = RecordStream()
        batches = Prefetch(stream)
        for shard in range(6):
            stream.extend(torch.randn(10, 16, 5))
            for _ in range(10):
                inputs = batches.next()
                loss = nn.functional.mse_loss(model(inputs), inputs[:, :1])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                time.sleep(0.04)
            print(f"{phase} shard {shard} loss {loss.item():.4f}", flush=True)
        open("onset", "w").close()
        batches.close()  # blame


if __name__ == "__main__":
    main()
