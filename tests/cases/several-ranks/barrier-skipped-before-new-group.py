# /// case
# story = "Ranks that find no cache wait at a barrier for it to be built. One finds it, and goes on to make a group."
# ranks = 2
# expect = "hang"
# causes = ["rendezvous-incomplete"]
# ///
import os

import torch.distributed as dist


def set_up(cache):
    if not os.path.exists(cache):  # split
        dist.barrier()
    open("onset", "w").close()
    return dist.new_group(backend="gloo")


dist.init_process_group("gloo")
dist.barrier(set_up(["/missing", "/"][dist.get_rank()]))
