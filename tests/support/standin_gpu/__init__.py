"""Stand-in GPUs, over which the CUDA build of torch runs on a CPU. docs/internals.md says how they work.

    @standin_gpu.needs_cuda_torch
    def test_something(tmp_path):
        with watched(tmp_path, SOURCE, ranks=2, env=standin_gpu.environment(tmp_path)) as job: ...

From a shell, it is `python -m tests.support.standin_gpu COMMAND...`.
"""

import os
import sys
import tempfile
from pathlib import Path

import pytest

from . import build

JOBS = Path(__file__).with_name("jobs")

needs_cuda_torch = pytest.mark.needs_cuda_torch  # conftest.py skips such a test under a CPU build.


def environment(folder, python=sys.executable, *, gpus=None, spin=None, queue=None, network=None, log=None, count=None):
    """Return the variables that give a command, and all that it starts, GPUs for the torch of that Python.

    The GPUs keep their state in a new folder inside `folder`. An option that is left out is taken from
    the variable of its name, such as STANDIN_GPUS, or else has the default that is given here.

    gpus: how many there are (2).
    spin: a thread that waits for a GPU spins, as on hardware, and does not nap (no).
    queue: the operators that a stream holds before a launch blocks (1024).
    network: NCCL reports a peer that has died, as between nodes, and is not silent as over NVLink (no).
    log: print a line for each new context (no).
    count: count calls, for `standin_counts()` in libcuda.so.1 (no).
    """
    libraries = build.for_torch(python)
    options = {"GPUS": gpus, "SPIN": spin, "QUEUE": queue, "NETWORK": network, "LOG": log, "COUNT": count}
    searched = [*(str(each.parent) for each in libraries), os.environ.get("LD_LIBRARY_PATH")]
    return {f"STANDIN_{name}": str(int(value)) for name, value in options.items() if value is not None} | {
        "STANDIN_DIR": tempfile.mkdtemp(prefix="gpus-", dir=folder),
        "LD_PRELOAD": str(libraries[0]),
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, searched)),
        "OMP_NUM_THREADS": "1",
        "TORCH_DISABLE_NATIVE_JIT": "1",  # Otherwise torch replaces some operators with Triton's.
    }
