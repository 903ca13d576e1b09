"""Runs as a script in the job's own Python, which need not have hangdog, and tries out its torch.

It imports torch once and forks each trial, so that one that hangs or crashes leaves the others alone. It prints a
JSON line as each trial changes state. It keeps no time itself: the parent ends the whole process group.
"""

from __future__ import annotations

import contextlib
import importlib
import inspect
import itertools
import json
import os
import re
import runpy
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable
from typing import Any

BATCHES = 8
SAMPLE_FLOATS = 1 << 16
COPY_FLOATS = 1 << 20
PACKAGES = (
    "torch numpy triton torchdata transformers datasets accelerate lightning pytorch-lightning deepspeed megatron-core "
    "mmengine ray jax mpi4py"
)


def tell(trial: str, state: str, text: str = "", items: list[str] | None = None) -> None:
    line = json.dumps({"trial": trial, "state": state, "text": text[:600], "items": items or []}, ensure_ascii=False)
    os.write(REPORT, f"\n{line}\n".encode(errors="replace"))


def describe(error: BaseException) -> str:
    lines = str(error).strip().splitlines() or [""]
    # A loader's error quotes the worker's traceback, and NCCL's ends on its cause.
    return f"{type(error).__name__}: {lines[-1] if 'Traceback' in str(error) or 'NCCL' in lines[0] else lines[0]}"


def fork(work: Callable[..., int | None], *args: object) -> int:
    pid = os.fork()
    if pid:
        return pid
    status = 255
    try:
        status = work(*args) or 0
    finally:
        os._exit(status)


def attempt(trial: str, work: Callable[..., None], *args: object) -> None:
    try:
        work(trial, *args)
    except Exception as error:
        tell(trial, "failed", describe(error))


def run_all(*trials: tuple[Any, ...]) -> None:
    """Run each test, given as (name, function, *arguments), in a forked process, and wait for all of them."""
    running = {fork(attempt, *trial): trial[0] for trial in trials}
    while running:
        pid, status = os.wait()
        name = running.pop(pid, None)
        if name and os.WIFSIGNALED(status):
            tell(name, "failed", f"killed by {signal.Signals(os.WTERMSIG(status)).name}")


def loader(trial: str) -> None:
    # Workers bind a socket in there, and our longer path must not be what takes it past the limit.
    os.chdir(SCRATCH)
    tempfile.tempdir = "/proc/self/cwd"
    data = torch.arange(BATCHES * 2.0)[:, None].expand(-1, SAMPLE_FLOATS)
    tell(trial, "trying", "a round trip through 2 workers")
    batches = list(torch.utils.data.DataLoader(data, batch_size=2, num_workers=2, multiprocessing_context="fork"))
    if not torch.equal(torch.cat(batches), data):
        raise ValueError("the batches came back changed")
    tell(trial, "passed", f"{BATCHES} batches came back from 2 workers.")


def all_reduce(trial: str, backend: str, size: int) -> None:
    if not torch.distributed.is_available() or not getattr(torch.distributed, f"is_{backend}_available")():
        return tell(trial, "skipped", f"This torch was built without {backend}.")
    tell(trial, "preparing", f"setting up {backend}")
    return run_all(*((trial, one_rank, backend, rank, size) for rank in range(size)))


def one_rank(trial: str, backend: str, rank: int, size: int) -> None:
    dist, device, options = torch.distributed, torch.device("cpu"), {}
    if backend == "nccl":
        device = torch.device("cuda", rank)
        torch.cuda.set_device(device)
        if "device_id" in inspect.signature(dist.init_process_group).parameters:
            options["device_id"] = device  # makes the communicator now, which on many GPUs is slow and no fault
    values = torch.full((SAMPLE_FLOATS,), rank + 1.0, device=device)
    store = dist.FileStore(os.path.join(SCRATCH, backend), size)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, **options)
    if rank == 0:
        tell(trial, "trying", f"an all-reduce with world size {size}")
    dist.all_reduce(values)
    if not bool((values.cpu() == size * (size + 1) / 2).all()):
        raise ValueError(f"rank {rank} got the wrong sum")
    if rank == 0:
        attempt(f"{trial}-recorder", read_recorder)
    store.set(f"done{rank}", "")
    store.wait([f"done{other}" for other in range(size)])  # a rank that left early would fail the others
    if rank == 0:
        tell(trial, "passed", f"An all-reduce with world size {size} gave the right sum.")


