# /// case
# story = "Every rank notes the best export only if its folder exists, but rank 1 looks before rank 0 has finished writing it. At the end of training rank 0 alone enters the barrier before reloading, and rank 1 starts the final evaluation."
# source = "https://github.com/huggingface/optimum-habana/pull/2230"
# fix_says = "ranks can see different files"
# ranks = 2
# needs = ["transformers", "accelerate"]
# expect = "hang"
# causes = ["collective-mismatch"]
# wrong_fix = ["find_unused_parameters"]
# ///
import os
import time

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")

import torch
import torch.distributed as dist
from torch import nn
from transformers import Trainer, TrainerCallback, TrainingArguments


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1))

    def forward(self, features, labels):
        time.sleep(0.04)
        prediction = self.net(features).squeeze(-1)
        return {"loss": nn.functional.mse_loss(prediction, labels), "logits": prediction}


class KeepBest(TrainerCallback):
    def __init__(self):
        self.best_loss = float("inf")
        self.best_folder = None

    def export(self, model, folder):
        os.makedirs(folder + ".tmp")
        torch.save(model.state_dict(), f"{folder}.tmp/weights.pt")
        time.sleep(1.5)
        os.rename(folder + ".tmp", folder)

    def on_evaluate(self, args, state, control, metrics, model, **kwargs):
        if metrics["eval_loss"] >= self.best_loss:
            return
        self.best_loss = metrics["eval_loss"]
        folder = f"{args.output_dir}/best-{state.global_step}"
        if state.is_world_process_zero:
            self.export(model, folder)
        if os.path.exists(folder):  # split
            self.best_folder = folder

    def on_train_end(self, args, state, control, model, **kwargs):
        open("onset", "w").close()
        if self.best_folder is not None:  # split
            dist.barrier()  # blame
            model.load_state_dict(torch.load(f"{self.best_folder}/weights.pt"))


def rows(count):
    return [{"features": x, "labels": x.sum()} for x in torch.randn(count, 8)]


def main():
    torch.manual_seed(0)
    args = TrainingArguments(
        output_dir="out", use_cpu=True, ddp_backend="gloo", max_steps=50, learning_rate=1e-2,
        eval_strategy="steps", eval_steps=25, save_strategy="no", logging_steps=10,
        report_to=[], disable_tqdm=True, ddp_find_unused_parameters=False,
    )
    trainer = Trainer(Regressor(), args, train_dataset=rows(512), eval_dataset=rows(32), callbacks=[KeepBest()])
    trainer.train()
    print(trainer.evaluate(), flush=True)


if __name__ == "__main__":
    main()
