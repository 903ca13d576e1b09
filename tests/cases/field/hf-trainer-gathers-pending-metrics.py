# /// case
# story = "A Trainer subclass gathers whichever extra metrics the reward code recorded on this rank. One batch of one rank holds a proof problem and records one more; that rank gathers while the other is in backward."
# source = "https://github.com/huggingface/trl/pull/7311"
# fix_says = "union"
# ranks = 2
# needs = ["transformers", "accelerate"]
# expect = "hang"
# causes = ["collective-mismatch"]
# wrong_fix = ["find_unused_parameters"]
# ///
import os
import time
from collections import defaultdict

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")

import torch
from torch import nn
from transformers import Trainer, TrainingArguments

ARITHMETIC, PROOF = 0, 1


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))

    def forward(self, prompt, answer=None, kind=None):
        time.sleep(0.05)
        return self.net(prompt)


def reward(choice, answer, kind, record):
    correct = (choice == answer).float()
    record("accuracy", correct.mean())
    if (kind == PROOF).any():  # split
        open("onset", "w").close()
        record("proof_accuracy", correct[kind == PROOF].mean())
    return correct


class PolicyTrainer(Trainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.pending = {}
        self.history = defaultdict(list)

    def _get_train_sampler(self, *args, **kwargs):
        return torch.utils.data.SequentialSampler(self.train_dataset)

    def flush_metrics(self):
        for name in sorted(self.pending):  # split
            self.history[name].append(self.accelerator.gather(self.pending[name]).mean().item())  # blame
        self.pending.clear()

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        policy = torch.distributions.Categorical(logits=model(inputs["prompt"]))
        choice = policy.sample()
        rewards = reward(choice, inputs["answer"], inputs["kind"], self.pending.__setitem__)
        self.flush_metrics()  # blame
        return -(policy.log_prob(choice) * (rewards - rewards.mean())).mean()


def main():
    torch.manual_seed(0)
    problems = [{"prompt": x, "answer": int(x[:4].argmax()), "kind": ARITHMETIC} for x in torch.randn(1600, 8)]
    problems[731]["kind"] = PROOF
    args = TrainingArguments(
        output_dir="out", use_cpu=True, ddp_backend="gloo", num_train_epochs=1, save_strategy="no",
        logging_steps=10, report_to=[], disable_tqdm=True, ddp_find_unused_parameters=False,
    )
    PolicyTrainer(Policy(), args, train_dataset=problems).train()


if __name__ == "__main__":
    main()
