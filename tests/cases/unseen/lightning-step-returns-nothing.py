# /// case
# story = "One rank's `training_step` returns None for a batch, and Lightning raises where no frame of the hook is left."
# ranks = 2
# needs = ["lightning"]
# causes = ["rank-exception"]
# blame_ranks = [1]
# ///
import os

import lightning
import torch


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch, batch_idx):
        if batch.abs().max() < 1:  # blame
            return None
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


data = torch.utils.data.DataLoader(torch.full((8, 4), 2.0 - 2 * int(os.environ["RANK"])))
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, logger=False, barebones=True)
open("onset", "w").close()
trainer.fit(Module(), data)
