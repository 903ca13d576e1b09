"""Puts the simulated backend in place of the one named by SIMULATED_BACKEND, once a job has imported torch."""

import importlib.machinery
import os
import sys


def register(c10d):
    import simulated_nccl_backend

    name, backends = os.environ["SIMULATED_BACKEND"], c10d.Backend
    backends._ensure_backend_registered(name)
    backends._plugins[name.upper()] = backends._BackendPlugin(simulated_nccl_backend.create, True)
    backends.backend_capability[name] = ["cpu"]
    backends.backend_type_map[name] = backends.backend_type_map["nccl"]  # DDP casts whatever is of Gloo's type to it


class Finder:
    def find_spec(self, name, path=None, target=None):
        if name != "torch":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name)  # a library may look torch up long before its import
        if spec is not None:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (execute(module), register(module.distributed.distributed_c10d))
        return spec


sys.meta_path.insert(0, Finder())
