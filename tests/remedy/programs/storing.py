"""A loop whose state is written in small parts, with frozen, quantised, unequal or diverged tensors, or a slow disk."""

import os
import signal
import sys
import time
import zlib
from decimal import Decimal
from pathlib import Path

import torch
from resuming import enter, waiting_for_a_killed_peer
from torch import nn
from torch.utils.data import DataLoader
from training import hang

import hangdog

STEPS, WIDTH = 6, 64


def ours(name):
    return sys.modules[f"_hangdog.remedy.state.{name}"]


class Halves(torch.Tensor):
    """A wrapper subclass, as torchao's are: its data pointer is null, and its numbers are in another tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, codes, factor):
        made = torch.Tensor._make_wrapper_subclass(cls, codes.shape)
        made.codes, made.factor = codes, factor
        return made

    def __tensor_flatten__(self):
        return ["codes"], self.factor

    @classmethod
    def __tensor_unflatten__(cls, tensors, factor, _size, _stride):
        return cls(tensors["codes"], factor)

    @classmethod
    def __torch_dispatch__(cls, function, _types, args, kwargs=None):
        if function is torch.ops.aten.detach.default:
            return cls(args[0].codes, args[0].factor)
        return function(*(a.codes.float() * float(a.factor) if isinstance(a, cls) else a for a in args), **kwargs or {})


torch.serialization.add_safe_globals([Halves])


class HalfMomentum(torch.optim.Optimizer):
    def __init__(self, weights, factor):
        super().__init__(weights, {})
        self.factor = factor

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            state = self.state[weight].setdefault("momentum", Halves(torch.zeros_like(weight).half(), self.factor))
            state.codes.lerp_(weight.grad.half(), 0.1)
            weight.sub_(state * 0.1)


class OwnStateDict(torch.optim.AdamW):
    def state_dict(self):
        return super().state_dict()


def base_of(kind):
    """A frozen first layer."""
    base = nn.Linear(WIDTH, WIDTH, bias=False).requires_grad_(False)
    if kind == "wrapper":
        base.weight = nn.Parameter(Halves(base.weight.half(), 2), requires_grad=False)
        base.register_buffer("table", Halves(torch.rand(4).half(), 2))
    elif kind == "torchao nf4":
        from torchao.quantization import to_nf4

        base.weight = nn.Parameter(to_nf4(base.weight.data.bfloat16(), 16, 16), requires_grad=False)
        base.forward = lambda batch: nn.functional.linear(batch, base.weight.get_original_weight().float())
    elif kind == "bitsandbytes nf4":
        from bitsandbytes.nn import Linear4bit

        base = Linear4bit(WIDTH, WIDTH, bias=False, quant_type="nf4", quant_storage=torch.bfloat16).to("cpu")
    elif kind == "bitsandbytes int8":
        from bitsandbytes.nn import Linear8bitLt

        base = Linear8bitLt(WIDTH, WIDTH, bias=False, has_fp16_weights=False).requires_grad_(False).to("cpu")
    return base


def optimizer_of(kind, weights):
    if kind.startswith("torchao"):
        import torchao.optim

        torch.compile = lambda function, **_: function
        return getattr(torchao.optim, kind.split()[1])(weights)
    if kind == "bitsandbytes":
        from bitsandbytes.optim import AdamW8bit

        return AdamW8bit(weights)
    if kind.startswith("wrapper"):
        return HalfMomentum(weights, 1 if kind == "wrapper" else Decimal(1))
    return (OwnStateDict if kind == "own state dict" else torch.optim.AdamW)(weights)


def watch_writes(rank, write_s=0.0, fsync_s=0.0, dies=False):
    """Log each shard that this rank begins. If it `dies`, it does so within the first, which the others wait for."""
    shards, stock_write, stock_fsync = ours("store.shards"), ours("store.shards").write, os.fsync

    def write(path, items, durable=True):
        if ".shard" not in path.name:
            stock_write(path, items, durable)
            return
        with open("writes.log", "a") as log:
            print(rank, path.name.partition(".")[0], file=log)
        if dies and ours("store.files").claim(Path("died")):
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(write_s)
        os.fsync = lambda fd: (time.sleep(fsync_s), stock_fsync(fd))
        stock_write(path, items, durable)
        os.fsync = stock_fsync

    shards.write = write


def train(attempt, rank=0, world=1, stuck=None, base_seed=0, base="plain", optimizer="adam", **options):
    """`stuck` is the step before which the last rank hangs, or is killed, after putting `poison` into a tensor."""
    enter(attempt, rank, world, options)
    if "_hangdog.remedy.state.entry" in sys.modules:
        ours("save.parts").PART_BYTES = options.get("part_bytes", 32 << 10)
        ours("save.frozen").LEAST_BYTES = 1
        ours("store.files").BEAT_S, ours("store.sharing").TAKE_OVER_S = 0.1, 2.0
        watch_writes(rank, **options.get("disk", {}))
    os.environ["HANGDOG_ALLOW_INEXACT"] = options.get("allow_inexact", "")
    torch.manual_seed(base_seed)
    frozen = base_of(base)
    torch.manual_seed(0)
    plain = nn.Sequential(frozen, *(nn.Linear(WIDTH, WIDTH) for _ in range(3)))
    if options.get("shards"):  # so that each rank's piece is large enough to be quantised
        plain.append(nn.Linear(WIDTH, 4 * WIDTH))
    if options.get("float8"):
        from torchao import float8

        config = float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
        float8.convert_to_float8_training(plain, config=config, module_filter_fn=lambda _, name: name != "0")
    plain.register_buffer("mask", torch.full((WIDTH, WIDTH), -torch.inf).triu(1))
    model = plain
    if options.get("shards"):
        from torch.distributed.fsdp import fully_shard

        fully_shard(plain, mesh=torch.distributed.device_mesh.init_device_mesh("cpu", (world,)))
    elif world > 1:  # With this option DDP keeps its buckets, and so the order of its sums.
        model = nn.parallel.DistributedDataParallel(plain, find_unused_parameters=True)
    optimizer = optimizer_of(optimizer, [each for each in plain.parameters() if each.requires_grad])
    average = nn.Linear(WIDTH, WIDTH, bias=False).requires_grad_(False)
    average.register_buffer("count", torch.zeros(()))
    loader = DataLoader(torch.randn(16 * STEPS, WIDTH), 16)
    objects = {"model": model, "optimizer": optimizer, "loader": loader, "average": average}
    first = hangdog.resume(**objects) if options.get("hands_over", True) else 0
    with waiting_for_a_killed_peer(rank):
        for step, batch in zip(range(first, STEPS), loader, strict=True):
            if step == stuck and rank == world - 1:
                fail(rank, plain, optimizer, average, **options.get("fault", {}))
            model(batch + rank).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            average.count += 1
            average.weight.data.add_(1)
            if "unequal_at" in options:
                average.weight.data[options["unequal_at"], 0] += rank
            if options.get("drifts"):
                optimizer.state[plain[1].weight]["exp_avg"].add_(rank)
            if step == options.get("diverges_at"):
                plain[2].weight.data[30, 1] = torch.nan
    with torch.no_grad():
        tables = [(each * 1).tolist() for each in frozen.buffers()]
        outputs = plain(torch.ones(16, WIDTH)).tolist(), average.weight.tolist(), tables
    end = {"end": zlib.crc32(repr(outputs).encode()), "output": outputs[0][0]}
    return {"first": first, "averaged": int(average.count), **end}


def fail(rank, model, optimizer, average, kill=False, poison=None, value="nan"):
    if poison:
        weight = model[2].weight
        tensors = {"weight": weight, "buffer": model.mask, "average": average.weight}
        tensor = tensors[poison] if poison in tensors else optimizer.state[weight][poison]
        getattr(tensor, "codes", tensor).data[30, 1] = float(value)  # No sample has this number.
    if kill:
        Path(f"stuck-{rank}").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    hang(rank)
