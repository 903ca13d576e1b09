# /// case
# story = "A first stage runs under elastic_launch with a monitor interval of 12 s. Its worker has returned, and waits on an event until the launcher's next poll has read the result."
# ranks = 0
# expect = "healthy"
# fools_a_guess = true
# ///
import time

from torch.distributed.launcher.api import LaunchConfig, elastic_launch

weight = 0.0


def train(steps):
    global weight
    for step in range(steps):
        error = weight - 3.0
        weight -= 0.05 * error
        print(f"step {step} loss {error * error:.4f}", flush=True)
        time.sleep(0.02)


def stage():
    train(30)
    return weight


config = LaunchConfig(
    min_nodes=1, max_nodes=1, nproc_per_node=1, run_id="stage", max_restarts=0, monitor_interval=12,
    rdzv_backend="c10d", rdzv_endpoint="127.0.0.1:0", local_addr="127.0.0.1", start_method="fork",
)
weight = elastic_launch(config, stage)()[0]
train(5)
print("done")
