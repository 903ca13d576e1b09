# /// case
# story = "The driver's task depends on the result of a threaded actor, whose call takes its own lock twice."
# ranks = 0
# needs = ["ray"]
# expect = "hang"
# causes = ["lock-cycle"]
# offline = true
# ///
import os, threading
import ray

ONSET = os.path.abspath("onset")
ray.init(_node_ip_address="127.0.0.1", include_dashboard=False, num_cpus=2, num_gpus=0, object_store_memory=100_000_000)

@ray.remote(max_concurrency=2)
class Buffer:
    def __init__(self):
        self.lock = threading.Lock()
    def size(self):
        with self.lock:  # blame
            return 0
    def sample(self):
        with self.lock:
            open(ONSET, "w").close()
            return self.size()

@ray.remote
def learn(batch):
    return batch

buffer = Buffer.options(name="replay").remote()
ray.get(learn.remote(buffer.sample.remote()))
