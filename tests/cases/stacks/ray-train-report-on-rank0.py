# /// case
# story = "Only rank 0 reports its last metrics to Ray Train. That call is a barrier, and rank 1 has returned."
# ranks = 0
# needs = ["ray[train]"]
# expect = "hang"
# causes = ["collective-mismatch"]
# blame_ranks = [0]
# offline = true
# ///
import os
import time

import ray
import ray.train.torch
from ray.train import RunConfig, ScalingConfig

ONSET = os.path.abspath("onset")


def loop():
    import torch

    rank = ray.train.get_context().get_world_rank()
    model = ray.train.torch.prepare_model(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(40):
        loss = model(torch.randn(4, 8)).sum()
        loss.backward()
        optimizer.step()
        time.sleep(0.05)
    if rank == 0:  # blame
        open(ONSET, "w").close()
        ray.train.report({"loss": loss.item()})  # blame


ray.init(_node_ip_address="127.0.0.1", include_dashboard=False, num_cpus=3, num_gpus=0, object_store_memory=100_000_000)
where = RunConfig(storage_path=os.path.abspath("results"))
ray.train.torch.TorchTrainer(loop, scaling_config=ScalingConfig(num_workers=2), run_config=where).fit()
