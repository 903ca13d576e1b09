# /// case
# story = "A handler logs to a queue, and its signal comes while the main thread has the lock of that queue."
# ranks = 0
# causes = ["lock-cycle"]
# fix_says = "signal handler"
# ///
import queue
import signal

events = queue.Queue()
signal.signal(signal.SIGUSR1, lambda *_: events.put("checkpoint"))  # blame
open("onset", "w").close()
with events.mutex:
    signal.raise_signal(signal.SIGUSR1)