def read_recorder(trial: str) -> None:
    """Send the Flight Recorder's contents after the test all-reduce to the parent process, under the name `trial`."""
    recorders = runpy.run_path(os.path.join(os.path.dirname(os.path.realpath(__file__)), "../probe/recorders.py"))
    told = recorders["describe"](dump=True)
    dumps = told["recorders"].items()
    told["recorders"] = {name: {"hex": dump.hex()} if isinstance(dump, bytes) else dump for name, dump in dumps}
    tell(trial, "passed", items=[json.dumps(told)])


def peer_copies(trial: str, count: int) -> None:
    tell(trial, "preparing", "starting CUDA")
    expected = torch.arange(float(COPY_FLOATS))
    on_device = [expected.to(f"cuda:{index}") for index in range(count)]
    indirect = []
    pairs = list(itertools.permutations(range(count), 2))
    for source, target in pairs:
        copy = f"cuda:{source} to cuda:{target}"
        tell(trial, "trying", f"a copy from {copy}")
        arrived = torch.zeros_like(on_device[target]).copy_(on_device[source])
        if not torch.equal(arrived.cpu(), expected):
            raise ValueError(f"the copy from {copy} arrived corrupt")
        if not torch.cuda.can_device_access_peer(source, target):
            indirect.append(f"{copy} goes through the host")
    tell(trial, "passed", f"{len(pairs)} copies between {count} GPUs arrived intact.", indirect)


def on_gpus(trial: str) -> None:
    tell(trial, "preparing", "counting GPUs")
    # Counting can start CUDA, which does not survive a fork.
    status = os.waitpid(fork(torch.cuda.device_count), 0)[1]
    if not os.WIFEXITED(status) or os.WEXITSTATUS(status) == 255:
        raise RuntimeError("torch.cuda.device_count() crashed")
    count = os.WEXITSTATUS(status)
    if not count:
        return tell(trial, "no-gpu")
    copies = [("peer-to-peer", peer_copies, count)] if count > 1 else []
    return run_all((trial, all_reduce, "nccl", count), *copies)


def openmp(trial: str) -> None:
    tell(trial, "preparing", "loading NumPy")
    with contextlib.suppress(ImportError):
        import numpy

        numpy.ones((64, 64)).dot(numpy.ones((64, 64)))  # MKL loads its runtime at first use
    with open("/proc/self/maps", errors="replace") as maps:
        found = re.findall(r"/.*/lib[gi]?omp5?\b[^/\n]*$", maps.read(), re.MULTILINE)
    tell(trial, "passed", items=sorted(set(found)))


def package_versions(trial: str) -> None:
    """Report the versions of Python and of the installed frameworks, without importing any of them."""
    found = [f"python {sys.version.split()[0]}"]
    for name in PACKAGES.split():
        with contextlib.suppress(ImportError):  # it is not installed, or this is Python 3.7
            found.append(f"{name} {importlib.import_module('importlib.metadata').version(name)}")
    tell(trial, "passed", items=found)


def torch_versions(trial: str) -> None:
    """Report the version of the torch that was imported, and those of the CUDA and NCCL that it uses."""
    found = {"torch": torch.__version__, "cuda": torch.version.cuda}
    with contextlib.suppress(AttributeError):  # it was built without NCCL
        found["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    tell(trial, "passed", items=[f"{name} {version}" for name, version in found.items() if version])


def end_with_parent() -> None:
    """Wait until standard input closes, as it does however the parent ends, then kill all our processes."""
    os.close(REPORT)
    os.read(0, 1)
    shutil.rmtree(SCRATCH, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    SCRATCH = sys.argv[1]
    REPORT = os.dup(1)
    os.dup2(2, 1)
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(os.path.realpath(__file__))]
    guard = fork(end_with_parent)
    attempt("package-versions", package_versions)
    tell("torch", "preparing", "importing torch")
    try:
        import torch
    except Exception as error:
        absent = isinstance(error, ModuleNotFoundError) and error.name == "torch"
        tell("torch", "skipped" if absent else "failed", describe(error))
    else:
        tell("torch", "passed", f"torch {torch.__version__}")
        attempt("torch-versions", torch_versions)
        run_all(("openmp", openmp), ("loader", loader), ("gloo", all_reduce, "gloo", 2), ("nccl", on_gpus))
    os.kill(guard, signal.SIGKILL)
    os.waitpid(guard, 0)
    os._exit(0)
