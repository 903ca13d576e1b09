# /// case
# story = "A ZeroMQ context is ended while a message waits for a peer that never came."
# ranks = 0
# needs = ["pyzmq"]
# causes = ["blocked-io"]
# fix_says = "linger"
# ///
import zmq

context = zmq.Context()
with context.socket(zmq.PUSH) as metrics:
    metrics.connect("ipc://collector.sock")
    metrics.send(b"loss")
open("onset", "w").close()
context.term()  # blame
