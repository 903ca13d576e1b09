"""Reads facts about this machine from /proc, /sys and /dev. Nothing here raises: None means unreadable."""

import os
import struct
from pathlib import Path
from typing import Literal, NamedTuple

from ...model.gpus import pci_slot

ROOT = Path("/")

Iommu = Literal["off", "passthrough", "translating"]

_FIRST_EXTENDED_CAPABILITY = 0x100
_ACS_CAPABILITY = 0x000D
_ACS_ACTIVE = 0b1101  # source validation, request redirect, completion redirect
_HYPERVISORS = ("qemu", "kvm", "vmware", "virtual machine", "virtualbox", "xen", "google compute engine")


class Space(NamedTuple):
    size: int  # bytes
    used: int


def read_text(path: Path) -> str:
    """Return a file's stripped text, or an empty string if it is missing or cannot be read."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def shared_memory(root: Path = ROOT) -> Space | None:
    """Return the size and use of /dev/shm. A size of 0 means that it has no limit of its own."""
    try:
        found = os.statvfs(root / "dev/shm")
    except OSError:
        return None
    return Space(found.f_blocks * found.f_frsize, (found.f_blocks - found.f_bavail) * found.f_frsize)


def is_virtual(root: Path = ROOT) -> bool:
    if "hypervisor" in read_text(root / "proc/cpuinfo").split() or read_text(root / "sys/hypervisor/type"):
        return True
    # Arm has no such CPU flag.
    maker = " ".join(read_text(root / "sys/class/dmi/id" / name) for name in ("sys_vendor", "product_name")).lower()
    return any(name in maker for name in _HYPERVISORS) or ("amazon ec2" in maker and "metal" not in maker)


def iommu_mode(bus_id: str, root: Path = ROOT) -> Iommu | None:
    """Return how the IOMMU treats a PCI device's transfers, or None if the kernel does not say."""
    device = _pci_device(bus_id, root)
    if not device:
        return None
    if not os.path.lexists(device / "iommu_group"):
        return "off"
    if kind := read_text(device / "iommu_group/type"):
        return "passthrough" if kind == "identity" else "translating"
    # Older kernels have no such file, and their default depends on how they were built.
    return "passthrough" if {"iommu=pt", "iommu.passthrough=1"} & {*read_text(root / "proc/cmdline").split()} else None


def acs_bridges(bus_id: str, root: Path = ROOT) -> list[str] | None:
    """Return the PCI bridges above a device that have Access Control Services on. Without root, return None."""
    device = _pci_device(bus_id, root)
    if not device:
        return None
    found = []
    for bridge in device.parents:
        try:
            config = (bridge / "config").read_bytes()
        except FileNotFoundError:
            break
        except OSError:
            return None
        if len(config) < _FIRST_EXTENDED_CAPABILITY:
            return None
        if _acs_control(config) & _ACS_ACTIVE:
            found.append(bridge.name)
    return found


def _acs_control(config: bytes) -> int:
    """Return the ACS control register in a PCI configuration space, or 0 if it has none."""
    offset, seen = _FIRST_EXTENDED_CAPABILITY, set()
    while _FIRST_EXTENDED_CAPABILITY <= offset <= len(config) - 8 and offset not in seen:
        seen.add(offset)
        capability, link, _, control = struct.unpack_from("<4H", config, offset)
        if capability == _ACS_CAPABILITY:
            return int(control)
        offset = link >> 4 & ~3
    return 0


def _pci_device(bus_id: str, root: Path) -> Path | None:
    link = root / f"sys/bus/pci/devices/{pci_slot(bus_id)}.{bus_id.partition('.')[2] or 0}"
    return link.resolve() if os.path.exists(link) else None
