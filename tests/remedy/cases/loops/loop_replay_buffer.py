"""Off-policy learning: an update at every third step of the environment, a replay buffer and a target network.

strikes: exception@act31 exception@act33 exception@synced30 exception@synced36
"""

import copy
import random

import numpy as np
import hangdog
import torch
from kit import digest, loss_of, net, result, strike


class Buffer:
    def __init__(self, size):
        self.rows, self.count = np.zeros((size, 9), "float32"), 0

    def add(self, row):
        self.rows[self.count % len(self.rows)] = row
        self.count += 1

    def sample(self):
        return torch.tensor(self.rows[np.random.randint(min(self.count, len(self.rows)), size=8)]).split(8, 1)


torch.manual_seed(0)
np.random.seed(0)
random.seed(0)
q, buffer, state = net(), Buffer(20), np.zeros(8, "float32")
target, optimizer = copy.deepcopy(q).eval(), torch.optim.Adam(q.parameters(), 0.01)
updates = hangdog.resume(model=q, optimizer=optimizer)
for global_step in range(12 + 3 * updates if updates else 0, 60):
    action = random.random() if random.random() < 0.3 else q(torch.tensor(state)).item()
    state = np.tanh(state + action + np.random.randn(8)).astype("float32")
    buffer.add([*state, state.sum()])
    strike(f"act{global_step}")
    if global_step > 10 and global_step % 3 == 0:
        states, rewards = buffer.sample()
        optimizer.zero_grad()
        loss_of(q, (states, rewards + 0.5 * target(states).detach())).backward()
        optimizer.step()
    if global_step % 6 == 0:
        for own, weight in zip(target.parameters(), q.parameters()):
            own.data.lerp_(weight.data, 0.5)
    strike(f"synced{global_step}")
result(weights=digest(q, target), rows=buffer.count)
