# /// case
# story = "Rank 0 polls an asynchronous all_reduce that rank 1, which has gone on to a barrier, never issues."
# ranks = 2
# causes = ["collective-mismatch"]
# provable = false
# ///
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
side = dist.new_group()
open("onset", "w").close()
if dist.get_rank() == 0:  # blame
    work = dist.all_reduce(torch.ones(1), group=side, async_op=True)  # blame
    while not work.is_completed():
        time.sleep(0.01)
dist.barrier()
