# /// case
# story = "A collector actor feeds the learner through ray.util.queue.Queue. Its method raises on a truncated episode; the driver keeps the reference but never gets it, and waits on the empty queue."
# ranks = 0
# needs = ["ray"]
# expect = "hang"
# causes = ["producer-gone", "worker-died", "rank-exception"]
# offline = true
# ///
import os
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
import time

import numpy as np
import ray
from ray.util.queue import Queue

ONSET = os.path.abspath("onset")


@ray.remote(num_cpus=1)
class Collector:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def play(self, episode):
        time.sleep(0.05)
        states = self.rng.normal(size=(32, 4))
        if episode == 50:
            open(ONSET, "w").close()
            return {"states": states, "truncated": True}
        return {"states": states, "returns": states.sum(axis=1)}

    def run(self, queue, episodes):
        for episode in range(episodes):
            result = self.play(episode)
            queue.put((result["states"], result["returns"]))  # blame
        queue.put(None)


ray.init(_node_ip_address="127.0.0.1", include_dashboard=False, num_cpus=2, num_gpus=0, object_store_memory=100_000_000)
replay = Queue(maxsize=4)
collector = Collector.remote(0)
collecting = collector.run.remote(replay, 200)  # blame
value, step = np.zeros(4), 0
while (batch := replay.get()) is not None:  # blame
    states, returns = batch
    error = states @ value - returns
    value -= 0.05 * states.T @ error / len(error)
    step += 1
    if step % 10 == 0:
        print(f"step {step} value loss {np.mean(error**2):.4f}", flush=True)
ray.get(collecting)
