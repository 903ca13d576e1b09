# /// case
# story = "One rank's loss is too high, and a helper ends it with exit(3), which prints no traceback."
# ranks = 2
# expect = "crash"
# causes = ["rank-exited"]
# blame_ranks = [1]
# ///
import torch
import torch.distributed as dist


def give_up():
    open("onset", "w").close()
    exit(3)


def check(loss):
    if loss.item() > 1000:  # split
        give_up()


dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for target in (0.0, 0.0, 500.0 * dist.get_rank(), 0.0):
    loss = (model(torch.randn(4)) - target).pow(2).sum()
    check(loss)
    loss.backward()
    optimizer.step()
