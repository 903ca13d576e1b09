"""Samples the weights of each optimizer now and then, to show if they are finite and if replicas are still equal.

Ranks must sample after the same steps, and may not talk. So each takes the steps that are multiples of a power of two,
which it chooses by its own pace: two ranks that choose differently still share every multiple of the larger.
"""

from __future__ import annotations

import _weakref
import sys
import time

from . import hooks, line_counts, look, page, progress, rank_calls, server, uncompiled, weight_reader, wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

WEIGHTS_ON_CPU, WEIGHTS_ON_GPU = 8, 4  # A GPU's take turns, so with more it would be long before one came again.
CPU_PAUSE_S, GPU_PAUSE_S = 1.0, 3.0
EARLY_STEPS, SAMPLES_PER_DOUBLING = 32, 8  # Replicas on the CPU are sampled more often while the job is young.
SAMPLES_KEPT = 24
MOST_OPTIMIZERS, OPTIMIZERS_KEPT = 32, 4
NEVER = INFINITY = float("inf")
AVERAGING_HOOKS = ("default_hooks", "powerSGD_hook", "mixed_precision_hooks")  # Others may keep gradients local.


class _Watched:
    """One optimizer, of which it holds neither the object nor a tensor."""

    def __init__(self) -> None:
        self.reference: Any = None
        self.steps = 0
        self.due = NEVER
        self.places: list[tuple[int, int]] = []  # of the sampled weights: the group, and the index in it
        self.wrappers: list[Any] = []  # weak references to the DDP modules that hold them
        self.largest = 0  # elements in one of them
        self.seen_finite: set[int] = set()
        self.timed = (0, time.monotonic())
        self.facts: dict[str, Any] = {}  # the fields of the model's `Weights`


_wrappers: list[Any] = []
_by_id: dict[int, _Watched] = {}
_met: list[_Watched] = []
_unwatched = _Watched()
_gpu = weight_reader.GpuReader()
_copying: list[tuple[_Watched, dict[str, Any], int]] = []  # the sample that awaits a copy, and which weight that is of


def install() -> None:
    def watch_wrappers(module: Any) -> None:
        hooks.observe(module.DistributedDataParallel, "_passing_sync_batchnorm_handle", _wrapped)  # ends `__init__`

    hooks.after_import("torch.nn.parallel.distributed", watch_wrappers)
    hooks.after_import("torch.optim.optimizer", lambda module: module.register_optimizer_step_post_hook(_after_step))
    server.handlers["runs"] = lambda _: {"runs": line_counts.of_threads(look.frames().values())}
    uncompiled.install()
    progress.never_compile(_after_step.__code__)


def forget() -> None:
    """In a forked child, drop what is the parent's. Its pinned memory is not even mapped here."""
    for each in (_wrappers, _by_id, _met, _copying):
        each.clear()
    rank_calls.forget()


def note_at_exit() -> None:
    if _copying:
        _take_copy()
    if _met or rank_calls.backwards or rank_calls.reduces:
        _publish()


def _wrapped(wrapper: Any, *_: object) -> None:
    _wrappers[:] = [*(each for each in _wrappers if each() is not None), _weakref.ref(wrapper)]


def _after_step(optimizer: Any, args: object, kwargs: object) -> None:
    watched = _by_id.get(id(optimizer)) or uncompiled.quietly(_meet, optimizer) or _unwatched
    watched.steps += 1
    for wrapper in watched.wrappers:
        if not getattr(wrapper(), "require_forward_param_sync", True):
            watched.facts["is_local"] = True  # The last forward pass was under `no_sync`, as in local SGD.
    if _copying:
        uncompiled.quietly(_take_copy)
    if watched.steps >= watched.due or (rank_calls.bad_loss and watched.places):
        uncompiled.quietly(_sample, watched, optimizer)


def _meet(optimizer: Any) -> _Watched:
    """Begin to watch an optimizer, unless the job makes very many, as for each weight or each inner loop."""
    key = id(optimizer)
    watched = _by_id[key] = _Watched()
    watched.reference = _weakref.ref(optimizer, lambda _, forget=_by_id.pop: forget(key, None))  # type: ignore[misc]
    if len(_met) < MOST_OPTIMIZERS and len([each for each in _met if each.reference()]) < OPTIMIZERS_KEPT:
        _met.append(watched)
        _describe(watched, optimizer)
        watched.due = 1 if watched.places else NEVER
        rank_calls.note_stack("steps", sys._getframe())
    return watched


