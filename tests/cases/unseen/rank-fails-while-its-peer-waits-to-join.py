# /// case
# story = "A test for a rank above 0 keeps rank 0 from init_process_group. It fails at its first collective, and torchrun ends rank 1 at the rendezvous."
# ranks = 2
# expect = "crash"
# causes = ["rank-exception"]
# blame_ranks = [0]
# must_say = ["Rank 0 had not joined the process group, for which rank 1 waited"]
# ///
import os
import time

import torch.distributed as dist


def set_up():
    if int(os.environ["LOCAL_RANK"]) > 0:  # blame
        open("onset", "w").close()
        dist.init_process_group("gloo")


set_up()
while not os.path.exists("onset"):
    time.sleep(0.1)
time.sleep(1)
dist.barrier()
