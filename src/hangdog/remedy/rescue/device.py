"""Reads a GPU's memory while a kernel is stuck on it.

A copy on the job's stream would queue behind the kernel, and making a stream or copying to pageable memory can wait
for it too. So a stream and a pinned buffer are set aside while the job is healthy.
"""

from __future__ import annotations

import _thread
import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

STAGING_BYTES = 8 << 20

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
    for device in _devices(tensors):
        _staging()
        _stream(device).record_event()  # the driver may set a stream up only at its first use


@contextlib.contextmanager
def own_streams(tensors: list[Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack, torch.no_grad():
        for device in _devices(tensors):
            stack.enter_context(torch.cuda.stream(_stream(device)))
        yield


def raw_bytes(tensor: Any) -> Any:
    """All of its storage. Copying that takes no kernel, and a stuck GPU may not be able to load or run one."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def to_host(raw: Any) -> Any:
    """Within `own_streams`."""
    if not raw.is_cuda:
        return raw.cpu()
    host = torch.empty(len(raw), dtype=torch.uint8, device="cpu")
    for source, target in zip(raw.split(STAGING_BYTES), host.split(STAGING_BYTES)):
        with _staging_lock:
            target.copy_(_staging()[: len(source)].copy_(source))
    return host
