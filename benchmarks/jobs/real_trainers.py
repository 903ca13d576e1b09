"""Runs a trainer from PyPI on a tiny model and made-up data: real_trainers.py TRAINER

As one of several ranks, it only trains, on a GPU if there is one. Alone, it notes what it has produced. STRIKE, such as
`kill@11`, then makes it fail once in the forward pass that follows so many steps, and a trainer with a loop of its own
gets the `hangdog.resume()` line, in a copy of its package, as in a checkout.
"""

import csv
import hashlib
import importlib
import importlib.util
import json
import os
import random
import shutil
import signal
import sys
import time
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

WORDS = [f"w{number}" for number in range(40)]
TIMES = ("time", "per_sec", "flops")  # These parts of a metric's name show that it depends on the machine.
RESUME = "import hangdog; hangdog.resume({})"
RANKS = int(os.environ.get("WORLD_SIZE", 1))
DEVICE = "cuda" if RANKS > 1 and torch.cuda.is_available() else "cpu"
BACKEND = "nccl" if DEVICE == "cuda" else "gloo"


def arm():
    import psutil

    kind, _, step = os.environ["STRIKE"].partition("@")
    finished = []

    def strike(module, _inputs):
        if len(finished) == int(step) and module.training and not Path("struck").exists():
            Path("struck").touch()
            if kind == "exception":
                raise OSError("a passing fault")
            if kind == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            supervisor = next(each for each in psutil.Process().parents() if "--dir" in each.cmdline())
            for each in (supervisor, psutil.Process()):
                each.terminate()
            time.sleep(1)

    if kind:
        register_optimizer_step_post_hook(lambda *_: finished.append(None))
        torch.nn.modules.module.register_module_forward_pre_hook(strike)


def edited(name, before, line):
    """Import a module from a copy of its package, with one more line before the only one that starts with `before`."""
    if RANKS > 1:
        return importlib.import_module(name)
    package = name.partition(".")[0]
    if not Path("edited").exists():
        shutil.copytree(Path(importlib.util.find_spec(package).origin).parent, Path("edited", package))
        source = (path := Path("edited", *name.split(".")).with_suffix(".py")).read_text()
        assert source.count(f"\n{before}") == 1, f"{name} has changed"
        path.write_text(source.replace(f"\n{before}", f"\n{before[: -len(before.lstrip())]}{line}\n{before}"))
    sys.path.insert(0, os.path.abspath("edited"))
    return importlib.import_module(name)


def sentences(count, seed):
    chance = random.Random(seed)
    return [" ".join(chance.choices(WORDS[: 10 * (1 + seed)], k=chance.randrange(4, 12))) for _ in range(count)]


def digest(weights):
    return hashlib.sha256(b"".join(weights[key].numpy().tobytes() for key in sorted(weights))).hexdigest()[:12]


def untimed(line):
    return {key: value for key, value in line.items() if not any(part in key for part in TIMES)}


def scalars(folder):
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    events = [event for path in Path(folder).rglob("events.*") for event in LegacyEventFileLoader(str(path)).Load()]
    values = [(value.tag, event.step, value) for event in events for value in event.summary.value]
    found = [[tag, step, value.simple_value] for tag, step, value in values if value.HasField("simple_value")]
    return sorted(each for each in found if untimed({each[0]: None}))


def trl():
    import datasets
    import tokenizers
    import transformers
    from safetensors.torch import load_file
    from trl import SFTConfig, SFTTrainer

    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(["[END]", *WORDS])}, "[END]"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="[END]", pad_token="[END]")
    transformers.set_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=41, attention_dropout=0.1, **sizes))
    every = {"eval_strategy": "steps", "eval_steps": 4, "save_steps": 4, "logging_steps": 3, "save_total_limit": 2}
    batches = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "num_train_epochs": 3}
    quiet = {"use_cpu": DEVICE == "cpu", "bf16": False, "disable_tqdm": True, "report_to": "tensorboard"}
    if RANKS > 1:
        quiet |= {"report_to": "none", "ddp_backend": BACKEND}
    config = SFTConfig("out", learning_rate=0.02, metric_for_best_model="loss", **every, **batches, **quiet)
    train, valid = (datasets.Dataset.from_dict({"text": sentences(*each)}) for each in ((64, 0), (8, 1)))
    trainer = SFTTrainer(model, config, train_dataset=train, eval_dataset=valid, processing_class=tokenizer)
    trainer.train()
    if RANKS > 1:
        return None
    best = trainer.state.best_model_checkpoint
    return {
        "weights": digest(model.state_dict()),
        "metrics": [list(map(untimed, trainer.state.log_history)), scalars("out")],
        "best checkpoint": [best, digest(load_file(f"{best}/model.safetensors"))],
    }


