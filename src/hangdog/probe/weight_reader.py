"""Reads a few numbers of a few weights, without waiting for a GPU and without keeping a tensor alive.

A GPU gets one asynchronous copy of one weight's bytes, and no kernel or event. The pinned buffer is filled with a
pattern first, and the copy has arrived when the pattern is gone.
"""

from __future__ import annotations

import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

ELEMENTS = 32
BUFFER_BYTES = 8 * ELEMENTS
PATTERN = b"\xe1\xc3\xa5\x7f"  # as a float it is a NaN that no operation gives
LEAST_PAUSE_S = 2.0


def readable(weight: Any) -> Any:
    """Return this rank's part of a weight, if it is a plain tensor of floats that has its memory, and else None."""
    tensor = getattr(weight, "_local_tensor", weight)
    torch = sys.modules["torch"]
    is_plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__ and tensor.layout == torch.strided
    if not (is_plain and (tensor.is_cpu or tensor.is_cuda) and tensor.is_floating_point()) or tensor.is_nested:
        return None
    has_no_gaps = tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)
    return tensor if has_no_gaps and tensor.numel() and tensor.untyped_storage().nbytes() else None


def magnitude(tensor: Any) -> float:
    """Return the sum of the absolute values of a few elements of a tensor on the CPU."""
    return float(sum(map(abs, _middle(tensor).tolist())))


def _middle(tensor: Any) -> Any:
    """Return a view of the middle elements, as the ends are often padding."""
    count = min(ELEMENTS, size := tensor.numel())
    return tensor.detach().as_strided((count,), (1,), tensor.storage_offset() + (size - count) // 2)


class GpuReader:
    """Has at most one copy under way in a process."""

    def __init__(self) -> None:
        self._buffer: Any = None
        self._bytes: Any = None  # the same memory, through ctypes
        self._target: Any = None
        self._begun = -LEAST_PAUSE_S

    def begin(self, tensor: Any) -> bool:
        """Queue a copy behind the optimizer's update, and return True, unless it is too soon or a graph is captured."""
        torch = sys.modules["torch"]
        if self._target is not None or time.monotonic() < self._begun + LEAST_PAUSE_S:
            return False
        with torch.cuda.device(tensor.device), torch.inference_mode(False), torch.no_grad():
            if torch.cuda.is_current_stream_capturing():
                return False
            self._begun = time.monotonic()
            if self._buffer is None:
                self._buffer = torch.empty(BUFFER_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
                self._bytes = (sys.modules["ctypes"].c_char * BUFFER_BYTES).from_address(self._buffer.data_ptr())
            self._bytes.raw = PATTERN * (BUFFER_BYTES // len(PATTERN))
            source = _middle(tensor)
            self._target = self._buffer.view(source.dtype)[: len(source)].copy_(source, non_blocking=True)
        return True

    def result(self) -> float | None:
        """Return the magnitude of what was copied, or None if it has not arrived."""
        size = len(self._target) * self._target.element_size()
        data = self._bytes.raw[:size]
        if any(PATTERN.startswith(data[at : at + len(PATTERN)]) for at in range(0, size, len(PATTERN))):
            return None
        target, self._target = self._target, None
        return magnitude(target)
