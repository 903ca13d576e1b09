# /// case
# story = "A scoring thread runs in a copy of the request's context and, after 8 s, answers on the queue that it finds in a context variable."
# ranks = 0
# expect = "healthy"
# ///
import contextvars
import queue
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


reply_to = contextvars.ContextVar("reply_to")


def score():
    time.sleep(8)
    reply_to.get().put(0.9)


def request():
    replies = queue.Queue()
    token = reply_to.set(replies)
    threading.Thread(target=contextvars.copy_context().run, args=(score,)).start()
    reply_to.reset(token)
    return replies.get()


train(30)
print(request())
train(5)
print("done")
