# /// case
# story = "The job gives loader workers an idle limit through their watchdog class. The trainer wants to rewrite a shard that a persistent worker has locked, and gets it when that worker retires after 10 s."
# ranks = 0
# expect = "healthy"
# fools_a_guess = true
# ///
import fcntl
import time

import torch
from torch.utils.data._utils import worker

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def learn(batch):
    optimizer.zero_grad()
    loss = model(batch).square().mean()
    loss.backward()
    optimizer.step()
    print(f"loss {loss.item():.4f}", flush=True)

class IdleLimit(worker.ManagerWatchdog):
    def is_alive(self):
        return super().is_alive() and not (Shard.used and time.monotonic() - Shard.used > 9.5)


class Shard(torch.utils.data.Dataset):
    used = file = None

    def __len__(self):
        return 120

    def __getitem__(self, index):
        if Shard.file is None:
            Shard.file = open("shard.bin", "a+b")
            fcntl.flock(Shard.file, fcntl.LOCK_SH)
        Shard.used = time.monotonic()
        return torch.randn(4)


worker.ManagerWatchdog = IdleLimit
loader = torch.utils.data.DataLoader(Shard(), batch_size=4, num_workers=1, persistent_workers=True)
for batch in loader:
    learn(batch)
with open("shard.bin", "ab") as shard:
    fcntl.flock(shard, fcntl.LOCK_EX)
    shard.write(b"hard examples")
for _ in range(5):
    learn(torch.randn(4, 4))
