# /// case
# story = "A fault drill cuts off the parameter server with a socket filter that drops all packets. The trainer waits for its reply until TCP keep-alive gives up after 11 s, and goes on with local weights."
# ranks = 0
# expect = "healthy"
# ///
import ctypes
import socket
import struct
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


listener = socket.create_server(("127.0.0.1", 0))
client = socket.create_connection(listener.getsockname())
served, _ = listener.accept()
threading.Thread(target=served.recv, args=(1,), daemon=True).start()
train(30)
drop_all = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0))
served.setsockopt(socket.SOL_SOCKET, 26, struct.pack("HP", 1, ctypes.addressof(drop_all)))  # SO_ATTACH_FILTER
client.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 5)
client.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 2)
client.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 3)
client.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
try:
    client.recv(8)
except TimeoutError:
    print("server lost, keeping local weights")
train(5)
print("done")
