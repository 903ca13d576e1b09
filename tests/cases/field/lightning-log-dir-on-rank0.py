# /// case
# story = "A rank_zero_only method saves reconstructions under trainer.log_dir. That property broadcasts, so rank 0 waits in it while rank 1 is in backward."
# source = "https://github.com/Lightning-AI/pytorch-lightning/pull/18179"
# fix_says = "trainer.log_dir"
# ranks = 2
# needs = ["lightning"]
# expect = "hang"
# causes = ["collective-mismatch"]
# blame_ranks = [0]
# wrong_fix = ["find_unused_parameters"]
# ///
import os
import time

import lightning as L
import torch
from lightning.pytorch.utilities import rank_zero_only
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class AutoEncoder(L.LightningModule):
    def __init__(self, preview_every=40):
        super().__init__()
        self.preview_every = preview_every
        self.encoder = nn.Sequential(nn.Linear(16, 8), nn.ReLU(), nn.Linear(8, 3))
        self.decoder = nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 16))

    @rank_zero_only
    def save_preview(self, images):
        open("onset", "w").close()
        folder = os.path.join(self.trainer.log_dir, "previews")  # blame
        os.makedirs(folder, exist_ok=True)
        torch.save(images.detach(), os.path.join(folder, f"{self.global_step}.pt"))

    def training_step(self, batch, batch_idx):
        (images,) = batch
        rebuilt = self.decoder(self.encoder(images))
        loss = nn.functional.mse_loss(rebuilt, images)
        if batch_idx % 10 == 0:
            self.print(f"step {self.global_step} loss {loss.item():.4f}", flush=True)
        if (self.global_step + 1) % self.preview_every == 0:
            self.save_preview(rebuilt[:4])  # blame
        time.sleep(0.05)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def main():
    L.seed_everything(3)
    loader = DataLoader(TensorDataset(torch.rand(1024, 16)), batch_size=8)
    trainer = L.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=3,
        logger=False, enable_checkpointing=False, enable_progress_bar=False,
    )
    trainer.fit(AutoEncoder(), loader)


if __name__ == "__main__":
    main()
