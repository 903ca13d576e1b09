"""The training of stacks.py under the Trainer or Lightning. Nothing in it is for hangdog."""

import datetime
import os
import sys

import torch
from stacks import (
    ACCUMULATED,
    BACKEND,
    BATCH,
    DEVICE,
    EPOCHS,
    PER_EPOCH,
    RANK,
    SHARES,
    WORLD,
    Samples,
    finish,
    loaders,
    loss_of,
    network,
    seed,
)
from strikes import ON_GPU, log, reach
from torch import nn


def trainer(stack):
    import transformers as hf

    class Strikes(hf.TrainerCallback):
        def on_train_begin(self, args, state, control, **_):
            log(RANK, resumed=state.global_step)

        def on_step_end(self, args, state, control, **_):
            log(RANK, step=state.global_step)

        def on_log(self, args, state, control, logs, **_):
            if "loss" in logs:
                log(RANK, loss=[state.global_step, logs["loss"]])

    for event, place in {
        "on_epoch_begin": "epoch",
        "on_step_begin": "forward",
        "on_substep_end": "accumulation",
        "on_optimizer_step": "updated",
        "on_prediction_step": "validation",
    }.items():
        setattr(Strikes, event, lambda self, args, state, control, at=place, **_: reach(RANK, state.global_step, at))
    hf.set_seed(0)
    model, train, valid = pretrained() if stack == "distilgpt2" else small()
    if stack == "trainer-fsdp2":
        model = sharded(model)
    elif "TIMEOUT_S" in os.environ:  # on the CPU, `ddp_timeout` does not reach the group
        torch.distributed.init_process_group("gloo", timeout=datetime.timedelta(seconds=int(os.environ["TIMEOUT_S"])))
    arguments = hf.TrainingArguments(
        "out",
        use_cpu=not ON_GPU,
        ddp_backend=BACKEND if WORLD > 1 else None,
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=ACCUMULATED,
        learning_rate=5e-5 if stack == "distilgpt2" else 0.01,
        eval_strategy="epoch",
        logging_steps=PER_EPOCH if ON_GPU else 1,
        logging_nan_inf_filter=not ON_GPU,  # It waits for the GPU after each batch.
        save_strategy="steps" if "SAVE_STEPS" in os.environ else "no",
        save_steps=int(os.environ.get("SAVE_STEPS", 1)),
        disable_tqdm=True,
        report_to=[],
    )
    run = hf.Trainer(model, arguments, train_dataset=train, eval_dataset=valid, callbacks=[Strikes])
    run.train(resume_from_checkpoint="OWN_RESUME" in os.environ and os.path.isdir("out") and bool(os.listdir("out")))
    log(RANK, history=[[each["step"], each["loss"]] for each in run.state.log_history if "loss" in each])
    finish(model)


def small():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = network()

        def forward(self, x, return_loss=True):
            return {"loss": loss_of(self.net, {"x": x})}

    return Model(), Samples(PER_EPOCH * ACCUMULATED * BATCH * (SHARES or WORLD)), Samples(8)


def sharded(model):
    """Accelerate's own FSDP set-up needs a GPU, so the model comes sharded, as it does from `from_pretrained`."""
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group(BACKEND)
    mesh = torch.distributed.device_mesh.init_device_mesh(DEVICE, (WORLD,))
    for part in (model.net[0], model.net[3], model):
        fully_shard(part, mesh=mesh)
    model._is_accelerate_prepared = True
    return model


def pretrained():
    import pydoc_data.topics

    import transformers as hf

    name, length, size = "distilbert/distilgpt2", 16, PER_EPOCH * ACCUMULATED * BATCH * WORLD
    tokens = hf.AutoTokenizer.from_pretrained(name)(pydoc_data.topics.topics["specialnames"][:20000])["input_ids"]
    rows = [{"input_ids": row, "labels": row} for row in torch.tensor(tokens[: (size + 4) * length]).view(-1, length)]
    return hf.AutoModelForCausalLM.from_pretrained(name), rows[:size], rows[size:]


def lightning():
    import lightning as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = network()

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)]

        def on_train_start(self):
            log(RANK, resumed=self.global_step)

        def on_train_epoch_start(self):
            reach(RANK, self.global_step, "epoch")

        def training_step(self, batch, index):
            reach(RANK, self.global_step, "accumulation" if index % ACCUMULATED else "forward")
            return loss_of(self.net, batch)

        def on_train_batch_end(self, outputs, batch, index):
            if (index + 1) % ACCUMULATED == 0:
                reach(RANK, self.global_step - 1, "updated")
                log(RANK, step=self.global_step)

        def validation_step(self, batch):
            if not self.trainer.sanity_checking:
                reach(RANK, self.global_step, "validation")
            self.log("loss", loss_of(self.net, batch), sync_dist=True, batch_size=BATCH)

    module = Module()
    seed(RANK)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = {"accelerator": DEVICE, "devices": WORLD, "strategy": "ddp" if WORLD > 1 else "auto", **quiet}
    train = torch.utils.data.DataLoader(Samples(PER_EPOCH * ACCUMULATED * BATCH * WORLD), BATCH, shuffle=True)
    pl.Trainer(max_epochs=EPOCHS, accumulate_grad_batches=ACCUMULATED, **options).fit(module, train, loaders(1)[1])
    finish(module)


if __name__ == "__main__":
    torch.set_num_threads(1)
    lightning() if sys.argv[1] == "lightning" else trainer(sys.argv[1])
