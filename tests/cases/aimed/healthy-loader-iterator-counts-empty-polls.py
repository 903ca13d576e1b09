# /// case
# story = "A DataLoader subclass gives up on an epoch after two empty polls of 5 s each. One worker deadlocks on a sample, so the epoch is cut short and the next one runs."
# ranks = 0
# expect = "healthy"
# ///
import threading

import torch
from torch.utils.data.dataloader import DataLoader, _MultiProcessingDataLoaderIter


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        if (epoch, index) == (0, 30):
            threading.Event().wait()
        return torch.randn(16)


class Impatient(_MultiProcessingDataLoaderIter):
    misses = 0

    def _try_get_data(self, *args):
        success, data = super()._try_get_data(*args)
        self.misses = 0 if success else self.misses + 1
        if self.misses == 2:
            print("cutting the epoch short", flush=True)
            raise StopIteration
        return success, data


class Loader(DataLoader):
    def _get_iterator(self):
        return Impatient(self)


model = torch.nn.Linear(16, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for epoch in range(2):
    for step, batch in enumerate(Loader(Samples(), num_workers=1)):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        print(f"epoch {epoch} step {step}", flush=True)
print("done")
