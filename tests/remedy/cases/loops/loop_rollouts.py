"""On-policy learning: a rollout in an environment with a generator of its own, then epochs of shuffled minibatches.

strikes: exception@rollout2.3 exception@batch2.1.4 exception@batch1.1.0 exception@done2
"""

import numpy as np
import hangdog
import torch
from kit import digest, loss_of, net, result, strike


class Environment:
    def __init__(self):
        self.rng, self.state, self.age = np.random.default_rng(1), np.zeros(8, "float32"), 0

    def step(self, action):
        self.state += self.rng.normal(action, 1, 8).astype("float32") / 4
        self.age += 1
        if self.state[0] > 0.5 or self.age > 6:
            self.state, self.age = self.rng.normal(0, 0.1, 8).astype("float32"), 0
        return self.state.copy(), float(self.state.sum())


torch.manual_seed(0)
np.random.seed(0)
agent, env = net(), Environment()
optimizer = torch.optim.Adam(agent.parameters(), 0.01)
seen, rewards, global_step, returns = torch.zeros(12, 8), torch.zeros(12, 1), 0, []
updates = hangdog.resume(model=agent, optimizer=optimizer)
observed = torch.zeros(8)
for iteration in range(updates // 6 + 1, 5):
    optimizer.param_groups[0]["lr"] = 0.01 * (1 - iteration / 5)
    for t in range(12):
        strike(f"rollout{iteration}.{t}")
        global_step += 1
        seen[t] = observed
        with torch.no_grad():
            state, rewards[t] = env.step(torch.normal(agent(observed), 1).tanh().item())
        observed = torch.tensor(state)
    returns.append(rewards.sum().item())
    with open("returns.txt", "a") as file:
        print(global_step, returns[-1], file=file)
    rows = np.arange(12)
    for epoch in range(2):
        np.random.shuffle(rows)
        for start in range(0, 12, 4):
            strike(f"batch{iteration}.{epoch}.{start}")
            optimizer.zero_grad()
            loss_of(agent, (seen[rows[start : start + 4]], rewards[rows[start : start + 4]])).backward()
            optimizer.step()
    strike(f"done{iteration}")
result(weights=digest(agent), steps=global_step, returns=returns, log=open("returns.txt").read())
