"""Segmentation with Lightning."""

import json
import os

import lightning as L
import torch
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset
from torchmetrics.classification import BinaryJaccardIndex

ROOT = "out"


class Scans(Dataset):
    def __init__(self, scans):
        self.scans = scans

    def __len__(self):
        return len(self.scans)

    def __getitem__(self, index):
        scan = self.scans[index]
        mask = F.avg_pool2d(scan, 3, 1, 1) > 0.1
        return scan, mask.float()


class ScanData(L.LightningDataModule):
    def __init__(self, batch_size=4):
        super().__init__()
        self.batch_size = batch_size
        self.path = os.path.join(ROOT, "scans.pt")

    def prepare_data(self):
        if not os.path.exists(self.path):
            os.makedirs(ROOT, exist_ok=True)
            torch.save(torch.randn(64, 1, 8, 8, generator=torch.Generator().manual_seed(0)), self.path)

    def setup(self, stage):
        scans = torch.load(self.path)
        self.train_set = Scans(scans[:32])
        self.val_set = Scans(scans[32:48])
        self.test_set = Scans(scans[48:])

    def train_dataloader(self):
        return DataLoader(self.train_set, self.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.val_set, self.batch_size)

    def test_dataloader(self):
        return DataLoader(self.test_set, self.batch_size)


def dice_loss(logits, masks):
    probabilities = logits.sigmoid()
    overlap = (probabilities * masks).sum()
    return 1 - (2 * overlap + 1) / (probabilities.sum() + masks.sum() + 1)


class Segmenter(L.LightningModule):
    def __init__(self, channels=6, lr=2e-2):
        super().__init__()
        self.save_hyperparameters()
        self.encoder = nn.Sequential(nn.Conv2d(1, channels, 3, padding=1), nn.ReLU())
        self.refine = nn.Conv2d(channels, channels, 3, padding=1)
        self.decoder = nn.Conv2d(channels, 1, 1)
        self.iou = BinaryJaccardIndex()
        self.coverage = []

    def forward(self, scans):
        features = self.encoder(scans)
        features = features + self.refine(features).relu()
        return self.decoder(features)

    def training_step(self, batch, batch_idx):
        scans, masks = batch
        logits = self(scans)
        loss = F.binary_cross_entropy_with_logits(logits, masks)
        loss = loss + dice_loss(logits, masks)
        self.log("train_loss", loss, prog_bar=True, sync_dist=True)
        return loss

    def validation_step(self, batch, batch_idx):
        scans, masks = batch
        logits = self(scans)
        self.iou.update(logits.sigmoid(), masks.long())
        self.coverage.append((logits > 0).float().mean())
        self.log("val_loss", dice_loss(logits, masks), sync_dist=True)

    def on_validation_epoch_end(self):
        self.log("val_iou", self.iou.compute(), sync_dist=True)
        self.iou.reset()
        coverage = torch.stack(self.coverage)
        coverage = self.all_gather(coverage)
        if self.trainer.is_global_zero:
            print(f"epoch {self.current_epoch}: coverage {coverage.mean():.3f}", flush=True)
        self.coverage.clear()

    def test_step(self, batch, batch_idx):
        scans, masks = batch
        self.log("test_dice", 1 - dice_loss(self(scans), masks), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.hparams.lr)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.7)]


class Previews(L.Callback):
    def on_train_epoch_end(self, trainer, pl_module):
        folder = os.path.join(trainer.log_dir, "previews")
        if trainer.is_global_zero:
            os.makedirs(folder, exist_ok=True)
            with torch.no_grad():
                preview = pl_module(trainer.datamodule.val_set[0][0][None])
            torch.save(preview, os.path.join(folder, f"{trainer.current_epoch}.pt"))
        trainer.strategy.barrier()


class GradientMonitor(L.Callback):
    def on_before_optimizer_step(self, trainer, pl_module, optimizer):
        if trainer.global_step % 2 == 0:
            norm = nn.utils.get_total_norm([p.grad for p in pl_module.parameters() if p.grad is not None])
            norm = trainer.strategy.reduce(norm, reduce_op="max")
            pl_module.log("grad_norm", norm)


def main():
    L.seed_everything(1)
    checkpoint = ModelCheckpoint(os.path.join(ROOT, "checkpoints"), monitor="val_iou", mode="max")
    trainer = L.Trainer(
        accelerator="cpu",
        devices=int(os.environ["WORLD_SIZE"]),
        strategy="ddp",
        max_epochs=3,
        log_every_n_steps=2,
        num_sanity_val_steps=0,
        enable_model_summary=False,
        logger=CSVLogger(ROOT),
        callbacks=[checkpoint, EarlyStopping("val_loss"), LearningRateMonitor(), Previews(), GradientMonitor()],
    )
    model = Segmenter()
    data = ScanData()
    trainer.fit(model, datamodule=data)
    trainer.save_checkpoint(os.path.join(ROOT, "final.ckpt"))
    results = trainer.test(model, datamodule=data, verbose=False)
    if trainer.is_global_zero:
        with open(os.path.join(ROOT, "results.json"), "w") as file:
            json.dump({"best": checkpoint.best_model_path, "test": results}, file)
    trainer.strategy.barrier()


if __name__ == "__main__":
    main()
