# /// case
# story = "Under expert parallelism rank 2's expert gets no tokens and returns a fresh empty tensor, which is outside the autograd graph. Its backward has no all-to-all, so it goes on to the gradient reduction while the others wait in theirs."
# source = "https://github.com/PaddlePaddle/PaddleFormers/pull/3010"
# thread_fix = "Return the (empty) input rather than a new tensor, so that the graph stays connected (also Megatron-LM PR 4851, Automodel PR 935)."
# ranks = 3
# expect = "hang"
# causes = ["collective-mismatch"]
# blame_ranks = [2]
# provable = true
# wrong_fix = ["find_unused_parameters", "with MAX"]
# fix_says = "autograd graph"
# ///
import time

import torch
import torch.distributed as dist
from torch import nn


class Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows, incoming, outgoing, group):
        ctx.plan = incoming, outgoing, group
        result = rows.new_empty(sum(incoming), rows.shape[1])
        dist.all_to_all_single(result, rows.contiguous(), incoming, outgoing, group=group)
        return result

    @staticmethod
    def backward(ctx, grad):
        incoming, outgoing, group = ctx.plan
        return Exchange.apply(grad, outgoing, incoming, group), None, None, None


class LocalExpert(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(width, 32), nn.SiLU(), nn.Linear(32, width))

    def forward(self, tokens):
        if len(tokens) == 0:  # split
            return tokens.new_empty(0, tokens.shape[1])  # blame
        return self.net(tokens)


class SparseLayer(nn.Module):
    def __init__(self, width, group):
        super().__init__()
        self.group, self.size = group, group.size()
        self.router = nn.Linear(width, self.size)
        self.expert = LocalExpert(width)

    def forward(self, hidden, domain_bias):
        weight, choice = (self.router(hidden) + domain_bias).softmax(1).max(1)
        order = choice.argsort()
        outgoing = choice.bincount(minlength=self.size)
        incoming = torch.empty_like(outgoing)
        dist.all_to_all_single(incoming, outgoing, group=self.group)
        incoming, outgoing = incoming.tolist(), outgoing.tolist()
        answers = self.expert(Exchange.apply(hidden[order], incoming, outgoing, self.group))
        returned = Exchange.apply(answers, outgoing, incoming, self.group)
        return hidden + returned[order.argsort()] * weight[:, None]


def average_dense_gradients(*modules):
    for module in modules:
        for parameter in module.parameters():
            dist.all_reduce(parameter.grad)
            parameter.grad /= dist.get_world_size()


def batches():
    for step in range(100):
        if step == 30:
            open("onset", "w").close()
        yield torch.randn(96, 16), torch.tensor([0.0, 0.0, -50.0 if step == 30 else 0.0])


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    stem, layer = nn.Linear(16, 16), SparseLayer(16, dist.new_group())
    torch.manual_seed(dist.get_rank())
    optimizer = torch.optim.AdamW([*stem.parameters(), *layer.parameters()], lr=1e-4)
    for step, (tokens, domain_bias) in enumerate(batches()):
        loss = layer(stem(tokens), domain_bias).pow(2).mean()
        optimizer.zero_grad()
        loss.backward()
        average_dense_gradients(stem, layer.router)
        optimizer.step()
        if step % 10 == 0 and dist.get_rank() == 0:
            print(f"step {step} loss {loss.item():.3f}", flush=True)
        time.sleep(0.04)


main()
