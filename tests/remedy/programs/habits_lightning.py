"""The job of habits.py under Lightning."""

import array
import csv
import os
from pathlib import Path

import lightning as pl
import torch
import torchmetrics
from habits import ACCUMULATED, BATCH, BATCHES, EPOCHS, Net, append, digest, reach, rows, scalars_in
from lightning.pytorch import callbacks, loggers
from torch.utils.data import DataLoader


class Module(pl.LightningModule):
    def __init__(self, unfreezes):
        super().__init__()
        self.unfreezes = unfreezes
        self.net, self.error, self.worst = Net(), torchmetrics.MeanMetric(), torchmetrics.MaxMetric()
        self.losses = []
        self.noise = array.array("d", [1.0])  # Only the checkpoint hooks know how to save it.

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW([each for each in self.parameters() if each.requires_grad], lr=0.05)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
        return [optimizer], [] if self.unfreezes else [{"scheduler": plateau, "monitor": "loss_epoch"}]

    def on_save_checkpoint(self, checkpoint):
        checkpoint["scale"] = self.noise[0]

    def on_load_checkpoint(self, checkpoint):
        self.noise[0] = checkpoint["scale"]

    def training_step(self, batch, index):
        self.noise[0] *= 0.9
        reach(self.global_step, "accumulation" if index % ACCUMULATED else "forward")
        loss = self.net(batch["x"] + self.noise[0] * torch.randn(4))["loss"]
        self.error(loss.detach())
        self.losses.append(loss.detach())
        self.log_dict({"loss": loss, "error": self.error}, on_epoch=True, sync_dist=True, batch_size=BATCH)
        return loss

    def validation_step(self, batch):
        if not self.trainer.sanity_checking:
            reach(self.global_step, "validation")
        self.log("valid", self.net(batch["x"])["loss"], sync_dist=True, batch_size=BATCH)

    def on_train_epoch_end(self):
        self.worst(torch.stack(self.losses).mean())
        self.log("worst", self.worst.compute())
        self.losses.clear()


class Total(pl.Callback):
    total = 0.0

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        self.total += outputs["loss"].item()
        if trainer.is_global_zero:
            append("log.jsonl", [index, outputs["loss"].item()])
        reach(trainer.global_step, "updated")


class Checkpoint(callbacks.ModelCheckpoint):
    def on_train_epoch_end(self, trainer, module):
        super().on_train_epoch_end(trainer, module)
        reach(trainer.global_step, "saved")


class Unfreeze(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.net[0], optimizer)


def train(world, logger="csv", averages=False, unfreezes=False, release=None, **_):
    pl.__version__ = release or pl.__version__
    module, total = Module(unfreezes), Total()
    best, stop = Checkpoint(monitor="valid", save_top_k=2, save_last=True), callbacks.EarlyStopping("valid", 10.0, 5)
    more = [callbacks.EMAWeightAveraging(decay=0.7)] if averages else [Unfreeze()] if unfreezes else []
    run = pl.Trainer(
        accelerator="cpu",
        devices=world,
        strategy="ddp" if world > 1 else "auto",
        max_epochs=EPOCHS,
        accumulate_grad_batches=ACCUMULATED,
        logger=(loggers.CSVLogger if logger == "csv" else loggers.TensorBoardLogger)("."),
        log_every_n_steps=1,
        callbacks=[total, best, stop, callbacks.LearningRateMonitor("epoch"), *more],
        enable_model_summary=False,
        enable_progress_bar=world == 1,  # On rank 0 alone, it would reduce the metrics before the module does.
    )
    run.fit(module, DataLoader(rows(BATCH * BATCHES * world), BATCH, shuffle=True), DataLoader(rows(4), BATCH))
    if world > 1:
        torch.distributed.barrier()
    return {
        "weights": digest(module),
        "total": total.total,
        "best": [os.path.relpath(best.best_model_path), best.best_model_score.item(), stop.wait_count],
        "checkpoints": sorted(map(str, Path().glob("lightning_logs/**/*.ckpt"))),
        "metrics": {str(folder): metrics_in(folder) for folder in Path("lightning_logs").iterdir()},
    }


def metrics_in(folder):
    table = folder / "metrics.csv"
    return list(csv.DictReader(table.read_text().splitlines())) if table.exists() else scalars_in(folder)
