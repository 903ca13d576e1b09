# /// case
# story = "A torchdata.nodes pipeline forks its mapper while a thread holds the vocabulary's lock. The loader polls its queues, and the worker waits for ever on its copy."
# ranks = 0
# needs = ["torchdata"]
# expect = "hang"
# causes = ["fork-unsafe"]
# ///
import threading
import time

import torch
from torchdata.nodes import Batcher, IterableWrapper, Loader, ParallelMapper

vocabulary_lock = threading.Lock()


def reload_vocabulary():
    with vocabulary_lock:
        time.sleep(5)


def encode(index):
    if index == 200:
        open("onset", "w").close()
        with vocabulary_lock:  # blame
            pass
    return [float(index % 7)] * 4


model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
threading.Thread(target=reload_vocabulary).start()
time.sleep(0.1)
rows = ParallelMapper(IterableWrapper(range(400)), encode, 2, method="process", multiprocessing_context="fork")
for batch in Loader(Batcher(rows, 8)):
    model(torch.tensor(batch)).pow(2).mean().backward()
    optimizer.step()