def litgpt():
    objects = "model=model, optimizer=optimizer, loader=train_dataloader"
    pretrain = edited("litgpt.pretrain", "    for train_data in train_iterator:", RESUME.format(objects))

    from litgpt import Config
    from litgpt.args import EvalArgs, TrainArgs
    from litgpt.data import DataModule

    class Tokens(DataModule):
        def connect(self, **_):
            pass

        def loader(self, count, **options):
            tokens = torch.randint(40, (count, 9), generator=torch.Generator().manual_seed(count))
            return torch.utils.data.DataLoader(tokens, 4, **options)

        def train_dataloader(self):
            return self.loader(64, shuffle=True)

        def val_dataloader(self):
            return self.loader(8)

    pretrain.save_hyperparameters = lambda *_: None  # It would parse litgpt's own command line.
    if DEVICE == "cpu":
        pretrain.FSDPStrategy = type("DDP", (), {"__new__": lambda *_, **__: "ddp"})  # Its FSDP needs GPUs.
    batches = {"global_batch_size": 8 * RANKS, "micro_batch_size": 4, "max_tokens": 24 * 8 * 8}
    pretrain.setup(
        "tiny",
        Config(name="tiny", block_size=8, vocab_size=40, padding_multiple=8, n_layer=1, n_head=2, n_embd=16),
        Path("out"),
        precision="32-true",
        data=Tokens(),
        train=TrainArgs(save_interval=4, log_interval=1, max_norm=1.0, lr_warmup_steps=2, **batches),
        eval=EvalArgs(interval=4, max_iters=2),
        devices=RANKS,
        logger_name="csv",
    )
    if RANKS > 1:
        return None
    files = sorted(Path("out").rglob("metrics.csv"))
    lines = [untimed(line) for path in files for line in csv.DictReader(path.read_text().splitlines())]
    best = min((line for line in lines if line["val_loss"]), key=lambda line: float(line["val_loss"]))
    name = f"step-{(int(best['step']) + 1) // 2:08d}"
    weights = {each: torch.load(f"out/{each}/lit_model.pth", weights_only=False)["model"] for each in (name, "final")}
    # The throughput monitor adds its counts to some lines.
    kept = [{key: line[key] for key in ("step", "loss", "val_loss", "learning_rate", "epoch")} for line in lines]
    metrics = [list(map(str, files)), kept]
    return {"weights": digest(weights["final"]), "metrics": metrics, "best checkpoint": [name, digest(weights[name])]}


def open_clip():
    from open_clip import add_model_config
    from PIL import Image

    data = Path(f"data-{os.environ.get('RANK', 0)}")  # Each rank writes the same files for itself.
    data.mkdir(exist_ok=True)
    for part, count, seed in (("train", 32, 0), ("valid", 8, 1)):
        captions = {f"{part}-{number}.png": text for number, text in enumerate(sentences(count, seed))}
        for name in captions:
            Image.frombytes("RGB", (24, 24), random.Random(name).randbytes(24 * 24 * 3)).save(data / name)
        rows = [f"{data / name}\t{caption}" for name, caption in captions.items()]
        (data / f"{part}.tsv").write_text("\n".join(["filepath\ttitle", *rows]))
    vision = {"image_size": 16, "patch_size": 8, "layers": 1, "width": 16, "head_width": 8}
    text = {"context_length": 16, "vocab_size": 49408, "layers": 1, "width": 8, "heads": 2}
    (data / "tiny.json").write_text(json.dumps({"embed_dim": 8, "vision_cfg": vision, "text_cfg": text}))
    add_model_config(data / "tiny.json")
    objects = "model=task.trainable_module, optimizer=optimizer, loader=data['train'].dataloader"
    main = edited("open_clip_train.main", "    for epoch in range(train_state.epoch,", RESUME.format(objects)).main
    # Without `--resume latest` it refuses to start again in a folder that exists.
    arguments = (
        f"--model tiny --train-data {data}/train.tsv --val-data {data}/valid.tsv --dataset-type csv --batch-size 4 "
        f"--epochs 3 --lr 0.01 --warmup 2 --workers 0 --precision fp32 --device {DEVICE} --logs out --name run "
        "--resume latest --log-every-n-steps 1"
    )
    if RANKS > 1:
        # It gives DDP `device_ids` on a CPU too, where DDP objects to them and then does without.
        ddp = torch.nn.parallel.DistributedDataParallel
        throw = ddp._log_and_throw
        ddp._log_and_throw = lambda self, kind, text: "device_ids" in text or throw(self, kind, text)
        return main(arguments.split())
    main([*arguments.split(), "--report-to", "tensorboard"])
    folder = Path("out/run/checkpoints")
    lines = list(map(json.loads, (folder / "results.jsonl").read_text().splitlines()))
    best = min(lines, key=lambda line: line["clip_val_loss"])["epoch"]
    weights = {each: digest(torch.load(folder / f"epoch_{each}.pt")["state_dict"]) for each in (best, 3)}
    return {"weights": weights[3], "metrics": [lines, scalars("out")], "best checkpoint": [best, weights[best]]}


