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

from ..errors import CannotSave
from .samples import is_dense

STAGING_BYTES = 8 << 20
_FOR_EVERY_CONTEXT = 1  # CU_MEMHOSTREGISTER_PORTABLE
LAZY_LOADING = " (a kernel that CUDA is still loading can block the copy: try CUDA_MODULE_LOADING=EAGER)"

_staging_lock = _thread.allocate_lock()  # a rescue that ran out of time may still be copying
_streams: dict[Any, Any] = {}  # by device, those that are set aside


@functools.cache
def _staging() -> Any:
    return torch.empty(STAGING_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)


@functools.cache
def byte_values(device: Any) -> Any:
    """Return a tensor of the bytes 0 to 255 on this GPU. Copying one to the host tells how far a stream has got."""
    return torch.arange(256, dtype=torch.uint8, device=device)


def _devices(tensors: list[Any]) -> list[Any]:
    return sorted({tensor.device for tensor in tensors if tensor.is_cuda}, key=str)


def in_use(weights: list[Any]) -> list[Any]:
    """Return the GPUs that hold these weights, and then any other with a context, as when weights are offloaded."""
    indices = [torch.cuda.current_device(), *range(torch.cuda.device_count())] if torch.cuda.is_initialized() else []
    with_context = [torch.device("cuda", index) for index in indices if torch._C._cuda_hasPrimaryContext(index)]
    return list(dict.fromkeys(_devices(weights) + with_context))


def is_capturing() -> bool:
    """Return whether this thread is capturing a CUDA graph, during which we must leave the GPU alone."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def prepare(weights: list[Any]) -> None:
    """Set a stream and a pinned buffer aside, without waiting, so that the state can be copied past a stuck kernel."""
    for device in _devices(weights) or in_use([])[:1]:
        if device not in _streams:
            source, _streams[device] = byte_values(device), torch.cuda.Stream(device, priority=-1)
            # Leaving only the stream would select the thread's earlier device, which makes a context there.
            with torch.cuda.device(device), torch.cuda.stream(_streams[device]):
                _staging()[:1].copy_(source[:1], non_blocking=True)  # The driver may set up at the first copy.


def loads_kernels_lazily() -> bool:
    """Return whether this process trains on a GPU where the loading of a kernel could block our copies."""
    return bool(_streams) and os.environ.get("CUDA_MODULE_LOADING") != "EAGER"


@contextlib.contextmanager
def own_streams(weights: list[Any]) -> Iterator[None]:
    """Make the streams that were set aside current. It is for our own threads, which begin on GPU 0 and must leave."""
    for device in _devices(weights) or list(_streams):
        torch.cuda.set_device(device)
    prepare(weights)
    for stream in list(_streams.values()):
        torch.cuda.set_stream(stream)
    with torch.no_grad():
        yield


def fences(tensors: list[Any]) -> list[Any]:
    """Return events that are complete once the GPUs of these tensors have done all that is queued now."""
    return [torch.cuda.current_stream(device).record_event() for device in _devices(tensors)]


def pin(memory: Any) -> bool:
    """Let GPUs copy into this ctypes array without the host's help, and return whether the driver agreed.

    The driver is asked directly, since the runtime would keep a refusal and raise it at the job's next kernel.
    """
    try:
        register = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD).cuMemHostRegister_v2
    except (OSError, AttributeError):
        return False
    return not register(memory, ctypes.c_size_t(len(memory)), _FOR_EVERY_CONTEXT)


def raw_bytes(tensor: Any) -> Any:
    """Return a byte view of the tensor's whole storage.

    Copying that takes no kernel, which a stuck GPU could not run.
    """
    if not is_dense(tensor):  # A wrapper's storage claims a size, and its pointer is null.
        raise CannotSave(f"the memory of a {type(tensor).__name__} cannot be read")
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
