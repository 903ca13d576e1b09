"""A rank without torch. At each step all meet at rank 0, until that finds the file `finish`."""

import os
import socket
import time
from pathlib import Path

import hangdog

RANK, SIZE, ATTEMPT = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "HANGDOG_ATTEMPT"))
PORT = int(os.environ["MASTER_PORT"]) + ATTEMPT


def connect():
    while True:
        try:
            return socket.create_connection((os.environ["MASTER_ADDR"], PORT))
        except ConnectionRefusedError:
            time.sleep(0.2)


def receive(peer):
    if not (word := peer.recv(1)):
        raise ConnectionError("Connection closed by peer")
    return word


if RANK:
    peers = [connect()]
else:
    server = socket.create_server(("", PORT))
    peers = [server.accept()[0] for _ in range(SIZE - 1)]
word = b"+"
while word == b"+":
    if RANK:
        peers[0].sendall(b"+")
        word = receive(peers[0])
    else:
        list(map(receive, peers))
        word = b"." if Path("finish").exists() else b"+"
        for peer in peers:
            peer.sendall(word)
    Path(f"ran-{ATTEMPT}.{RANK}.{socket.gethostname()}").touch()
    hangdog.progress()
    time.sleep(0.5)
