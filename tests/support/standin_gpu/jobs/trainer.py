"""The Hugging Face Trainer on a tiny GPT-2 in bf16. With `exception` or `kill`, the last rank fails once in step 7."""

import os
import signal
import sys
import zlib
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments, set_seed


class Fault(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        is_due = state.global_step == 6 and args.process_index == args.world_size - 1
        if is_due and sys.argv[1:] and not Path("struck").exists():
            Path("struck").touch()
            if sys.argv[1] == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise ValueError("planted")


set_seed(0)
model = GPT2LMHeadModel(
    GPT2Config(vocab_size=64, n_positions=8, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
)
data = [{"input_ids": row, "labels": row} for row in torch.randint(64, (256, 8))]
settings = TrainingArguments("out", max_steps=12, logging_steps=4, save_strategy="no", bf16=True, disable_tqdm=True)
Trainer(model, settings, train_dataset=data, callbacks=[Fault]).train()
digest = zlib.crc32(b"".join(each.detach().cpu().numpy().tobytes() for each in model.parameters()))
print(f"{model.device}: weights {digest:08x}\n", end="", flush=True)
if torch.distributed.is_initialized():
    torch.distributed.destroy_process_group()
