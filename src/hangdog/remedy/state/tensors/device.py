"""Reads a GPU's memory while a kernel is stuck on it.

A copy on the job's stream would queue behind the kernel, and making a stream or copying to pageable memory can wait
for it too. So a stream and a pinned buffer are set aside while the job is healthy, and used once.

Hole: CUDA loads a kernel at its first launch, and may hold a lock that copies need until the device is idle. We launch
no kernel, but the job may be stuck in such a launch. `CUDA_MODULE_LOADING=EAGER` avoids that, at a cost in memory and
start-up time that could break a job, so it is advised and never set. None of this has been run on hardware.
"""

from __future__ import annotations

import _thread
import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator
from typing import Any

import torch

from .samples import local

STAGING_BYTES = 8 << 20
LAZY_LOADING = " (a kernel that CUDA is still loading can block the copy: try CUDA_MODULE_LOADING=EAGER)"

_staging_lock = _thread.allocate_lock()  # a rescue that ran out of time may still be copying


@functools.cache
def _stream(device: Any) -> Any:
    return torch.cuda.Stream(device, priority=-1)


@functools.cache
def _staging() -> Any:
    return torch.empty(STAGING_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)


def _devices(tensors: list[Any]) -> set[Any]:
    return {tensor.device for tensor in tensors if tensor.is_cuda}


def prepare(tensors: list[Any]) -> None:
    """Set up a CUDA stream and pinned buffer, without waiting, so that these tensors can be copied past a stuck kernel.
    It copies one byte, since the driver may finish its set-up only at the first copy."""
    for device in _devices(tensors):
        source = local(next(tensor for tensor in tensors if tensor.device == device))
        with torch.cuda.stream(_stream(device)):
            head = raw_bytes(source)[:1]
            _staging()[: len(head)].copy_(head, non_blocking=True)
        source.record_stream(_stream(device))


def loads_kernels_lazily() -> bool:
    """Return whether this process trains on a GPU where the loading of a kernel could block our copies."""
    return bool(_stream.cache_info().currsize) and os.environ.get("CUDA_MODULE_LOADING") != "EAGER"


@contextlib.contextmanager
def own_streams(tensors: list[Any]) -> Iterator[None]:
    """Make the CUDA streams that were set aside for saving current, on the devices of these tensors."""
    with contextlib.ExitStack() as stack, torch.no_grad():
        for device in _devices(tensors):
            stack.enter_context(torch.cuda.stream(_stream(device)))
        yield


def raw_bytes(tensor: Any) -> Any:
    """Return a byte view of the tensor's whole storage.

    Copying that takes no kernel, which a stuck GPU could not run.
    """
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def to_host(raw: Any) -> Any:
    """Copy a tensor of bytes to the CPU. With a stuck kernel, that works only on the stream reserved for saving."""
    if not raw.is_cuda:
        return raw.cpu()
    host = torch.empty(len(raw), dtype=torch.uint8, device="cpu")
    for source, target in zip(raw.split(STAGING_BYTES), host.split(STAGING_BYTES)):
        with _staging_lock:
            target.copy_(_staging()[: len(source)].copy_(source))
    return host


def in_memory(raw: Any) -> Any:
    """Return a Python buffer over a CPU tensor of bytes, without a copy and without NumPy."""
    view = (ctypes.c_char * len(raw)).from_address(raw.data_ptr())
    view.owner = raw  # type: ignore[attr-defined]
    return view
