# /// case
# story = "The trainer polls a buffer whose filler has returned at an empty shard."
# ranks = 0
# causes = ["producer-gone"]
# must_say = ["filler"]
# ///
import threading
import time


class Buffer:
    def __init__(self, shards):
        self.items = []
        threading.Thread(target=self.fill, args=(shards,), name="filler").start()

    def fill(self, shards):
        for shard in shards:
            if not shard:
                return
            self.items.append(shard)

    def take(self):
        while not self.items:
            time.sleep(0.05)  # blame
        return self.items.pop()


buffer = Buffer([[1], [], [2]])
buffer.take()
open("onset", "w").close()
buffer.take()