def classifier():
    """Return a tiny model, and its data for training and for validation."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 4))
    inputs = torch.randn(64, 8), torch.randn(16, 8)
    return model, *(torch.utils.data.TensorDataset(each, each[:, :4].argmax(1)) for each in inputs)


def ignite():
    import ignite.distributed as idist
    from ignite.engine import Events, create_supervised_evaluator, create_supervised_trainer
    from ignite.handlers import Checkpoint, DiskSaver, EarlyStopping, LRScheduler, TerminateOnNan
    from ignite.metrics import Accuracy, Loss, Precision, RunningAverage

    def training(_local_rank):
        model, *data = classifier()
        model, criterion = idist.auto_model(model), torch.nn.CrossEntropyLoss()
        optimizer = idist.auto_optim(torch.optim.AdamW(model.parameters(), 0.02))
        train, valid = (idist.auto_dataloader(each, batch_size=8, shuffle=True) for each in data)
        trainer = create_supervised_trainer(model, optimizer, criterion, idist.device())
        metrics = {"accuracy": Accuracy(), "loss": Loss(criterion), "precision": Precision(average=True)}
        evaluator = create_supervised_evaluator(model, metrics, idist.device())
        RunningAverage(output_transform=lambda loss: loss).attach(trainer, "loss")
        schedule = LRScheduler(torch.optim.lr_scheduler.StepLR(optimizer, 8))
        saver = Checkpoint({"model": model, "optimizer": optimizer}, DiskSaver("out", require_empty=False), n_saved=2)
        trainer.add_event_handler(Events.ITERATION_STARTED, schedule)
        trainer.add_event_handler(Events.ITERATION_COMPLETED, TerminateOnNan())
        trainer.add_event_handler(Events.EPOCH_STARTED, lambda: train.sampler.set_epoch(trainer.state.epoch))
        trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: print(evaluator.run(valid).metrics))
        trainer.add_event_handler(Events.EPOCH_COMPLETED, saver)
        stopper = EarlyStopping(5, lambda engine: -engine.state.metrics["loss"], trainer)
        evaluator.add_event_handler(Events.COMPLETED, stopper)
        trainer.run(train, max_epochs=3)

    with idist.Parallel(BACKEND) as parallel:
        parallel.run(training)


def torchtnt():
    from torchtnt.framework.auto_unit import AutoUnit
    from torchtnt.framework.callbacks.early_stopping import EarlyStopping
    from torchtnt.framework.callbacks.slow_rank_detector import SlowRankDetector
    from torchtnt.framework.callbacks.time_limit_interrupter import TimeLimitInterrupter
    from torchtnt.framework.fit import fit
    from torchtnt.utils.early_stop_checker import EarlyStopChecker
    from torchtnt.utils.env import init_from_env

    class Unit(AutoUnit):
        def compute_loss(self, state, data):
            outputs = self.module(data[0])
            return torch.nn.functional.cross_entropy(outputs, data[1]), outputs

        def configure_optimizers_and_lr_scheduler(self, module):
            optimizer = torch.optim.AdamW(module.parameters(), 0.02)
            return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1)

        def on_eval_step_end(self, state, data, step, loss, outputs):
            self.val_loss = loss
            print(step, loss.item())

    device = init_from_env(device_type=DEVICE, pg_backend=BACKEND)
    model, *data = classifier()
    unit = Unit(module=model, device=device, strategy="ddp", gradient_accumulation_steps=2, clip_grad_norm=1.0)
    loaders = [torch.utils.data.DataLoader(each, 4, sampler=torch.utils.data.DistributedSampler(each)) for each in data]
    callbacks = [
        EarlyStopping("val_loss", EarlyStopChecker("min", patience=5), interval_freq=2),
        SlowRankDetector(check_every_n_steps=6, device=device),
        TimeLimitInterrupter("01:00:00"),
    ]
    fit(unit, *loaders, max_epochs=3, callbacks=callbacks)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    torch.set_num_threads(1)
    train = globals()[sys.argv[1]]
    if RANKS > 1:
        train()
    else:
        arm()
        Path("produced.json").write_text(json.dumps(train()))
