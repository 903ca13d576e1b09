# /// case
# story = "Each rank waits for a helper thread that communicates, and the helpers' calls differ. Another thread waits for a server that has nothing to say."
# ranks = 2
# causes = ["collective-mismatch"]
# wrong_fix = ["server"]
# ///
import queue
import socket
import threading
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank, side, results = dist.get_rank(), dist.new_group(), queue.Queue()


def listen_for_commands():
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as client:
        results.put(client.recv(1))


def summarise(step):
    if step == 10 and rank == 0:
        dist.barrier()  # blame
    dist.all_reduce(torch.ones(1), group=side)  # blame
    results.put(step)


threading.Thread(target=listen_for_commands, daemon=True).start()
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(20):
    model(torch.ones(4)).backward()
    optimizer.step()
    if step == 10:
        open("onset", "w").close()
    threading.Thread(target=summarise, args=(step,)).start()
    results.get()
    time.sleep(0.02)
