# /// case
# story = "Both ranks break out of the loop at a step limit, and only rank 1 validates afterwards. It still holds the loader's iterator, though the data was even."
# ranks = 2
# expect = "hang"
# causes = ["collective-mismatch"]
# ///
import torch
import torch.distributed as dist


def fit(model, loader):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    batches = iter(loader)
    for step, batch in enumerate(batches):
        if step == 12:
            break
        model(batch).sum().backward()
        optimizer.step()
    open("onset", "w").close()
    if dist.get_rank() == 1:  # split
        dist.barrier()


dist.init_process_group("gloo")
fit(torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1)), torch.utils.data.DataLoader(torch.randn(30, 4)))
dist.all_gather([torch.ones(1), torch.ones(1)], torch.ones(1))
