# /// case
# story = "A monitor hears that a worker is stuck, calls interrupt_main and ends. That does not break a system call, so the trainer sees it only when the loader's poll, lengthened to 12 s, returns."
# ranks = 0
# expect = "healthy"
# fools_a_guess = true
# ///
import _thread
import multiprocessing as mp
import signal
import threading
import time

import torch
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def learn(batch):
    optimizer.zero_grad()
    loss = model(batch).square().mean()
    loss.backward()
    optimizer.step()
    print(f"loss {loss.item():.4f}", flush=True)

_MultiProcessingDataLoaderIter._try_get_data.__defaults__ = (12.0,)  # fewer wake-ups on slow storage
corrupt = mp.Event()


class Clips(torch.utils.data.Dataset):
    def __len__(self):
        return 120

    def __getitem__(self, index):
        if (epoch, index) == (0, 100):
            corrupt.set()
            threading.Event().wait()  # stay put until the trainer has decided
        return torch.randn(4)


def monitor():
    corrupt.wait()
    time.sleep(0.5)  # for the batches under way
    _thread.interrupt_main()


signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Thread(target=monitor).start()
for epoch in range(2):
    batches = iter(torch.utils.data.DataLoader(Clips(), 4, num_workers=1))
    try:
        for batch in batches:
            learn(batch)
    except KeyboardInterrupt:
        for child in mp.active_children():
            child.terminate()
            child.join()
