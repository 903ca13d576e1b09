# /// case
# story = "Only rank 0 knows the best score, and stops early. The loaders are equal, and behind a generator that moves batches to the device."
# ranks = 2
# expect = "hang"
# causes = ["collective-mismatch"]
# blame_ranks = [0]
# provable = true
# fix_says = "decision to stop"
# ///
import time

import torch
import torch.distributed as dist


def on_device(loader):
    for batch in loader:
        yield batch.to("cpu")


def train_one_epoch(model, optimizer, loader):
    for batch in on_device(loader):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        time.sleep(0.02)


def main():
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.Adam(model.parameters())
    loader = torch.utils.data.DataLoader(torch.randn(32, 4), batch_size=2)
    best_epoch = None
    for epoch in range(20):
        train_one_epoch(model, optimizer, loader)
        if dist.get_rank() == 0 and epoch < 3:  # blame
            best_epoch = epoch
        if best_epoch is not None and epoch - best_epoch >= 2:  # split
            open("onset", "w").close()
            break
    dist.barrier()


main()
