import pytest
import torch

from hangdog.remedy.state.tensors import device


class SeemsOnGpu(torch.Tensor):
    is_cuda = True


@pytest.mark.parametrize("size", [0, 1, 16, 17, 100])
def test_bytes_arrive_whole_through_a_smaller_buffer(monkeypatch, size):
    buffer, raw = torch.zeros(16, dtype=torch.uint8), torch.arange(1, size + 1, dtype=torch.uint8)
    monkeypatch.setattr(device, "STAGING_BYTES", len(buffer))
    monkeypatch.setattr(device, "_staging", lambda: buffer)
    assert device.to_host(raw.as_subclass(SeemsOnGpu)).tolist() == raw.tolist()
    assert bool(buffer.any()) == bool(size)
