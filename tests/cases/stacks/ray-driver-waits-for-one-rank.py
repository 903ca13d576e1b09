# /// case
# story = "The driver calls its ranks one after the other, so the first waits in all_reduce for one that has no call yet."
# ranks = 0
# needs = ["ray"]
# expect = "hang"
# causes = ["collective-mismatch"]
# offline = true
# ///
import os
import ray

ray.init(_node_ip_address="127.0.0.1", include_dashboard=False, num_cpus=2, num_gpus=0, object_store_memory=100_000_000)

@ray.remote
class Worker:
    def join(self, rank, path):
        import torch.distributed as dist
        dist.init_process_group("gloo", init_method=f"file://{path}", rank=rank, world_size=2)
    def step(self):
        import torch, torch.distributed as dist
        dist.all_reduce(torch.ones(4))

workers = [Worker.remote() for _ in range(2)]
ray.get([worker.join.remote(rank, os.path.abspath("store")) for rank, worker in enumerate(workers)])
ray.get([worker.step.remote() for worker in workers])
open("onset", "w").close()
for worker in workers:
    ray.get(worker.step.remote())  # blame
