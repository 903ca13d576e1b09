"""The job of habits.py under a subclass of the Trainer."""

import collections
import copy
import time

import torch
import transformers as hf
from habits import ACCUMULATED, BATCH, BATCHES, TIMES, Net, Stream, append, digest, reach, rows, scalars_in


class Subclass(hf.Trainer):
    """Gathers metrics between two lines of the log, as TRL's trainers do."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.gathered, self.samples = collections.defaultdict(list), 0

    def compute_loss(self, model, inputs, *args, **kwargs):
        if model.training:
            self.gathered["input"].append(inputs["x"].sum().item())
            self.samples += len(inputs["x"])
        return super().compute_loss(model, inputs, *args, **kwargs)

    def log(self, logs, *args):
        super().log({**logs, "input": sum(self.gathered.pop("input", [])), "samples": self.samples}, *args)


class Average(hf.TrainerCallback):
    def __init__(self):
        self.losses = []

    def on_train_begin(self, args, state, control, model, **_):
        self.model = copy.deepcopy(model)

    def on_step_end(self, args, state, control, model, **_):
        for average, weight in zip(self.model.parameters(), model.parameters(), strict=True):
            average.data.lerp_(weight.data, 0.3)

    def on_log(self, args, state, control, logs, **_):
        self.losses.append(logs.get("loss"))


class Logger(hf.TrainerCallback):
    def __init__(self, is_timed):
        self.lines, self.is_timed = 0, is_timed

    def on_log(self, args, state, control, logs, **_):
        self.lines += 1
        if state.is_world_process_zero:
            append("log.jsonl", [self.lines, untimed(logs), self.is_timed and time.time()])


class Masking(hf.DataCollatorForLanguageModeling):
    """Makes its generator at its first call, as the class that it extends does."""

    def __init__(self):
        self.seed, self.return_tensors, self.generator = 1, "pt", None

    def __call__(self, samples):
        if self.generator is None:
            self.create_rng()
        batch = torch.stack([each["x"] for each in samples])
        return {"x": batch * (torch.rand(batch.shape, generator=self.generator) > 0.2)}


class Strikes(hf.TrainerCallback):
    pass


def untimed(logs):
    return {key: logs[key] for key in logs if not key.endswith(TIMES)}


def train(world, save_steps=None, is_stream=False, begins_at=None, logs_time=False, masks=False, release=None, **_):
    places = {"on_step_begin": "forward", "on_substep_end": "accumulation", "on_step_end": "updated"}
    for event, place in {**places, "on_prediction_step": "validation", "on_save": "saved"}.items():
        setattr(Strikes, event, lambda self, args, state, control, at=place, **_: reach(state.global_step, at))
    hf.__version__ = release or hf.__version__
    arguments = hf.TrainingArguments(
        "out",
        use_cpu=True,
        ddp_backend="gloo" if world > 1 else None,
        max_steps=12,
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=ACCUMULATED,
        learning_rate=0.05,
        eval_strategy="steps",
        eval_steps=2,
        eval_on_start=True,
        metric_for_best_model="loss",
        logging_steps=2,
        save_strategy="steps" if save_steps else "no",
        save_steps=save_steps or 1,
        disable_tqdm=True,
        report_to="tensorboard" if world == 1 else [],
    )
    model, average = Net(), Average()
    callbacks = [Logger(logs_time), Strikes()] if save_steps else [average, Logger(logs_time), Strikes()]
    data = Stream() if is_stream else rows(BATCH * BATCHES * world)
    run = Subclass(
        model, arguments, Masking() if masks else None, train_dataset=data, eval_dataset=rows(4), callbacks=callbacks
    )
    run.train(resume_from_checkpoint=begins_at)
    return {
        "weights": digest(model, getattr(average, "model", model)),
        "history": list(map(untimed, run.state.log_history)) if run.is_world_process_zero() else None,
        "events": scalars_in("out"),
        "losses": average.losses,
        "best": run.state.best_metric,
    }
