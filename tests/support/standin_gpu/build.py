"""Compiles the stand-in's libraries with g++, once for each torch, into the user's cache folder."""

import fcntl
import functools
import hashlib
import importlib.util
import os
import re
import subprocess
from pathlib import Path

NATIVE = Path(__file__).with_name("native")
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hangdog-tests"
COMPILER = ("g++", "-std=c++20", "-O1", "-fPIC", "-shared", "-pthread", "-Wall", "-Wno-deprecated-declarations")
HEADERS = ("nvidia/cu13/include", "nvidia/nccl/include", "torch/include")
_FIND_TORCH = "import importlib.util; print(importlib.util.find_spec('torch').origin)"


def has_cuda_torch():
    """Return whether this Python's torch is a CUDA build, without importing it."""
    spec = importlib.util.find_spec("torch")
    return bool(spec and spec.origin) and (Path(spec.origin).parent / "lib/libtorch_cuda.so").exists()


@functools.cache
def for_torch(python):
    """Return the libraries for the torch of that Python. The first is to be preloaded, and loads the others."""
    torch = Path(subprocess.check_output([python, "-c", _FIND_TORCH], text=True).strip()).parent
    site = torch.parent
    release = (torch / "version.py").read_text()
    includes = [f"-isystem{site / each}" for each in HEADERS]

    def runtime_flags(folder):
        _check_headers(site)
        (folder / "stubs.cpp").write_text(_stubs(torch))
        (folder / "libnvidia-ml.so.1").unlink(missing_ok=True)
        (folder / "libnvidia-ml.so.1").symlink_to("libcuda.so.1")
        return [*includes, folder / "stubs.cpp", "-ldl"]

    def kernel_flags(_):
        return [*includes, f"-L{torch / 'lib'}", "-lc10", "-lc10_cuda", "-ltorch_cpu"]

    return (
        _library("libcuda.so.1", ["runtime.cpp", "nccl.cpp", "nvml.cpp"], runtime_flags, release),
        _library("libstandin_kernels.so", ["kernels.cpp"], kernel_flags, release),
    )


def _library(name, sources, flags, release=""):
    """Return the path of a library, which is compiled unless the cache has it. `flags` is given its folder."""
    inputs = [*(NATIVE / each for each in sources), NATIVE / "standin.hpp"]
    digest = hashlib.sha256(release.encode() + b"".join(each.read_bytes() for each in inputs)).hexdigest()
    library = CACHE / f"standin-{digest[:16]}" / name
    library.parent.mkdir(parents=True, exist_ok=True)
    with open(library.with_name("lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            draft = library.with_name("draft")
            command = [*COMPILER, f"-Wl,-soname,{name}", "-o", draft, *inputs[:-1], *flags(library.parent)]
            subprocess.run(command, check=True)
            draft.replace(library)
    return library


def _check_headers(site):
    if not (site / HEADERS[0] / "crt").is_dir():
        raise RuntimeError(f"the stand-in needs CUDA's headers in {site}: pip install 'cuda-toolkit[cccl,crt]'")


def _stubs(torch):
    """Return C++ source with a weak definition of all that torch imports, so that no call reaches a real library."""
    listed = subprocess.check_output(["nm", "-D", "--undefined-only", *sorted(torch.glob("lib/*.so"))], text=True)
    lines = ["#include <cstdio>", 'extern "C" int standin_launch();']
    for name in sorted(set(re.findall(r"(?m)^ +[Uw] (\w+)", listed))):
        refusal = f'fputs("standin: {name} is not supported\\n", stderr); return'
        if re.match(r"cublas.*([Gg]em[mv]|[Dd]ot|trsm|Batched|Matmul$)", name):
            body = "return standin_launch();"
        elif name.startswith("cublas"):
            body = "return 0;"
        elif re.match(r"cu(da)?[A-Z]", name) and not name.startswith("cuFile"):
            body = f"{refusal} 801;"  # cudaErrorNotSupported
        elif name.startswith("nccl"):
            body = f"{refusal} 5;"  # ncclInvalidUsage
        else:
            continue
        lines.append(f'extern "C" __attribute__((weak)) int {name}() {{ {body} }}')
    return "\n".join(lines) + "\n"
