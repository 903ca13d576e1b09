"""Checks the stand-in itself in one process: copies, stream order, generators, graphs, and training against the CPU."""

import copy

import torch
from torch import nn

assert torch.cuda.is_available() and torch.cuda.device_count() == 2
x = torch.arange(6.0).view(2, 3)
assert torch.equal(x.cuda(0).to("cuda:1").t().half().cpu(), x.t().half())
assert x.cuda()[x.cuda() > 2].tolist() == [3, 4, 5]

y, side, pinned = x.cuda(), torch.cuda.Stream(), torch.empty(2, 3, pin_memory=True)
torch.cuda.synchronize()
torch.cuda._sleep(4 * 10**9)  # two seconds
y.add_(1)
event = torch.cuda.current_stream().record_event()
with torch.cuda.stream(side):
    assert torch.equal(pinned.copy_(y), x) and not event.query(), "another stream sees the values from before"
assert y.sum().item() == 21 and event.query()

on_cpu, on_gpu = torch.get_rng_state(), torch.cuda.get_rng_state()
draws = [nn.functional.dropout(torch.randn(64, device="cuda")).cpu() for _ in range(2)]
torch.cuda.set_rng_state(on_gpu)
assert torch.equal(draws[0], nn.functional.dropout(torch.randn(64, device="cuda")).cpu())
assert not torch.equal(*draws) and torch.equal(on_cpu, torch.get_rng_state())

counter, graph = torch.zeros(2, device="cuda"), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    assert torch.cuda.is_current_stream_capturing()
    doubled = counter.add_(1) * 2
for _ in range(3):
    graph.replay()
assert doubled.tolist() == [6, 6]

tokens, images, labels = torch.randint(50, (8, 6)), torch.randn(8, 3, 8, 8), torch.randint(4, (8,))
layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)
text = nn.Sequential(nn.Embedding(50, 16), layer, nn.Flatten(), nn.Linear(96, 4))
vision = nn.Sequential(
    nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(36, 4)
)
for original, inputs, fused in ((text, tokens, None), (text, tokens, True), (vision, images, None)):
    losses = {}
    for device in ("cpu", "cuda:1"):
        model = copy.deepcopy(original).to(device)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2, fused=fused)
        for _ in range(5):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(inputs.to(device)), labels.to(device))
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
        losses[device] = loss.item()
    torch.testing.assert_close(*losses.values(), rtol=1e-4, atol=1e-6)
