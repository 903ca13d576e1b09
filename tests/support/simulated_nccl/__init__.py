"""NCCL without a GPU: runs a job on the backend in backend.cpp, with the stand-ins for NVML and the CUDA driver.

It needs torch 2.16 or later in the job's Python, and g++. The backend is built once, into that Python's prefix.
"""

import dataclasses
import fcntl
import hashlib
import importlib.metadata
import json
import os
import re
import subprocess
import sys
from pathlib import Path

from tests.support import cases, nvml

HERE = Path(__file__).parent
OLDEST_TORCH = (2, 16)
MOST_RANKS = 8
LAUNCH_QUEUE = 1000  # about what CUDA holds
# NCCL aborts at a time-out, so the group on which such a job expects one stays Gloo's.
CATCH_A_TIME_OUT = ("healthy-all-reduce-has-its-own-deadline", "healthy-group-deadline-shortened-after-warm-up")
_ASK = """
import importlib.metadata, importlib.util, json, sys, sysconfig
torch = importlib.util.find_spec("torch").submodule_search_locations[0]
print(json.dumps([importlib.metadata.version("torch"), torch, sysconfig.get_path("include"), sys.prefix]))
"""


def _installation(python):
    return json.loads(subprocess.run([python, "-c", _ASK], capture_output=True, check=True).stdout)


def is_available():
    """Return whether this Python has a torch that is new enough."""
    try:
        return tuple(map(int, importlib.metadata.version("torch").split(".")[:2])) >= OLDEST_TORCH
    except importlib.metadata.PackageNotFoundError:
        return False


def build(python):
    """The folder that holds the backend, and the stand-ins in `nvml/` and `driver/`."""
    version, torch, headers, prefix = _installation(python)
    sources = (HERE / "backend.cpp", HERE.parent / "nvml_stand_in.c", HERE.parent / "cuda_stand_in.c")
    contents = b"".join(path.read_bytes() for path in (*sources, HERE / "device.hpp"))
    digest = hashlib.sha256(version.encode() + contents).hexdigest()[:12]
    folder = Path(prefix) / f"simulated-nccl-{digest}"
    for part in ("nvml", "driver"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    shared = ("-shared", "-fPIC", "-o")
    # NDEBUG, as torch was built: its headers lay some classes out differently without it.
    compiler = ["g++", "-std=c++20", "-w", "-DNDEBUG"]
    backend = [*compiler, f"-I{torch}/include", f"-I{headers}", sources[0], f"-L{torch}/lib"]
    commands = (
        ["gcc", sources[1], *shared, folder / "nvml/libnvidia-ml.so.1"],
        ["gcc", sources[2], "-Wl,-soname,libcuda.so.1", *shared, folder / "driver/libcuda.so.1"],
        [*backend, "-ltorch_python", "-ltorch_cpu", "-lc10", *shared, folder / "simulated_nccl_backend.so"],
    )
    with open(folder / "built", "a+") as mark:
        fcntl.flock(mark, fcntl.LOCK_EX)
        if not os.path.getsize(mark.name):
            for command in commands:
                subprocess.run(command, check=True)
            mark.write("yes")
    return folder


def environment(folder, python, backend="nccl"):
    """The variables under which `backend` is the simulated one, for hangdog and its job. Each rank has its own GPU."""
    built, state = build(python), folder / "gpus"
    state.mkdir()
    (state / "driver").symlink_to(built / "driver")
    gpus = nvml.StandIn(state / "scenario")
    gpus.plug(MOST_RANKS)
    for index in range(MOST_RANKS):
        for call, idle in {"rates": "0 0", "power_mw": "110000"}.items():
            (state / f"{index}.{call}").write_text(idle)
            gpus.set(index, **{call: f"@{state}/{index}.{call}"})
    return {
        "SIMULATED_NCCL": str(state),
        "SIMULATED_BACKEND": backend,
        "NVML_SCENARIO": str(state / "scenario"),
        "LD_LIBRARY_PATH": str(built / "nvml"),
        "PYTHONPATH": f"{HERE}{os.pathsep}{built}",
    }


def has_ranks(case):
    """And can run here: a real kernel needs a GPU, and DeepSpeed's launcher is not installed."""
    can_run = "torch.cuda._sleep" not in case.source and "launcher" not in case.truth
    return can_run and (case.ranks > 1 or bool(re.search(r"init_process_group|strategy=", case.source)))


def adapted(case):
    """The case as it would be written for NCCL, with its tensors on the CPU, and under the name of its recording."""
    source = case.source.replace('init_process_group("gloo"', 'init_process_group("nccl"')
    source = source.replace(".cuda()", "").replace('device="cuda"', 'device="cpu"')
    if case.name in CATCH_A_TIME_OUT:
        source = source.replace("new_group(", 'new_group(backend="gloo", ')
    truth = case.truth | ({"launch_queue": LAUNCH_QUEUE} if ".cuda()" in case.source else {})
    return dataclasses.replace(case, name=f"simulated-{case.name}", source=source, truth=truth)


def run(case, folder, python=sys.executable, **options):
    backend = "nccl" if '"nccl"' in case.source else "gloo"  # a framework chooses Gloo by itself
    settings = environment(folder, python, backend) | {"LAUNCH_QUEUE": str(case.truth.get("launch_queue", 0))}
    return cases.run(case, folder, python=python, env=settings, **options)
