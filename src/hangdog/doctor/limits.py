"""Checks the limits that a job inherits: shared memory, descriptors, locked memory, CPU and memory."""

import math
import os
import resource
from collections.abc import Mapping
from pathlib import Path

import psutil

from ..collect.kernel import cgroup, machine
from ..fs import why_no_hard_links
from ..model.checks import Check, Outcome
from ..model.units import size
from .network import spans_nodes

SHM_NEEDED = 256 << 20  # less does not hold the two image batches that one worker prefetches
SHM_ADVISED = 900 << 20  # so that the 1 GiB which NVIDIA advises passes with a little in use
DESCRIPTORS_NEEDED = 512
DESCRIPTORS_ADVISED = 4096
MEMLOCK_ADVISED = 1 << 30
MEMORY_ADVISED = 2 << 30
LONGEST_TMPDIR = 107 - len("/pymp-12345678/listener-12345678")  # of what a socket's address holds

ENLARGE_SHM = (
    "Docker: `--shm-size=8g` or `--ipc=host`. Kubernetes: mount an emptyDir with `medium: Memory` on /dev/shm. "
    "Otherwise: `sudo mount -o remount,size=8G /dev/shm`."
)


def shared_memory(root: Path = machine.ROOT) -> Check:
    name, space = "shared-memory", machine.shared_memory(root)
    if not space or not os.access(root / "dev/shm", os.W_OK):
        fix = "Mount one: `sudo mkdir -p /dev/shm && sudo mount -t tmpfs -o size=8G,mode=1777 shm /dev/shm`."
        return Check(name, "fail", "/dev/shm is missing or cannot be written, so loader workers cannot start.", fix)
    if not space.size:
        return Check(name, "pass", "/dev/shm has no limit of its own.")
    free = space.size - space.used
    summary = f"/dev/shm has {size(free)} free of {size(space.size)}."
    if free >= SHM_ADVISED:
        return Check(name, "pass", summary)
    fix = "Remove what dead jobs left there (see `ls -lS /dev/shm`)." if space.size >= 2 * SHM_ADVISED else ENLARGE_SHM
    why = "Loader workers pass batches through it and die of a bus error when it is full. NCCL uses it too."
    return Check(name, "fail" if free < SHM_NEEDED else "warn", summary, fix, [why])


def tmpdir(env: Mapping[str, str]) -> Check:
    folder = next(filter(None, map(env.get, ("TMPDIR", "TEMP", "TMP"))), "/tmp")
    if len(os.fsencode(os.path.abspath(folder))) <= LONGEST_TMPDIR:
        return Check("tmpdir", "pass", f"{folder} is short enough for the workers' sockets.")
    summary = f"{folder} is too long for the workers' sockets, so a loader can wait for ever."
    return Check("tmpdir", "warn", summary, "Run `export TMPDIR=/tmp`, or name a short link to that folder.")


def hard_links(env: Mapping[str, str]) -> Check:
    wanted = Path(env.get("HANGDOG_DIR") or "hangdog-runs").absolute()
    folder = next(each for each in (wanted, *wanted.parents) if each.is_dir())
    if not (reason := why_no_hard_links(folder)):
        return Check("hard-links", "pass", f"{folder} has hard links, which the nodes of a job need to agree.")
    summary = f"{folder} has no hard links ({reason}), so with a run folder there each node would report alone."
    return Check("hard-links", "warn", summary, "Give `hangdog run` a `--dir` on NFS, Lustre or the like.")


def descriptors() -> Check:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    summary = f"A process may have {soft} files open (hard limit {hard})."
    if soft >= DESCRIPTORS_ADVISED:
        return Check("descriptors", "pass", summary)
    if hard >= DESCRIPTORS_ADVISED:
        fix = f"Run `ulimit -n {min(hard, 65536)}` before the job."
    else:
        fix = "Raise the hard limit: `--ulimit nofile=65536` in Docker, or `nofile` in /etc/security/limits.conf."
    why = "Each tensor that comes from a loader worker holds one for as long as it lives."
    return Check("descriptors", "fail" if soft < DESCRIPTORS_NEEDED else "warn", summary, fix, [why])


def memlock(env: Mapping[str, str], root: Path = machine.ROOT) -> Check:
    soft, hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if soft == resource.RLIM_INFINITY:
        return Check("memlock", "pass", "Locked memory is unlimited.")
    summary = f"Locked memory is limited to {size(soft) if soft >= 1 << 20 else f'{soft >> 10} KiB'}"
    if soft >= MEMLOCK_ADVISED:
        return Check("memlock", "pass", f"{summary}.")
    if env.get("NCCL_IB_DISABLE") == "1" or not any(root.glob("dev/infiniband/uverbs*")):
        return Check("memlock", "pass", f"{summary}, which is enough without InfiniBand.")
    if hard == resource.RLIM_INFINITY:
        fix = "Run `ulimit -l unlimited` before the job; under Slurm, also pass `--propagate=NONE`."
    else:
        fix = "Use `--ulimit memlock=-1` in Docker, or set `memlock unlimited` in /etc/security/limits.conf."
    status: Outcome = "fail" if spans_nodes(env) else "warn"
    return Check("memlock", status, f"{summary}, too little for NCCL to register its InfiniBand buffers.", fix)


def cpu(env: Mapping[str, str], root: Path = machine.ROOT) -> Check:
    cores, quota = len(os.sched_getaffinity(0)), cgroup.cpu_quota(os.getpid(), root)
    allowed = math.ceil(min(quota or cores, cores))
    summary = f"Usable cores: {cores}, with " + (f"a CPU quota of {quota:g}." if quota else "no CPU quota.")
    asked = env.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    threads = int(asked) if asked.isdecimal() else cores
    if threads < 2 * allowed:
        return Check("cpu", "pass", summary)
    why = f"Each process may start {threads} compute threads, which spin while they wait for their turn."
    fix = f"Run `export OMP_NUM_THREADS={allowed}`, divided by the ranks on this node, or ask for more CPUs."
    return Check("cpu", "warn", summary, fix, [why])


def memory(root: Path = machine.ROOT) -> Check:
    host, group = psutil.virtual_memory(), cgroup.memory(os.getpid(), root)
    free, summary = host.available, f"{size(host.available)} of {size(host.total)} is available."
    if group and group.limit and group.limit < host.total:
        free = min(free, max(group.limit - group.used, 0))
        summary = f"{size(free)} is available under a cgroup limit of {size(group.limit)}."
    if group and group.oom_kills:
        why = f"Processes killed in this cgroup for lack of memory so far: {group.oom_kills}."
    elif free < MEMORY_ADVISED:
        why = "When it runs out the kernel kills a process, and the others wait for that one."
    else:
        return Check("memory", "pass", summary)
    fix = "Ask for more (`--mem` in Slurm, `--memory` in Docker, `limits.memory` in Kubernetes), or use fewer workers."
    return Check("memory", "warn", summary, fix, [why])
