# /// case
# story = "Each rank keeps its own random share of the samples. Lightning copies the loader to add its sampler."
# ranks = 0
# needs = ["lightning"]
# causes = ["uneven-data"]
# provable = true
# blame_ranks = [1]
# ///
from pathlib import Path

import lightning as L
import torch
from torch.utils.data import DataLoader


class Ranker(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(20, 1)

    def train_dataloader(self):
        return DataLoader(torch.randn(400 - 48 * self.global_rank, 20), batch_size=8)  # blame

    def training_step(self, batch, index):
        return self.net(batch).square().mean()

    def on_train_epoch_end(self):
        Path("onset").touch()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


L.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, logger=False).fit(Ranker())
