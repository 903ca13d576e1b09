"""Copies a few numbers from a few weights, by which to tell later whether these are still the same weights.

A tensor's version counter will not do: a change through `.data`, which is how an EMA is swapped in, does not raise it.
Taking a sample is one small copy on the tensor's own device, and waits for nothing.
"""

from __future__ import annotations

from typing import Any

import torch

TENSORS, ELEMENTS = 8, 16


def parameters(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def chosen(optimizer: Any) -> list[Any]:
    """Return a few of the weights that the optimizer trains, spread from the first to the last."""
    return some([each for each in parameters(optimizer) if each.requires_grad])


def some(tensors: list[Any]) -> list[Any]:
    """Return a few of these tensors that can be sampled, spread from the first to the last."""
    if len(tensors) > 4 * TENSORS:
        tensors = [tensors[number * (len(tensors) - 1) // (4 * TENSORS - 1)] for number in range(4 * TENSORS)]
    fit = [each for each in tensors if can_sample(local(each))]
    if len(fit) <= TENSORS:
        return fit
    return [fit[number * (len(fit) - 1) // (TENSORS - 1)] for number in range(TENSORS)]


def local(tensor: Any) -> Any:
    """Return this rank's piece of a DTensor, or any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def is_dense(tensor: Any) -> bool:
    """Return whether a tensor's storage and strides say all about it, unlike a sparse, quantized or wrapping one."""
    is_stock = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return is_stock and tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)


def can_sample(tensor: Any) -> bool:
    """Return whether this is an ordinary, non-empty tensor with no gaps in its storage."""
    if not is_dense(tensor) or not (tensor.is_cpu or tensor.is_cuda) or not tensor.numel():
        return False
    return bool(1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride())) == tensor.numel())


def spread(tensor: Any) -> tuple[int, int]:
    """Return the count and stride of up to 16 evenly spaced elements of the tensor, which serve as its sample."""
    size = tensor.numel()
    return (size, 1) if size <= ELEMENTS else (ELEMENTS, (size - 1) // (ELEMENTS - 1))


def take(tensors: list[Any]) -> list[Any]:
    """Return a copy of a few evenly spaced elements of each tensor, on its own device."""
    with torch.no_grad():
        pieces = map(local, tensors)
        return [torch.as_strided_copy(each, (count,), (step,)) for each in pieces for count, step in [spread(each)]]
