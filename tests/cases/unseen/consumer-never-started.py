# /// case
# story = "The thread that drains the metrics starts only if a file exists. Another thread, which has ended, has no part in it."
# ranks = 0
# causes = ["producer-gone"]
# ///
import os
import queue
import threading

import torch

rows = queue.Queue()


def drain():
    while True:
        print(rows.get())
        rows.task_done()


def warm_up():
    torch.ones(4).sum()


model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
threading.Thread(target=warm_up).start()
if os.path.exists("metrics.toml"):  # blame
    threading.Thread(target=drain, daemon=True).start()
for step in range(20):
    model(torch.randn(8, 4)).sum().backward()
    optimizer.step()
    rows.put(step)
open("onset", "w").close()
rows.join()
