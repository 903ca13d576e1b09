"""Reads the options of a launcher that runs once on each node, under torchrun's names for them."""

import contextlib
import os
import re
from collections.abc import Mapping, Sequence

from ..deadline import within

READ_S, LONGEST_CONFIG = 10.0, 1 << 16
_VALUE = r"[\w.:\[\]-]+"
_ACCELERATE = {
    "nnodes": "num_machines",
    "node_rank": "machine_rank",
    "master_addr": "main_process_ip",
    "master_port": "main_process_port",
}
_SHORT = {"nnodes": "nn(?:o|od|ode)?", "nproc_per_node": "nproc(?:[-_]per)?"}  # torchrun takes any unique beginning


class LauncherOptions:
    def __init__(self, environment: Mapping[str, str], command: Sequence[str]) -> None:
        self._environment = environment
        self._text = " ".join(command)  # they may be inside a `bash -c` string
        self._is_torchrun = bool(re.search(r"torchrun|torch\.distributed\.(?:run|launch)", self._text))
        self._config = self._accelerate_config()

    def get(self, name: str) -> str | None:
        other = _ACCELERATE.get(name, name)
        short = self._is_torchrun and name in _SHORT and self._flag(_SHORT[name])
        configured = self._setting(other) if name in _ACCELERATE else None
        return self._flag(name, other) or short or self._environment.get(f"PET_{name.upper()}") or configured

    @property
    def nodes(self) -> int | None:
        """Return the launcher's number of nodes, or the most; None if unknown, or if one command starts all nodes."""
        way = self._flag("deepspeed_multinode_launcher") or self._setting("deepspeed_multinode_launcher")
        if way not in (None, "standard", "nossh"):
            return None
        if re.search(r" --no_ssh(?:\s|$)", self._text):  # DeepSpeed
            return number(self._flag("num_nodes"))
        return number((self.get("nnodes") or "").rpartition(":")[2])

    @property
    def least_nodes(self) -> int | None:
        """Return the fewest nodes with which an elastic job runs, or None for any other job."""
        least = number((self.get("nnodes") or "").partition(":")[0])
        return least if least and least < (self.nodes or 0) else None

    @property
    def is_static(self) -> bool:
        """Whether each node is told its index, and the first one hosts the rendezvous."""
        return self.get("rdzv_backend") in (None, "static")

    @property
    def index(self) -> int | None:
        return number(self.get("node_rank"))

    @property
    def address(self) -> str:
        host = self.get("master_addr") or self._environment.get("MASTER_ADDR")
        port = self.get("master_port") or self._environment.get("MASTER_PORT")
        return self.get("rdzv_endpoint") or (":".join(filter(None, (host, port))) if host else "")

    @property
    def ranks(self) -> tuple[int, ...]:
        each, index = number(self.get("nproc_per_node")), self.index
        return tuple(range(index * each, (index + 1) * each)) if self.is_static and each and index is not None else ()

    def _flag(self, *names: str, value: str = _VALUE) -> str | None:
        spellings = "|".join(re.sub(r"(?<!-)_", "[-_]", name) for name in names)
        given = re.search(rf"(?:^| )--(?:{spellings})(?:=| +)({value})(?:\s|$)", self._text)
        return given[1] if given else None

    def _setting(self, name: str) -> str | None:
        """Return a plain value from Accelerate's config file, where it looks the same in YAML and JSON."""
        found = re.search(rf"""(?m)(?:^|[{{,]) *"?{name}"? *: *["']?({_VALUE})""", self._config)
        return found[1] if found and found[1] != "null" else None

    def _accelerate_config(self) -> str:
        if not re.search(r"accelerate[ -]launch|accelerate\.commands\.launch", self._text):
            return ""
        variable = self._environment.get
        cache = variable("XDG_CACHE_HOME", os.path.join(variable("HOME", "~"), ".cache"))
        default = os.path.join(variable("HF_HOME", f"{cache}/huggingface"), "accelerate", "default_config.yaml")
        with contextlib.suppress(OSError):
            return within(READ_S, _read, os.path.expanduser(self._flag("config_file", value=r"\S+") or default))
        return ""


def _read(path: str) -> str:
    if not os.path.isfile(path):  # reading a pipe would take its contents from the job
        return ""
    with open(path, errors="replace") as file:
        return file.read(LONGEST_CONFIG)


def number(text: str | None) -> int | None:
    return int(text) if text and text.isdecimal() else None
