# /// case
# story = "A worker looks for a crop with an object in it, and the mask of sample 21 is empty."
# ranks = 0
# causes = ["busy-loop"]
# must_say = ["sample 21", "loop at train.py:16", "mask. .Tensor float32.16, 16."]
# ///
import torch
from torch.utils.data import DataLoader, Dataset


def pick(mask):
    return mask[torch.randint(8, ()) :][:8].sum()


def crop(mask):
    while True:  # blame
        if pick(mask) > 0:  # blame
            return mask[0]


class Tiles(Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        if index == 21:
            open("onset", "w").close()
        return crop(torch.full((16, 16), float(index != 21)))


model = torch.nn.Linear(16, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in DataLoader(Tiles(), batch_size=4, num_workers=1):
    model(batch).sum().backward()
    optimizer.step()
