"""Rewrites a case that was written for Gloo as its author would for GPUs. Every line keeps its number."""

import ast
import dataclasses
import re
import sys

from tests.support import standin_gpu

PREFIX = "standin-"
_ONE_STREAM = "its side thread's collective queues behind the training's, so on GPUs the job does hang"
NOT_FOR_NCCL = {
    "healthy-autograd-hook-in-thread-sends-gradient": _ONE_STREAM,
    "healthy-future-chain-issues-the-missing-collective": _ONE_STREAM,
    "healthy-log-handler-reduces-metrics": _ONE_STREAM,
    "healthy-thread-formats-a-synced-meter": _ONE_STREAM,
    "healthy-thread-gathers-sharded-tensor": _ONE_STREAM,
    "healthy-thread-runs-critics-backward": _ONE_STREAM,
    "new-group-skipped-by-non-member": "nccl2 meets in new_group, so the job hangs before its planted fault",
    "pipeline-isend-irecv-tags-drift": "NCCL ignores tags",
    "ring-send-before-recv": "NCCL's buffer holds its small sends; ring-sends-first has large ones",
}

_CURRENT = "torch.cuda.current_device()"
_SETTINGS = {
    'init_process_group("gloo"': 'init_process_group("nccl"',
    'backend": "gloo"': 'backend": "nccl"',
    'ddp_backend="gloo"': 'ddp_backend="nccl"',
    'accelerator="cpu"': 'accelerator="gpu"',
    "cpu=True": "cpu=False",
    'init_device_mesh("cpu"': 'init_device_mesh("cuda"',
    'torch.device("cpu")': f'torch.device("cuda", {_CURRENT})',
}
# NCCL aborts at a time-out, so the group on which a job expects one stays Gloo's.
_GLOO_GROUP = {"new_group(": 'new_group(backend="gloo", '}
# What the general rules get wrong. They are applied last.
_BY_HAND = {
    "healthy-all-reduce-has-its-own-deadline": _GLOO_GROUP,
    "healthy-async-work-wait-has-own-deadline": _GLOO_GROUP,
    "healthy-group-deadline-shortened-after-warm-up": _GLOO_GROUP,
    "healthy-late-rendezvous": {'(8, 16, device="cuda")': "(8, 16)"},
    "healthy-watchdog-exits-and-torchrun-restarts": {".cuda()": "", ', device="cuda"': ""},
    "accelerate-length-filter-after-sharding": {
        '(20, device="cuda")': "(20)",
        "in loader:": "in map(torch.Tensor.cuda, loader):",
    },
    "dataset-retry-spins-one-rank": {"- x)": "- x.cuda())"},
    "iterable-shards-uneven": {"- x)": "- x.cuda())"},
    "iter-runner-eval-loader-stuck": {"module(images)": "module(images.cuda())"},
    "iter-runner-eval-exception": {"module(self.dataset.images)": "module(self.dataset.images.cuda())"},
    "train-loop-in-thread": {"model = ": "torch.cuda.set_device(dist.get_rank()); model = "},
    "mmengine-hook-waits-on-retrying-sidecar": {"Regressor())": f"Regressor().cuda(), device_ids=[{_CURRENT}])"},
}
_FACTORY = re.compile(r"torch\.(arange|empty|eye|full|ones|rand|randint|randn|tensor|zeros)")
_LAYER = re.compile(r"(torch\.)?nn\.(GRU|Linear|Sequential)")
_MOVES_ITS_OWN = re.compile(r"import.*(lightning|Trainer)|from mmengine")


def can_port(case):
    """Return whether a case has ranks, and can run under NCCL on the stand-in."""
    has_ranks = case.ranks > 1 or re.search(r"init_process_group|strategy=", case.source)
    needs_more = "launcher" in case.truth or "offline" in case.truth or "8192, 8192" in case.source
    return bool(has_ranks) and not needs_more and case.name not in NOT_FOR_NCCL


def ported(case):
    """Return the case with NCCL as its backend and its tensors on the rank's GPU, under the name of its recording."""
    source = case.source
    if "cuda" not in source:
        source = _inserted(_replaced(source, _SETTINGS), moves_tensors=not _MOVES_ITS_OWN.search(source))
        source = _replaced(source, _BY_HAND.get(case.name, {}))
    elif "set_device" not in source:  # Its ranks shared the one GPU that there was.
        source = _inserted(source, moves_tensors=False)
    return dataclasses.replace(case, name=PREFIX + case.name, source=source)


def environment(case, folder, python=sys.executable):
    """Return the variables for a ported case. Its threads spin while they wait for a GPU, as on hardware."""
    gpus, queue = max(case.ranks, 2), case.truth.get("launch_queue")
    return standin_gpu.environment(folder, python, gpus=gpus, spin=True, queue=queue)


def _replaced(source, replacements):
    for old, new in replacements.items():
        source = source.replace(old, new)
    return source


def _inserted(source, moves_tensors):
    """Return the source with each rank's GPU chosen, and perhaps with its tensors and modules put there."""
    tree, lines = ast.parse(source), source.split("\n")
    insertions = list(_choices_of_gpu(tree))
    if moves_tensors:
        classes = (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
        insertions += _moves(tree, {each.name for each in classes if "nn.Module" in map(ast.unparse, each.bases)})
    for node, offset, text in sorted(insertions, key=lambda each: -(each[0].end_col_offset + each[1])):
        line, column = lines[node.end_lineno - 1], node.end_col_offset + offset
        lines[node.end_lineno - 1] = line[:column] + text + line[column:]
    return "\n".join(lines)


def _choices_of_gpu(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "dist.init_process_group":
            yield node, 0, "; torch.cuda.set_device(dist.get_rank())"


def _moves(node, own_modules, in_module=False):
    """Yield (node, offset from its end, text) for what puts tensors and modules on the GPU. Datasets stay behind."""
    if isinstance(node, ast.ClassDef):
        if "Dataset" in node.name + "".join(map(ast.unparse, node.bases)):
            return
        in_module = node.name in own_modules
    elif isinstance(node, ast.Call):
        name = ast.unparse(node.func)
        is_module = not in_module and (name in own_modules or bool(_LAYER.fullmatch(name)))
        if is_module or any(each.arg == "generator" for each in node.keywords):
            yield node, 0, ".cuda()"
            in_module |= is_module
        elif _FACTORY.fullmatch(name):
            yield node, -1, ', device="cuda"'
        elif name.endswith("DistributedDataParallel"):
            yield node, -1, f", device_ids=[{_CURRENT}]"
    for child in ast.iter_child_nodes(node):
        yield from _moves(child, own_modules, in_module)
