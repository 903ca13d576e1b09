# /// case
# story = "The loop runs in a daemon thread, and deadlocks. The main thread has given it 12 s, and then finishes."
# ranks = 0
# expect = "healthy"
# ///
import threading, time
import torch

model = torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
lock = threading.Lock()

def loop():
    for step in range(20):
        model(torch.randn(4, 8)).sum().backward()
        optimizer.step()
    with lock:
        with lock:
            pass

trainer = threading.Thread(target=loop, daemon=True)
trainer.start()
time.sleep(12)
print("out of time; keeping what there is")
