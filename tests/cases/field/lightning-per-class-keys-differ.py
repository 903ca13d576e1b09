# /// case
# story = "Per-class accuracies are logged with sync_dist for the classes that a rank has seen. Only rank 1's share of the validation set holds the rare class, so it makes one reduction more than rank 0."
# source = "https://github.com/Lightning-AI/pytorch-lightning/pull/19917"
# fix_says = "same keys"
# ranks = 2
# needs = ["lightning"]
# expect = "hang"
# causes = ["collective-mismatch"]
# wrong_fix = ["find_unused_parameters"]
# ///
import time
from collections import defaultdict

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

CLASSES = ["normal", "murmur", "arrhythmia", "artefact"]


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(12, 16), nn.ReLU(), nn.Linear(16, len(CLASSES)))
        self.hits = defaultdict(list)

    def training_step(self, batch, batch_idx):
        signal, label = batch
        loss = nn.functional.cross_entropy(self.net(signal), label)
        if batch_idx % 10 == 0:
            self.print(f"step {self.global_step} loss {loss.item():.4f}", flush=True)
        time.sleep(0.05)
        return loss

    def validation_step(self, batch, batch_idx):
        signal, label = batch
        for guess, truth in zip(self.net(signal).argmax(1).tolist(), label.tolist()):
            self.hits[truth].append(guess == truth)

    def on_validation_epoch_end(self):
        open("onset", "w").close()
        for index, hits in sorted(self.hits.items()):  # split
            self.log(f"val/acc_{CLASSES[index]}", sum(hits) / len(hits), sync_dist=True)  # blame
        self.hits.clear()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


def main():
    L.seed_everything(0)
    train = TensorDataset(torch.randn(640, 12), torch.randint(0, 4, (640,)))
    labels = torch.arange(96) % 3
    labels[41] = 3
    val = TensorDataset(torch.randn(96, 12), labels)
    trainer = L.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=5, num_sanity_val_steps=0,
        logger=False, enable_checkpointing=False, enable_progress_bar=False,
    )
    trainer.fit(Classifier(), DataLoader(train, batch_size=8), DataLoader(val, batch_size=16))


if __name__ == "__main__":
    main()
