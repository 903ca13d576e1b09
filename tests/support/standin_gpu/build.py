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
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hangdog-standin-gpu"
COMPILER = ("g++", "-std=c++20", "-O1", "-fPIC", "-pthread", "-Wall", "-Wno-deprecated-declarations")
DRIVER = ("device.cpp", "driver.cpp", "nvml.cpp")
HEADERS = ("nvidia/cu13/include", "nvidia/nccl/include", "torch/include")
_FIND_TORCH = "import importlib.util; print(importlib.util.find_spec('torch').origin)"


def has_cuda_torch():
    """Return whether this Python's torch is a CUDA build, without importing it."""
    spec = importlib.util.find_spec("torch")
    return bool(spec and spec.origin) and (Path(spec.origin).parent / "lib/libtorch_cuda.so").exists()


@functools.cache
def driver():
    """Return the folder of a library that is the driver and NVML alone. It needs nothing but g++."""
    return _link("libcuda.so.1", [_compile(NATIVE / each) for each in DRIVER]).parent


@functools.cache
def for_torch(python):
    """Return the libraries for the torch of that Python. The first is to be preloaded, and loads the second."""
    torch = Path(subprocess.check_output([python, "-c", _FIND_TORCH], text=True).strip()).parent
    release = (torch / "version.py").read_text()

    def compile_for_torch(source):
        return _compile(source, release, lambda: _includes(torch.parent))

    stubs = _cached("stubs.cpp", release, lambda draft: draft.write_text(_stubs(torch)))
    objects = [_compile(NATIVE / each) for each in DRIVER]
    objects += map(compile_for_torch, (NATIVE / "runtime.cpp", NATIVE / "nccl.cpp", stubs))
    kernels = compile_for_torch(NATIVE / "kernels.cpp")
    torch_libraries = (f"-L{torch / 'lib'}", "-lc10", "-lc10_cuda", "-ltorch_cpu")
    return _link("libcuda.so.1", objects), _link("libstandin_kernels.so", [kernels], *torch_libraries)


def _compile(source, release="", flags=list):
    def make(draft):
        subprocess.run([*COMPILER, *flags(), "-c", "-o", draft, source], check=True)

    return _cached(f"{source.stem}.o", release + source.read_text() + (NATIVE / "standin.hpp").read_text(), make)


def _link(name, objects, *flags):
    def make(draft):
        subprocess.run([*COMPILER, "-shared", f"-Wl,-soname,{name}", "-o", draft, *objects, *flags], check=True)
        if name == "libcuda.so.1":
            subprocess.run(["ln", "-sf", name, draft.with_name("libnvidia-ml.so.1")], check=True)

    return _cached(name, str(objects), make)


def _cached(name, inputs, make):
    """Return the path of a file that follows from the text `inputs`. If it is not there yet, `make` writes it."""
    digest = hashlib.sha256(f"{name}{inputs}{Path(__file__).read_text()}".encode()).hexdigest()
    path = CACHE / digest[:16] / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path.with_name("lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            make(path.with_name("draft"))
            path.with_name("draft").replace(path)
    return path


def _includes(site):
    if not (site / HEADERS[0] / "crt").is_dir():
        raise RuntimeError(f"the stand-in needs CUDA's headers in {site}: pip install 'cuda-toolkit[cccl,crt]'")
    return [f"-isystem{site / each}" for each in HEADERS]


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
