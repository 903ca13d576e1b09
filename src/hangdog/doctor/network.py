"""Checks whether the interface and address settings fit this machine. No peer is contacted."""

import errno
import ipaddress
import socket
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import psutil

from ..model.checks import Check

_NODE_COUNTS = ("SLURM_JOB_NUM_NODES", "SLURM_NNODES", "GROUP_WORLD_SIZE", "PET_NNODES", "NNODES")
_EXACT_LISTS = ("GLOO_SOCKET_IFNAME", "TP_SOCKET_IFNAME")
_NCCL = "NCCL_SOCKET_IFNAME"
_LOCAL_ONLY = ("lo", "docker", "virbr", "veth")


def spans_nodes(env: Mapping[str, str]) -> bool:
    counts = (env.get(name, "").rpartition(":")[2] for name in _NODE_COUNTS)  # torchrun takes MIN:MAX
    return any(count.isdecimal() and int(count) > 1 for count in counts)


def usable_interfaces() -> dict[str, str]:
    """Return an address of each interface that is up, by name. Gloo and NCCL consider only those."""
    up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    found = {}
    for name, addresses in psutil.net_if_addrs().items():
        internet = [each.address for each in addresses if each.family in (socket.AF_INET, socket.AF_INET6)]
        if internet and name in up:
            found[name] = internet[0]
    return found


def interfaces(env: Mapping[str, str]) -> Check:
    usable = usable_interfaces()
    listing = "Up, with an address: " + (", ".join(f"{name} ({at})" for name, at in usable.items()) or "none") + "."
    best = next((name for name in usable if not name.startswith(_LOCAL_ONLY)), "lo")
    settings = [variable for variable in (_NCCL, *_EXACT_LISTS) if env.get(variable)]
    problems = [(variable, *problem) for variable in settings for problem in _problems(variable, env, list(usable))]
    if not problems:
        summary = ", ".join(f"{variable}={env[variable]}" for variable in settings) or "No interface is named"
        return Check("interfaces", "pass", f"{summary}. {listing}")
    fatal = any(fatal for _, fatal, _ in problems)
    summary = " ".join(f"{variable}={env[variable]} {text}." for variable, _, text in problems)
    exports = " ".join(dict.fromkeys(f"{variable}={best}" for variable, _, _ in problems))
    fix = f"Name the interface that reaches the other nodes, such as `export {exports}`."
    return Check("interfaces", "fail" if fatal else "warn", summary, fix, [listing])


class _Selection(NamedTuple):
    """Holds the network interfaces that a variable such as NCCL_SOCKET_IFNAME lists."""

    entries: list[str]
    exact: bool = True  # or else they are prefixes
    excluding: bool = False

    @classmethod
    def parse(cls, variable: str, value: str) -> "_Selection":
        if variable != _NCCL:
            return cls([entry for entry in value.split(",") if entry])
        listed = value.removeprefix("^")
        # NCCL reads what follows a colon as a port.
        entries = [entry.partition(":")[0] for entry in listed.removeprefix("=").split(",") if entry]
        return cls(entries, exact=listed.startswith("="), excluding=value.startswith("^"))

    def chosen(self, usable: list[str]) -> list[str]:
        return [name for name in usable if any(self._fits(entry, name) for entry in self.entries) != self.excluding]

    def missing(self, usable: list[str]) -> list[str]:
        wanted = () if self.excluding else dict.fromkeys(self.entries)
        return [entry for entry in wanted if not any(self._fits(entry, name) for name in usable)]

    def _fits(self, entry: str, name: str) -> bool:
        return name == entry if self.exact else name.startswith(entry)


def _problems(variable: str, env: Mapping[str, str], usable: list[str]) -> Iterator[tuple[bool, str]]:
    """Yield (is fatal, description) for each problem with the interfaces in a variable such as NCCL_SOCKET_IFNAME."""
    selection = _Selection.parse(variable, env[variable])
    chosen, missing = selection.chosen(usable), selection.missing(usable)
    if missing:  # NCCL skips an entry that matches nothing, while Gloo raises
        yield not (variable == _NCCL and chosen), f"names {', '.join(missing)}, which does not exist here or is not up"
    elif not chosen:
        yield True, "leaves no interface to use"
    if spans_nodes(env) and (local := [name for name in chosen if name.startswith(_LOCAL_ONLY)]):
        yield local == chosen, f"lets in {', '.join(local)}, which other nodes cannot reach"


def address(env: Mapping[str, str]) -> Check:
    host, port = env.get("MASTER_ADDR"), env.get("MASTER_PORT")
    if port and not (port.strip().isdecimal() and int(port) < 65536):
        return Check("address", "fail", f"MASTER_PORT={port} is not a port.", "Run `export MASTER_PORT=29500`.")
    found = _resolve(host) if host else []
    name_master = "Set MASTER_ADDR to a name or address of node 0 that every node can reach, without a port."
    if host and not found:
        return Check("address", "fail", f"MASTER_ADDR={host} does not resolve to an address.", name_master)
    if spans_nodes(env) and _loopback(found):
        summary = f"MASTER_ADDR={host} is {found[0]} here, which leads to node 0 only on node 0."
        return Check("address", "warn", summary, name_master)
    if port and (not found or _loopback(found) or {*found} & {*usable_interfaces().values()}) and _taken(int(port)):
        fix = f"End the job that holds it (see `ss -ltnp sport = :{port}`), or choose another MASTER_PORT."
        return Check("address", "warn", f"MASTER_PORT={port} is already in use on this machine.", fix)
    if spans_nodes(env) and not env.get("GLOO_SOCKET_IFNAME"):
        own = _resolve(name := socket.gethostname())
        if not own or _loopback(own):
            summary = (
                f"This node's name, {name}, resolves to {own[0] if own else 'nothing'}, so Gloo listens on loopback."
            )
            return Check("address", "warn", summary, "Set GLOO_SOCKET_IFNAME, or correct the name in /etc/hosts.")
    return Check("address", "pass", f"MASTER_ADDR={host} is {found[0]}." if host else "MASTER_ADDR is not set.")


def _resolve(host: str) -> list[str]:
    try:
        return [str(entry[4][0]) for entry in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]
    except (socket.gaierror, UnicodeError):
        return []


def _loopback(addresses: list[str]) -> bool:
    return bool(addresses) and all(ipaddress.ip_address(each).is_loopback for each in addresses)


def _taken(port: int) -> bool:
    with socket.socket() as trial:
        trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # as the store does; without listen it bars nobody
        try:
            trial.bind(("127.0.0.1", port))
        except OSError as error:
            return error.errno == errno.EADDRINUSE
    return False
