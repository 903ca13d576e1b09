"""Two ranks train in many ways, one after another, and each rank stores what the probe noted of each way."""

import contextlib
import copy
import gc
import marshal
import math
import sys
import weakref
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, post_localSGD_hook
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

STEPS = 20


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))


def replicated(optimizer=torch.optim.SGD):
    model = DistributedDataParallel(network())
    return model, optimizer(model.parameters(), lr=0.05)


def update(model, optimizer, scale=1.0):
    optimizer.zero_grad()
    (model(torch.randn(4, 4)).square().mean() * scale).backward()
    optimizer.step()


def train(model, optimizer):
    for _ in range(STEPS):
        update(model, optimizer)


def sound_accumulation():
    model, optimizer = replicated()
    for _ in range(STEPS):
        for _ in range(1 + RANK):
            with model.no_sync():
                model(torch.randn(4, 4)).sum().backward()
        update(model, optimizer)


def sound_local_sgd():
    model, optimizer = replicated()
    with model.no_sync():
        train(model, optimizer)


def sound_post_local_sgd():
    model, optimizer = replicated()
    model.register_comm_hook(
        post_localSGD_hook.PostLocalSGDState(None, dist.new_subgroups(1)[0], 2), post_localSGD_hook.post_localSGD_hook
    )
    train(model, optimizer)


def sound_averaging_of_the_bare_modules():
    model, optimizer = replicated()
    for step in range(STEPS):
        update(model.module, optimizer)
        for weight in model.parameters() if step % 4 == 3 else ():
            dist.all_reduce(weight.data)
            weight.data /= 2


def sound_zero():
    model = DistributedDataParallel(network())
    train(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01))


def sound_head_for_each_rank():
    model = nn.Sequential(DistributedDataParallel(network()), nn.Linear(4, 2 + RANK))
    groups = [{"params": model[0].parameters()}, {"params": model[1].parameters(), "lr": 0.01 * (1 + RANK)}]
    train(model, torch.optim.SGD(groups, lr=0.05))


def sound_probe_on_rank_0():
    (model, optimizer), probe = replicated(), network()
    own = torch.optim.SGD(probe.parameters())
    for _ in range(STEPS):
        update(model, optimizer)
        if RANK == 0:
            update(probe, own)


def sound_gan():
    (generator, first), (critic, second) = replicated(), replicated(torch.optim.Adam)
    for step in range(STEPS):
        update(critic, second)
        if step % 2:
            update(lambda noise: critic(generator(noise)), first)


def sound_average_swapped_in_on_rank_0():
    model, optimizer = replicated()
    average = network().state_dict()
    for _ in range(STEPS):
        update(model, optimizer)
        if RANK == 0:
            kept = copy.deepcopy(model.module.state_dict())
            model.module.load_state_dict(average)
            model.module.load_state_dict(kept)


def sound_shards():
    model = fully_shard(network())
    train(model, torch.optim.SGD(model.parameters(), lr=0.05))


def sound_mask_among_the_weights():
    model = network()
    model.mask = nn.Parameter(torch.tensor([0, 0, 0, -math.inf]))
    train(lambda inputs: (model(inputs) + model.mask).softmax(1), torch.optim.SGD(model.parameters()))


def sound_return_to_a_checkpoint():
    model, optimizer = replicated()
    kept = copy.deepcopy(model.state_dict())
    update(model, optimizer, math.nan)
    model.load_state_dict(kept)
    train(model, optimizer)


def sound_same_collective_from_other_lines():
    for step in range(STEPS):
        for layer in range(2):
            if (step < 4 and layer) or (step >= 4 and (layer + RANK) % 2):
                dist.all_reduce(torch.ones(1))
            else:
                dist.all_reduce(torch.zeros(1))


def sound_compiled():
    """Our hooks must not be compiled, whatever graph breaks there are around them."""
    model, optimizer = replicated()
    graphs = []
    step = torch.compile(update, backend=lambda graph, _: graphs.append(graph.print_readable(False)) or graph)
    for _ in range(3):
        step(model, optimizer)
    assert graphs and not [each for each in graphs if "_hangdog" in each]


def sound_nothing_kept_alive():
    model, optimizer = replicated()
    state = torch.get_rng_state()
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    assert torch.equal(state, torch.get_rng_state()) and not any(map(weakref.getweakrefs, model.parameters()))
    references = [weakref.ref(each) for each in (model, optimizer, *model.parameters())]
    del model, optimizer
    gc.collect()
    assert not any(each() is not None for each in references)


def faulty_load():
    model, optimizer = replicated()
    model.register_comm_hook(None, default_hooks.allreduce_hook)
    if RANK == 0:  # faulty_load
        model.module.load_state_dict(network().state_dict())
    train(model, optimizer)


def faulty_rate_of_shards():
    model = fully_shard(network())
    train(model, torch.optim.SGD(model.parameters(), lr=0.05 * (1 + RANK)))


def faulty_last_step():
    model, optimizer = replicated()
    for step in range(STEPS):
        model(torch.randn(4, 4)).sum().backward()
        if RANK == 0 or step < STEPS - 1:
            optimizer.step()


def faulty_batches():
    model, optimizer = replicated()
    loader = DataLoader([torch.full((4,), math.nan if row == 5 + 9 * RANK else 1.0) for row in range(STEPS)])
    for batch in loader:
        loss = model(batch).square().mean()
        if loss.isnan():  # faulty_batches
            continue
        loss.backward()
        optimizer.step()


def faulty_pairs():
    for step in range(STEPS):
        with contextlib.suppress(ZeroDivisionError):
            dist.all_reduce(torch.tensor(1 / (step - 5 - 4 * RANK)))  # faulty_pairs
        dist.all_reduce(torch.tensor(1.0))


def faulty_loss():
    model, optimizer = replicated()
    for step in range(1, 41):
        update(model, optimizer, math.nan if (step, RANK) == (35, 1) else 1.0)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    RANK = dist.get_rank()
    torch.manual_seed(RANK)
    page, weights = sys.modules["_hangdog.probe.page"], sys.modules["_hangdog.probe.weights"]
    for name, design in [each for each in globals().items() if each[0].startswith(("sound_", "faulty_"))]:
        weights.forget()
        before = page.counters[weights.wire.STEPS]
        design()
        weights.note_at_exit()
        noted = page.notes.pop("trained", {}), before, page.counters[weights.wire.STEPS], page.notes.get("failures")
        Path(f"{name}-{RANK}").write_bytes(marshal.dumps(noted))
    dist.destroy_process_group()