def _describe(watched: _Watched, optimizer: Any) -> None:
    """Choose a few weights from the first to the last, and find the ranks that hold replicas or shards of them."""
    groups = enumerate(optimizer.param_groups)
    weights = {(group, index): each for group, own in groups for index, each in enumerate(own["params"])}
    weights = {place: each for place, each in weights.items() if getattr(each, "requires_grad", False)}
    # A weight without a gradient may never have been initialised.
    weights = {place: each for place, each in weights.items() if each.is_leaf and each.grad is not None} or weights
    names, wrappers = _replicated({id(each) for each in weights.values()})
    places = [place for place, each in weights.items() if not names or id(each) in names]
    if not places:
        return
    first = weights[places[0]]
    count = min(len(places), WEIGHTS_ON_GPU if first.is_cuda else WEIGHTS_ON_CPU)
    watched.places = [places[turn * (len(places) - 1) // max(count - 1, 1)] for turn in range(count)]
    named = [names.get(id(weights[place]), 'param_groups[{}]["params"][{}]'.format(*place)) for place in watched.places]
    facts = watched.facts
    facts.update(names=named, serial=len([each for each in _met if each.facts.get("names") == named]), samples=[])
    facts["sampled"] = time.time(), time.time()
    if wrappers:
        hooked = (str(getattr(hook, "__module__", "")) for each in wrappers for hook, _ in each._comm_hooks)
        facts["is_local"] = not all(module.endswith(AVERAGING_HOOKS) for module in hooked)
        facts["replicas"] = list(sys.modules["torch"].distributed.get_process_group_ranks(wrappers[0].process_group))
        # A compiled wrapper does not set this flag.
        compiles = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {}).get("frames")
        facts["is_bypassed"] = not compiles and not any(getattr(each, "_lazy_init_ran", True) for each in wrappers)
        watched.largest = max(weights[place].numel() for place in watched.places)
        watched.wrappers = [_weakref.ref(each) for each in wrappers]
    elif hasattr(first, "device_mesh") and _uses_fsdp2():
        facts["shards"] = sorted(first.device_mesh.mesh.flatten().tolist())


def _replicated(wanted: set[int]) -> tuple[dict[int, str], list[Any]]:
    """Return the names, by id, of those weights that DDP keeps equal within one group, and the wrappers that do."""
    names: dict[int, str] = {}
    found: list[Any] = []
    for wrapper in [each for reference in _wrappers if (each := reference()) is not None]:
        reduced = wanted.intersection(map(id, wrapper._module_parameters))  # Those that it ignores are not listed.
        if reduced and wrapper.process_group is (found or [wrapper])[0].process_group:
            found.append(wrapper)
            names.update(
                {id(each): str(name) for name, each in wrapper.module.named_parameters() if id(each) in reduced}
            )
    return names, found


def _uses_fsdp2() -> bool:
    states = getattr(sys.modules.get("torch.distributed._composable_state"), "_module_state_mapping", {})
    return any(hasattr(module, "set_requires_gradient_sync") for module in states)


def _sample(watched: _Watched, optimizer: Any) -> None:
    places, watched.places, watched.due = watched.places, [], NEVER  # A failure is not repeated at every step.
    groups = optimizer.param_groups
    tensors = [hooks.attempt(_weight_at, groups, *place) for place in places]  # The job may have changed its groups.
    on_gpu = [turn for turn, each in enumerate(tensors) if each is not None and each.is_cuda]
    rates = [groups[group].get("lr") for group in sorted({group for group, _ in places}) if group < len(groups)]
    sample = {
        "number": watched.steps,
        "step": page.counters[wire.STEPS],
        "backwards": rank_calls.backwards,
        "batches": _batches_taken(),
        "rate": sum(map(float, rates)) if all(isinstance(each, (int, float)) for each in rates) else None,
    }
    may_read = not uncompiled.is_tracing()
    if may_read and on_gpu:
        # A hash, since the steps are all multiples of one number. Every rank comes to the same weight.
        turn = on_gpu[watched.steps * 0x9E3779B1 // 2**16 % 2**16 * len(on_gpu) // 2**16]
        if _gpu.begin(tensors[turn]):
            _copying.append((watched, sample, turn))
    elif may_read:
        read = {turn: weight_reader.magnitude(each) for turn, each in enumerate(tensors) if each is not None}
        _record(watched, sample, read)
    watched.places, stride = places, _stride(watched, bool(on_gpu))
    watched.due = (watched.steps // stride + 1) * stride


def _weight_at(groups: Any, group: int, index: int) -> Any:
    return weight_reader.readable(groups[group]["params"][index])


def _batches_taken() -> int | None:
    """Return how many batches the loader that feeds the training has given, or None if there is no such loader."""
    counters = page.counters
    for slot in (each["slot"] for each in page.notes.get("loaders", ())):
        served, steps = counters[slot + wire.SERVED], counters[wire.STEPS] - counters[slot + wire.FIRST_STEP]
        if counters[slot + wire.STATE] == wire.ACTIVE and wire.trains(steps, served):
            return int(counters[slot + wire.TOTAL_BEFORE] + served)
    return None


def _stride(watched: _Watched, on_gpu: bool) -> int:
    """Return the power of two whose multiples are to be sampled from now on."""
    (steps, then), watched.timed = watched.timed, (watched.steps, time.monotonic())
    step_s = max(watched.timed[1] - then, 1e-6) / (watched.steps - steps)
    most = watched.steps
    if not on_gpu and watched.facts.get("non_finite", {}).get("samples") == 1:
        most = 1
    elif not on_gpu and watched.wrappers:
        most = 1 if watched.steps < EARLY_STEPS else watched.steps // SAMPLES_PER_DOUBLING
    wanted = int((GPU_PAUSE_S if on_gpu else CPU_PAUSE_S) / step_s)
    return 1 << min(wanted.bit_length(), most.bit_length() - 1)


def _take_copy() -> None:
    watched, sample, turn = pending = _copying.pop()
    if (value := _gpu.result()) is None:
        _copying.append(pending)
    else:
        _record(watched, sample, {turn: value})


def _record(watched: _Watched, sample: dict[str, Any], read: dict[int, float]) -> None:
    facts, samples = watched.facts, watched.facts["samples"]
    finite = {turn: value for turn, value in read.items() if value < INFINITY}
    # A weight that has always held infinities is a mask.
    bad = [
        turn for turn, value in read.items() if turn not in finite and (value != value or turn in watched.seen_finite)
    ]
    watched.seen_finite.update(finite)
    facts["sampled"] = facts["sampled"][0], time.time()
    if facts.get("is_bypassed") and rank_calls.largest_reduce >= watched.largest:
        facts["is_local"] = True  # The job averages its weights or gradients by itself.
    loss, rank_calls.bad_loss = rank_calls.bad_loss, None
    if bad:
        last_finite = samples[-1]["step"] if samples else None
        first = {"step": sample["step"], "last_finite": last_finite, "names": [facts["names"][turn] for turn in bad]}
        record = facts.setdefault("non_finite", {**first, "samples": 0, "loss": loss})
        record["samples"] += 1
    elif finite:
        facts.pop("non_finite", None)
        sample["magnitudes"] = [finite.get(turn) for turn in range(len(facts["names"]))]
        samples.append(sample)
        if len(samples) > (SAMPLES_KEPT if "replicas" in facts or "shards" in facts else 1):
            samples.remove(min(samples[:-1], key=lambda each: _worth(each["number"], sample["number"])))
    _publish()


def _worth(number: int, latest: int) -> float:
    """Return how much a sample is worth keeping: more if it is recent, or if other ranks will have kept it too."""
    return INFINITY if number == 1 else (number & -number) / (latest - number)


def _publish() -> None:
    kept = [{**each.facts, "steps": each.steps} for each in _met if each.facts][-OPTIMIZERS_KEPT:]
    calls = {"code": rank_calls.code, "sites": rank_calls.sites, "reduces": rank_calls.reduces}
    page.note(trained={"weights": kept, **calls})
