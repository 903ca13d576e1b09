# /// case
# story = "The first part of each rank's shard is cached. Rank 1's cache ends after 300 batches, and its two workers then fetch each record from a remote store."
# ranks = 2
# notice = "slowdown"
# blame_ranks = [1]
# ///
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset


class Shard(Dataset):
    def __init__(self, cached):
        self.cached = cached

    def __len__(self):
        return 4 * 440

    def __getitem__(self, index):
        if index >= self.cached:
            time.sleep(0.09)  # blame
        return torch.randn(8)


class Regressor(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.linear = nn.Linear(inputs, outputs)

    def forward(self, inputs):
        time.sleep(0.05)
        return self.linear(inputs.to(self.linear.weight.device))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    model = DistributedDataParallel(Regressor(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for batch in DataLoader(Shard(1200 if dist.get_rank() else 9999), 4, num_workers=2):
        optimizer.zero_grad()
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        loss.item()
    dist.destroy_process_group()
