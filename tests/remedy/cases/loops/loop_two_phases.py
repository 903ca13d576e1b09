"""Each round trains a policy for some steps, and then a value function with an optimizer of its own.

strikes: exception@value2.1 exception@policy2.0 exception@value1.0
"""

import hangdog
import torch
from kit import data, digest, loss_of, net, result, strike

torch.manual_seed(0)
policy, value = net(), net()
for_policy, for_value = torch.optim.Adam(policy.parameters(), 0.01), torch.optim.Adam(value.parameters(), 0.01)
step = hangdog.resume()
for round in range(step // 4, 4):
    batch = data(16, seed=int(torch.randint(100, ()))).tensors
    for i in range(3):
        strike(f"policy{round}.{i}")
        for_policy.zero_grad()
        loss_of(policy, batch).backward()
        for_policy.step()
    for i in range(4):
        strike(f"value{round}.{i}")
        for_value.zero_grad()
        loss_of(value, batch).backward()
        for_value.step()
result(weights=digest(policy, value))
