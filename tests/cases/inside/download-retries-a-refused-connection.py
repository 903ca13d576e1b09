# /// case
# story = "A download retries for ever, without a word, on a socket that nobody serves."
# ranks = 0
# causes = ["busy-loop"]
# must_say = ["FileNotFoundError"]
# ///
import socket
import time


def download():
    while True:
        try:
            with socket.socket(socket.AF_UNIX) as client:
                return client.connect("shards.sock")  # blame
        except OSError:
            time.sleep(0.5)


open("onset", "w").close()
download()
