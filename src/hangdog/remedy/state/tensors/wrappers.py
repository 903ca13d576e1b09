"""Finds the plain tensors that hold the data of a quantised tensor, and puts such a tensor together again.

A wrapper subclass, as torchao's are, has no memory of its own: its data pointer is null.
"""

from __future__ import annotations

import operator
import sys
from typing import Any, cast

import torch

from ....probe.objects import is_a
from ..errors import CannotResume
from . import packing, samples

_SCALES = ("quant_state.absmax", "quant_state.offset", "quant_state.state2.absmax")  # of a Params4bit


def is_wrapper(tensor: Any) -> bool:
    """Return whether this is a tensor subclass that keeps its data in other tensors, and can list them."""
    return hasattr(type(tensor), "__tensor_flatten__") and not samples.is_dense(tensor)


def is_packed(tensor: Any) -> bool:
    """Return whether this is a 4-bit weight of bitsandbytes, whose bytes are codes, whatever its dtype says."""
    return is_a(tensor, "bitsandbytes.nn.modules", "Params4bit")


def has_hidden_scales(tensor: Any) -> bool:
    """Return whether this is an 8-bit weight of bitsandbytes, whose scales move into its layer at the first pass."""
    return is_a(tensor, "bitsandbytes.nn.modules", "Int8Params") and not tensor.is_floating_point()


def inner(tensor: Any, name: str) -> Any:
    """Return the tensor's attribute with this dotted name, or None if it has none."""
    try:
        return operator.attrgetter(name)(tensor)
    except AttributeError:
        return None


def inner_tensors(tensor: Any) -> dict[str, Any]:
    """Return the tensors that a wrapper consists of, or the scales of a 4-bit weight, by the attribute's name."""
    names = tensor.__tensor_flatten__()[0] if is_wrapper(tensor) else _SCALES if is_packed(tensor) else ()
    return {name: value for name in names if torch.is_tensor(value := inner(tensor, name))}


def leaves(tensor: Any) -> list[Any]:
    """Return the tensors whose memory holds this one's values on this rank. An ordinary tensor gives itself."""
    piece = samples.local(tensor)
    inside = [leaf for each in inner_tensors(piece).values() for leaf in leaves(each)]
    return inside if is_wrapper(piece) else [piece, *inside]


def recipe_of(wrapper: Any) -> bytes:
    """Return a wrapper's class and settings as bytes. Raise NotPlain if the settings are not plain data."""
    return packing.pack((type(wrapper).__module__, type(wrapper).__name__, wrapper.__tensor_flatten__()[1]))[0]


def rebuild(recipe: Any, tensors: dict[str, Any], shape: list[int], stride: list[int]) -> Any:
    """Return the wrapper with this recipe around these tensors. Its class must be one that the job has imported."""
    module, name, settings = packing.unpack(recipe)
    kind = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    if not (isinstance(kind, type) and issubclass(kind, torch.Tensor)):
        raise CannotResume(f"the state holds a {name}, and the job has not imported that from {module}")
    unflatten = cast(Any, kind).__tensor_unflatten__
    return unflatten(tensors, settings, torch.Size(shape), tuple(stride))
