# /// case
# story = "A placement group asks for two GPUs on a cluster that has none."
# ranks = 0
# needs = ["ray"]
# expect = "hang"
# causes = ["resource-exhausted"]
# provable = false
# offline = true
# ///
import ray
from ray.util.placement_group import placement_group

ray.init(_node_ip_address="127.0.0.1", include_dashboard=False, num_cpus=2, num_gpus=0, object_store_memory=100_000_000)
group = placement_group([{"CPU": 1, "GPU": 1}] * 2)
open("onset", "w").close()
ray.get(group.ready())  # blame
