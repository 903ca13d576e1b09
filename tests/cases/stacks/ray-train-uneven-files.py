# /// case
# story = "Ray Train ranks split five files between them. Rank 1 runs out first and waits in ray.train.report, while rank 0 waits in the backward pass of its third file."
# ranks = 0
# needs = ["ray[train]"]
# expect = "hang"
# causes = ["uneven-data", "collective-mismatch"]
# offline = true
# ///
import os
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
import time

import ray
import ray.train.torch
import torch
from ray.train import RunConfig, ScalingConfig

ONSET = os.path.abspath("onset")


def batches(files):
    for seed in files:
        rows = torch.randn(160, 8, generator=torch.Generator().manual_seed(seed))
        for x in rows.split(8):
            time.sleep(0.05)
            yield x, x.sum(dim=1, keepdim=True)


def train_func(config):
    context = ray.train.get_context()
    files = config["files"][context.get_world_rank() :: context.get_world_size()]  # blame
    model = ray.train.torch.prepare_model(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=config["lr"])
    for epoch in range(3):
        for x, y in batches(files):  # split
            optimizer.zero_grad()
            loss = torch.nn.functional.mse_loss(model(x), y)
            loss.backward()  # blame
            optimizer.step()
        open(ONSET, "w").close()
        ray.train.report({"epoch": epoch, "loss": loss.item()})  # blame


ray.init(_node_ip_address="127.0.0.1", include_dashboard=False, num_cpus=3, num_gpus=0, object_store_memory=100_000_000)
trainer = ray.train.torch.TorchTrainer(
    train_func,
    train_loop_config={"files": list(range(5)), "lr": 0.01},
    scaling_config=ScalingConfig(num_workers=2),
    run_config=RunConfig(storage_path=os.path.abspath("results")),
)
print(trainer.fit().metrics)
