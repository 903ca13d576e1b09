# /// case
# story = "Rank 0 has a thread that listens for an early-stop vote on a group with a 76 s time-out. After 64 s of training it joins that thread, whose receive then has 12 s left. Rank 1 waits in a barrier."
# ranks = 2
# expect = "healthy"
# ///
import datetime
import threading
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
votes = dist.new_group(backend="gloo", timeout=datetime.timedelta(seconds=76))


def listen():
    try:
        dist.recv(torch.zeros(1), src=1, group=votes)
    except RuntimeError:
        print("nobody voted to stop", flush=True)


listener = threading.Thread(target=listen)
if dist.get_rank() == 0:
    listener.start()
ends, going = time.monotonic() + 64, torch.ones(1)
while going:
    optimizer.zero_grad()
    loss = model(torch.randn(8, 16)).square().mean()
    loss.backward()
    optimizer.step()
    print(f"loss {loss.item():.4f}", flush=True)
    time.sleep(0.2)
    going.fill_(time.monotonic() < ends)
    dist.broadcast(going, 0)
if dist.get_rank() == 0:
    listener.join()
dist.barrier()
print("done", flush=True)
dist.destroy_process_group()
