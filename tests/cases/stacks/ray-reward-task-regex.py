# /// case
# story = "Rewards are scored by Ray tasks. One completion is a long run of digits with no closing brace, and the answer regex backtracks without end, while the driver polls with ray.wait."
# ranks = 0
# needs = ["ray"]
# expect = "hang"
# causes = ["busy-loop"]
# offline = true
# ///
import os
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
import re
import time

import numpy as np
import ray

ONSET = os.path.abspath("onset")
ANSWER = re.compile(r"boxed\{((?:\d+,?)+)\}")


@ray.remote
def reward(completion, truth):
    if len(completion) > 80:
        open(ONSET, "w").close()
    found = ANSWER.search(completion)  # blame
    return float(bool(found) and found[1].replace(",", "") == truth)


def generate(step, choice, index):
    time.sleep(0.02)
    if (step, index) == (25, 2):
        return "The answer is boxed{" + "3" * 96
    return f"The answer is boxed{{1,02{choice}}}"


ray.init(_node_ip_address="127.0.0.1", include_dashboard=False, num_cpus=2, num_gpus=0, object_store_memory=100_000_000)
rng, logits = np.random.default_rng(0), np.zeros(10)
for step in range(100):
    policy = np.exp(logits) / np.exp(logits).sum()
    choices = rng.choice(10, size=6, p=policy)
    pending = {reward.remote(generate(step, c, i), "1024"): c for i, c in enumerate(choices)}
    while pending:
        ready, _ = ray.wait(list(pending), timeout=1.0)
        for ref in ready:
            logits += 0.3 * ray.get(ref) * (np.eye(10)[pending.pop(ref)] - policy)
    if step % 5 == 0:
        print(f"step {step} p(correct) {policy[4]:.3f}", flush=True)
