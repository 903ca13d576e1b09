# /// case
# story = "The trainer sends a checkpoint to a receiver thread that waits for training to end before it reads. TCP_USER_TIMEOUT aborts the blocked send after about 8 s, and the checkpoint is kept on disk."
# ranks = 0
# expect = "healthy"
# ///
import pathlib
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


server = socket.create_server(("127.0.0.1", 0))
server.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
finished = threading.Event()


def receive():
    connection, _ = server.accept()
    with connection:
        finished.wait()


threading.Thread(target=receive).start()
train(30)
with socket.create_connection(server.getsockname()) as client:
    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 7500)
    try:
        client.sendall(bytes(32 << 20))
    except OSError:
        pathlib.Path("checkpoint.txt").write_text(str(weight))
train(5)
finished.set()
print("done")
