"""Accelerate's accumulation, with a progress bar, a running loss, and a dataset that draws from torch's generator.

strikes: exception@1.3 exception@1.7 exception@2.0 exception@valid1
"""

import hangdog
import torch
from kit import data, digest, loss_of, net, result, strike
from torch.utils.data import DataLoader
from accelerate import Accelerator
from tqdm.auto import tqdm


class Noisy(torch.utils.data.TensorDataset):
    def __getitem__(self, index):
        return self.tensors[0][index] + torch.randn(8) / 10, self.tensors[1][index]


def main():
    torch.manual_seed(0)
    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=3), net()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 12)
    loaders = DataLoader(Noisy(*data().tensors), 8, shuffle=True), DataLoader(data(16, 1), 8)
    model, optimizer, scheduler, loader, valid = accelerator.prepare(model, optimizer, scheduler, *loaders)
    completed = hangdog.resume(model=model, optimizer=optimizer, loader=loader)
    bar, first_epoch, rows = tqdm(range(12), initial=completed), completed // 3, []
    for epoch in range(first_epoch, 4):
        model.train()
        total = 0
        for step, batch in enumerate(loader):
            strike(f"{epoch}.{step}")
            with accelerator.accumulate(model):
                loss = loss_of(model, batch)
                total += loss.detach().float()
                accelerator.backward(loss)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                bar.update(1)
                completed += 1
        model.eval()
        for step, batch in enumerate(valid):
            strike(f"valid{epoch}")
        rows.append(total.item())
    result(weights=digest(model), rows=rows, completed=completed)


main()
