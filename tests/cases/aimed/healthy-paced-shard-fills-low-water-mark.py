# /// case
# story = "A shard is sent on a socket whose rate the kernel limits. The trainer has set SO_RCVLOWAT to the shard's size, so it sleeps in one read for about 12 s while the sender has nothing left to do."
# ranks = 0
# expect = "healthy"
# ///
import queue
import socket
import threading
import time

weight = 0.0


def train(steps):
    global weight
    for step in range(steps):
        error = weight - 3.0
        weight -= 0.05 * error
        print(f"step {step} loss {error * error:.4f}", flush=True)
        time.sleep(0.02)


SHARD = 34_000
listener = socket.create_server(("127.0.0.1", 0))
listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1000)
client = socket.create_connection(listener.getsockname())
served, _ = listener.accept()
served.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 200_000)
served.setsockopt(socket.SOL_SOCKET, 47, 2000)  # SO_MAX_PACING_RATE, bytes a second
client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, SHARD)
requests = queue.Queue()


def serve():
    while True:
        served.sendall(bytes(requests.get()))


threading.Thread(target=serve, daemon=True).start()
train(30)
requests.put(SHARD)
time.sleep(0.2)
print("shard of", len(client.recv(SHARD, socket.MSG_PEEK)), "bytes")
train(5)
print("done")
