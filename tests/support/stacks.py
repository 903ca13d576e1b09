"""Running the stacks that only slow tests need."""

import shutil
from importlib.util import find_spec

import pytest

from tests.support import network

# Ray asks cloud metadata addresses even with its usage statistics off, so it gets no network but loopback.
OFFLINE = ("unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "offline")

_MODULES = {"ray[train]": "ray", "hydra-submitit-launcher": "submitit", "wandb==0.27.0": "wandb"}
_OPTIONAL = {"ray", "jax", "optax", "mpi4py", "uv", "submitit", "datasets", "decord", "loguru"}
_OPTIONAL |= {"h5py", "polars", "wandb"}


def require(*needs, offline=False):
    """Skips unless those packages of the group `stacks` are there."""
    modules = {_MODULES.get(each, each) for each in needs} & _OPTIONAL
    if not all(map(find_spec, modules)):
        pytest.skip("needs the dependency group `stacks`")
    if "mpi4py" in modules and not shutil.which("mpirun"):
        pytest.skip("needs Open MPI")
    if offline:
        network.require("ip", "unshare")


def private_home(folder):
    """The environment in which Ray keeps to this folder, reports nothing, and does not look for a cloud."""
    (folder / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_worker_niceness": "0"}
    return {"HOME": str(folder), "RAY_TMPDIR": str(folder), **quiet}
