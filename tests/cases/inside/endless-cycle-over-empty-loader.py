# /// case
# story = "drop_last leaves a small data set with no batch, and a generator restarts its loader for ever."
# ranks = 0
# causes = ["busy-loop"]
# fix_says = "drop_last"
# must_say = ["gives no batch"]
# ///
import torch
from torch.utils.data import DataLoader


def cycle(loader):
    while True:  # blame
        for batch in loader:  # blame
            yield batch


def fit(rows):
    batches = cycle(DataLoader(torch.randn(rows, 4), batch_size=8, drop_last=True, num_workers=1))
    for _ in range(10):
        model(next(batches)).sum().backward()
        optimizer.step()


model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
fit(64)
open("onset", "w").close()
fit(5)
