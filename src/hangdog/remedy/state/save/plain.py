"""Copies state to the host, as the plain data that `torch.load(weights_only=True)` reads."""

from __future__ import annotations

from collections import Counter, OrderedDict
from typing import Any

import torch

from ....probe.objects import is_a
from ..tensors.device import raw_bytes, to_host

_ATOMS = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, torch.Size)


class NotPlain(Exception):
    """Names the type of a value that only a full unpickler could read."""


class Copier:
    def __init__(self) -> None:
        self._storages: dict[Any, Any] = {}  # so that tied weights stay tied

    def __call__(self, value: Any) -> Any:
        if type(value) in _ATOMS:
            return value
        if isinstance(value, torch.Tensor):
            return self._tensor(value.detach())
        if isinstance(value, dict):
            copy: Any = (type(value) if type(value) in (OrderedDict, Counter) else dict)()
            for key, item in value.items():
                copy[self(key)] = self(item)
            if type(value) is OrderedDict and hasattr(value, "_metadata"):  # the versions of the modules
                copy._metadata = self(value._metadata)
            return copy
        for kind in (list, tuple, set):
            if isinstance(value, kind):
                return kind(map(self, value))
        if is_a(value, "numpy", "generic"):  # a rate that came from np.cos
            return self(value.item())
        raise NotPlain(type(value).__name__)

    def _tensor(self, tensor: Any) -> Any:
        if tensor.device.type == "cpu":
            return tensor
        if type(tensor) is not torch.Tensor or tensor.layout != torch.strided or tensor.is_quantized:
            return tensor.cpu()
        source = tensor.untyped_storage()
        key = (tensor.device, source.data_ptr())
        if key not in self._storages:  # with the source, whose address could otherwise be used again
            self._storages[key] = (to_host(raw_bytes(tensor)).untyped_storage(), source)
        host = torch.empty(0, dtype=tensor.dtype, device="cpu")
        return host.set_(self._storages[key][0], tensor.storage_offset(), tensor.shape, tensor.stride())
