# /// case
# story = "A log filter's pattern backtracks on a side thread, and the main thread never gets the GIL again."
# ranks = 0
# causes = ["busy-loop"]
# must_say = ["holds the GIL", "pattern"]
# ///
import re
import threading
import time

WORDS = re.compile(r"(\w+\s?)*$")


def redact(line):
    WORDS.match(line)  # blame


open("onset", "w").close()
threading.Timer(0.5, redact, ["a" * 60 + "!"]).start()
for step in range(10_000):
    time.sleep(0.05)
