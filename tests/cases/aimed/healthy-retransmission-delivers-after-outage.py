# /// case
# story = "A fault drill drops the packets to the trainer while it trains on buffered data. The link is whole again when the trainer reads, but TCP has backed off, and sends the lost manifest only about 12 s later."
# ranks = 0
# expect = "healthy"
# ///
import ctypes
import socket
import struct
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
publisher, _ = listener.accept()
drop_all = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0))
client.setsockopt(socket.SOL_SOCKET, 26, struct.pack("HP", 1, ctypes.addressof(drop_all)))  # SO_ATTACH_FILTER
publisher.sendall(b"shard-0002")
outage_ends = time.monotonic() + 14.5
while time.monotonic() < outage_ends:
    train(10)
client.setsockopt(socket.SOL_SOCKET, 27, 0)  # SO_DETACH_FILTER
print("next:", client.recv(64))
train(5)
print("done")
