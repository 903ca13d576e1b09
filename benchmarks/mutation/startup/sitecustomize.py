"""Starts in each Python of a mutant. It makes imports cheaper, and has each rank leave a digest of its replica."""

import atexit
import gc
import hashlib
import os
import sys

replicated = []


def keep_replica(parent, name, module):
    if name == "module" and isinstance(parent, torch.nn.parallel.DistributedDataParallel):
        replicated.extend(module.parameters())


def write_digest():
    if replicated and os.getpid() == PID:
        weights = b"".join(each.detach().flatten().view(torch.uint8).numpy().tobytes() for each in replicated)
        with open(f"replica-{os.environ['RANK']}.txt", "w") as file:
            file.write(hashlib.sha256(weights).hexdigest())


sys.modules.update(dict.fromkeys(os.environ.get("MUTATION_UNUSED", "").split()))
if "RANK" in os.environ and "MUTATION_RANK_PID" not in os.environ:  # A rank's own children are left alone.
    os.environ["MUTATION_RANK_PID"] = str(PID := os.getpid())
    gc.disable()
    import torch

    gc.freeze()
    gc.set_threshold(50_000)
    gc.enable()
    torch.nn.modules.module.register_module_module_registration_hook(keep_replica)
    if "STANDIN_DIR" not in os.environ:  # To read a GPU would be one more place to hang at.
        atexit.register(write_digest)
