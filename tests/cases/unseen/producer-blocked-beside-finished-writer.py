# /// case
# story = "The prefetch thread waits for a command that nobody sends. A checkpoint writer that has ended has no part in it."
# ranks = 0
# causes = ["producer-gone"]
# ///
import queue
import threading

import torch

commands, batches = queue.Queue(), queue.Queue()


def fill():
    for _ in range(20):
        batches.put(torch.randn(8, 4))
    commands.get()  # blame
    batches.put(None)


def write(state):
    torch.save(state, "last.pt")


model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
threading.Thread(target=fill, daemon=True).start()
threading.Thread(target=write, args=(model.state_dict(),)).start()
open("onset", "w").close()
while (batch := batches.get()) is not None:
    model(batch).sum().backward()
    optimizer.step()
