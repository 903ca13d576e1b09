# /// case
# story = "A parameter server thread listens with TCP_DEFER_ACCEPT, but speaks first. The trainer waits for its greeting and the server waits in accept, until the kernel lets the connection through after 7 s."
# ranks = 0
# expect = "healthy"
# ///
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
server.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, 7)


def serve():
    connection, _ = server.accept()
    with connection:
        connection.sendall(b"version 12")


threading.Thread(target=serve).start()
train(30)
with socket.create_connection(server.getsockname()) as client:
    print(client.recv(32))
train(5)
print("done")
