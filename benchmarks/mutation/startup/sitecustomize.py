"""Starts in each Python of a mutant. It makes imports cheaper, and has each rank leave a digest of its replica.

With MUTATION_RANKS, it imports the modules in MUTATION_IMPORTS once, and forks the ranks. Each goes on to the script,
so its stacks are those of a rank that torchrun has started. This process stays as their launcher.
"""

import atexit
import gc
import hashlib
import os
import sys

replicated = []


class InRank(Exception):
    """Takes a forked rank out of `multiprocessing`."""


def import_cheaply(names):
    gc.disable()
    for name in names:
        __import__(name)
    gc.freeze()
    gc.set_threshold(50_000)
    gc.enable()


def fork_ranks(count):
    """Return in each rank, and never in the launcher. hangdog learns of exits from `multiprocessing`, as is usual."""
    import multiprocessing.popen_fork

    import launch

    class Forked(multiprocessing.popen_fork.Popen):
        def _launch(self, _process):
            self.pid, self.sentinel = os.fork(), None
            if not self.pid:
                raise InRank

    class Rank(multiprocessing.Process):
        _Popen = Forked

    ranks = [Rank() for _ in range(count)]
    try:
        for number, rank in enumerate(ranks):
            os.environ.update(launch.variables(number, count))
            rank.start()
    except InRank:
        multiprocessing.process._children.clear()
    else:
        os._exit(launch.wait_for([rank._popen for rank in ranks]))


def keep_replica(parent, name, module):
    if name == "module" and isinstance(parent, sys.modules["torch"].nn.parallel.DistributedDataParallel):
        replicated.extend(module.parameters())


def write_digest(pid):
    if replicated and os.getpid() == pid:
        as_bytes = (each.detach().flatten().view(sys.modules["torch"].uint8).numpy() for each in replicated)
        with open(f"replica-{os.environ['RANK']}.txt", "w") as file:
            file.write(hashlib.sha256(b"".join(as_bytes)).hexdigest())


sys.modules.update(dict.fromkeys(os.environ.get("MUTATION_UNUSED", "").split()))
forked = int(os.environ.pop("MUTATION_RANKS", 0))
if forked or "RANK" in os.environ:
    import_cheaply(os.environ.pop("MUTATION_IMPORTS", "").split())  # A rank's own children import nothing.
if forked:
    fork_ranks(forked)
if "RANK" in os.environ and "torch" in sys.modules and "STANDIN_DIR" not in os.environ:  # To read a GPU could hang.
    sys.modules["torch"].nn.modules.module.register_module_module_registration_hook(keep_replica)
    atexit.register(write_digest, os.getpid())
