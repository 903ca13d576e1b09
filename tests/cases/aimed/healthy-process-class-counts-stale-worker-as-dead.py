# /// case
# story = "The loader's multiprocessing context has a Process class whose is_alive also checks a heartbeat. A worker deadlocks, the loader's own check calls it dead after 10 s, and the next epoch runs."
# ranks = 0
# expect = "healthy"
# ///
import multiprocessing as mp
import threading
import time

import torch

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def learn(batch):
    optimizer.zero_grad()
    loss = model(batch).square().mean()
    loss.backward()
    optimizer.step()
    print(f"loss {loss.item():.4f}", flush=True)

beat = mp.RawValue("d", 0.0)
decoder = threading.Lock()


class Supervised(mp.context.ForkProcess):
    def is_alive(self):
        if beat.value and time.monotonic() - beat.value > 9.5 and super().is_alive():
            self.terminate()
            self.join()
        return super().is_alive()


class Context(mp.context.ForkContext):
    Process = Supervised


class Clips(torch.utils.data.Dataset):
    def __len__(self):
        return 120

    def __getitem__(self, index):
        beat.value = time.monotonic()
        if (epoch, index) == (0, 100):
            decoder.acquire()
        with decoder:
            return torch.randn(4)


for epoch in range(2):
    beat.value = 0.0
    try:
        for batch in torch.utils.data.DataLoader(Clips(), 4, num_workers=1, multiprocessing_context=Context()):
            learn(batch)
    except RuntimeError as error:
        print("epoch cut short:", error)
