"""Why this user may not read a process's memory, and what would allow it here."""

import os
import re
from pathlib import Path

from ..kernel import procfs

CAP_SYS_PTRACE = 19
NEXT_TIME = "`hangdog run` needs no such permission."


def advice(pid: int, root: Path = Path("/")) -> str:
    def field(process: object, name: str) -> str:
        found = re.search(rf"^{name}:\s+(\w+)", procfs.read(f"{root}/proc/{process}/status") or "", re.M)
        return found[1] if found else "0"

    scope = (procfs.read(f"{root}/proc/sys/kernel/yama/ptrace_scope") or "0").strip()
    capable = int(field("self", "CapEff"), 16) >> CAP_SYS_PTRACE & 1
    sudo = f'run `sudo env "PATH=$PATH" hangdog attach {pid}`'
    if scope == "3":
        way = "kernel.yama.ptrace_scope is 3, which forbids it to everyone until a reboot"
    elif not capable and "KUBERNETES_SERVICE_HOST" in os.environ:
        way = "attach from `kubectl debug -it POD --target=CONTAINER --profile=general`, which has SYS_PTRACE"
    elif not capable and field("self", "Uid") != "0" and field("self", "Uid") != field(pid, "Uid"):
        way = f"the job belongs to another user, so attach as that user or {sudo}"
    elif not capable and any((root / mark).exists() for mark in (".dockerenv", "run/.containerenv")):
        way = "this container lacks SYS_PTRACE, so attach from `docker exec --privileged -u 0 CONTAINER`"
    elif field("self", "Seccomp") == "2" and (capable or scope == "0"):
        way = "a seccomp filter forbids it, so attach from outside this sandbox or container"
    elif scope != "0" and not capable:
        way = f"kernel.yama.ptrace_scope is {scope}, so {sudo}, or have it set to 0"
    else:
        way = "a security module such as SELinux or AppArmor may forbid it" if capable else sudo
    return f"Reading the job's memory (ptrace) was denied, so its Python stacks were not seen: {way}. {NEXT_TIME}"
