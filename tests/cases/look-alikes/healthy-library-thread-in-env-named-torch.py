# /// case
# story = "An installed streaming library's thread fills its own module-level queue. The environment is called `torch` (envs/torch/...), as many are."
# ranks = 0
# expect = "healthy"
# ///
import os
import pathlib
import sys
import time

import torch

model = torch.nn.Linear(16, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.01)


def train(steps):
    for _ in range(steps):
        opt.zero_grad()
        model(torch.randn(8, 16)).pow(2).mean().backward()
        opt.step()
        time.sleep(0.02)


site = pathlib.Path(f"envs/{os.environ.get('ENV_NAME', 'torch')}/lib/python3.11/site-packages").absolute()
site.mkdir(parents=True)
(site / "streamer.py").write_text("""
import queue, threading, time
shards = queue.Queue()
def _download():
    time.sleep(9)
    shards.put("shard")
def next_shard():
    threading.Thread(target=_download, daemon=True).start()
    return shards.get()
""")
sys.path.insert(0, str(site))
import streamer

train(30)
print("got", streamer.next_shard())
train(5)
print("done")
