"""Two optimizers that take turns, with lists of losses and noise that is drawn after the call.

strikes: exception@between11 exception@start12 exception@end15
"""

import hangdog
import torch
from kit import data, digest, net, result, strike
from torch.utils.data import DataLoader

torch.manual_seed(0)
generator = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8))
critic, loader = net(), DataLoader(data(), 8, shuffle=True)
for_critic, for_generator = torch.optim.Adam(critic.parameters(), 0.01), torch.optim.Adam(generator.parameters(), 0.01)
iters = hangdog.resume(model=[generator, critic], optimizer=[for_critic, for_generator], loader=loader)
fixed_noise, losses, images = torch.randn(4, 4), [], []
for epoch in range(iters // len(loader), 3):
    for i, (real, _) in enumerate(loader, 0):
        strike(f"start{iters}")
        critic.zero_grad()
        fake = generator(torch.randn(8, 4))
        error = critic(fake.detach()).sigmoid().mean() - critic(real).sigmoid().mean()
        error.backward()
        for_critic.step()
        strike(f"between{iters}")
        generator.zero_grad()
        other = -critic(fake).sigmoid().mean()
        other.backward()
        for_generator.step()
        losses.append((error.item(), other.item()))
        if iters % 5 == 0:
            images.append(generator(fixed_noise).detach())
        strike(f"end{iters}")
        iters += 1
result(weights=digest(generator, critic), losses=losses, images=digest(dict(enumerate(images))))
