"""Converts plain data and tensors to bytes and back, at the speed of `pickle`. Reading can call only listed types."""

from __future__ import annotations

import collections
import ctypes
import io
import pickle
from collections.abc import Callable
from typing import Any

import torch

from ....probe.objects import is_a
from ..errors import NotPlain

_CLASSES = (collections.OrderedDict, collections.Counter, collections.deque, collections.defaultdict)
_BUILT_IN = (complex, range, int, float, list, dict, set)


def bytes_of(tensor: Any) -> bytes:
    """Return the contents of a contiguous CPU tensor as bytes."""
    return ctypes.string_at(tensor.data_ptr(), tensor.numel() * tensor.element_size())


def tensor_of(data: Any, dtype: str = "uint8", shape: Any = (-1,)) -> Any:
    kind = getattr(torch, dtype)
    return torch.frombuffer(bytearray(data), dtype=kind).view(shape) if data else torch.empty(shape, dtype=kind)


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def _array_of(data: bytes, dtype: str, shape: tuple[int, ...]) -> Any:
    return __import__("numpy").frombuffer(data, dtype).reshape(shape).copy()[()]


def _torch_value(kind: str, value: Any) -> Any:
    if kind == "dtype":
        return getattr(torch, value)
    return torch.Size(value) if kind == "size" else torch.device(value)


class WholeTensor:
    """Marks a sparse, quantized or subclassed tensor, which `pack` is to store in torch's own format."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    def as_bytes(self) -> bytes:
        # The key tells our hook on `torch.save` that this is no checkpoint of the job's.
        torch.serialization.save({"hangdog": self._tensor.detach().cpu()}, file := io.BytesIO())
        return file.getvalue()


def _whole_tensor_of(data: bytes) -> Any:
    return torch.serialization.load(io.BytesIO(data), weights_only=True)["hangdog"]


def _set_apart(index: int) -> Any:
    raise pickle.UnpicklingError("only `unpack` can read this")


_CALLABLE: dict[str, Any] = {
    each.__name__: each
    for each in (*_CLASSES, *_BUILT_IN, tensor_of, _array_of, _torch_value, _whole_tensor_of, _set_apart)
}


class _Packer(pickle.Pickler):
    apart: list[Any]
    inline: bool

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if self.inline and value.is_cpu and type(value) in (torch.Tensor, torch.nn.Parameter):
                return tensor_of, (bytes_of(value.contiguous()), dtype_name(value.dtype), tuple(value.shape))
            self.apart.append(value)
            return _set_apart, (len(self.apart) - 1,)
        if isinstance(value, WholeTensor):
            return _whole_tensor_of, (value.as_bytes(),)
        if type(value) in (*_CLASSES, complex, range) or any(value is each for each in _CALLABLE.values()):
            return NotImplemented
        if (is_a(value, "numpy", "ndarray") or is_a(value, "numpy", "generic")) and not value.dtype.hasobject:
            return _array_of, (value.tobytes(), value.dtype.str, value.shape)
        if isinstance(value, torch.Size):
            return _torch_value, ("size", tuple(value))
        if isinstance(value, (torch.dtype, torch.device)):
            return _torch_value, (type(value).__name__, dtype_name(value))
        raise NotPlain(type(value).__name__)


def pack(value: Any, inline: bool = True) -> tuple[bytes, list[Any]]:
    """Return the value as bytes, and the tensors that are left out of them: all, or with `inline` those on a GPU."""
    packer = _Packer(file := io.BytesIO(), 5)
    packer.apart, packer.inline = [], inline
    packer.dump(value)
    return file.getvalue(), packer.apart


def unpack(data: Any, tensor_at: Callable[[int], Any] = _set_apart) -> Any:
    """Return the value that `pack` turned into `data`. `tensor_at(n)` supplies the nth tensor that was left out."""

    class Unpacker(pickle.Unpickler):
        def find_class(self, _module: str, name: str) -> Any:
            if name not in _CALLABLE:
                raise pickle.UnpicklingError(f"a state may not refer to `{name}`")
            return tensor_at if name == _set_apart.__name__ else _CALLABLE[name]

    return Unpacker(io.BytesIO(data)).load()


def is_plain(value: Any) -> bool:
    try:
        pack(value, inline=False)
    except NotPlain:
        return False
    return True
