"""Runs a framework twice: stopped by a time limit, and then to its last step. Returns what the supervisor is told."""

import os
import sys
import uuid

import torch


class Net(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).sum()}


def fit_lightning(is_limited):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net(2, 1)

        def training_step(self, batch):
            return self.net(batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    limit = {"microseconds": 1} if is_limited else None
    trainer = lightning.Trainer(max_steps=4, max_time=limit, accelerator="cpu", logger=False)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(8, 2)))


def fit_trainer(is_limited):
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Limit(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop |= is_limited

    options = TrainingArguments("out", max_steps=4, use_cpu=True, report_to=[], save_strategy="no")
    Trainer(Net(2, 1), options, train_dataset=[{"x": torch.ones(2)}] * 64, callbacks=[Limit()]).train()


def run(framework):
    os.environ.update(HANGDOG_STATE_DIR=os.path.abspath("state"), TORCHELASTIC_RESTART_COUNT=uuid.uuid4().hex)
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    for is_limited in (True, False):
        globals()[f"fit_{framework}"](is_limited)
    return list(sys.modules["_hangdog.probe.page"].notes["trainings"].values())
