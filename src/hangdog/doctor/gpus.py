"""Checks the GPUs, their driver, and the PCIe settings that peer-to-peer traffic depends on."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path

from ..collect.gpu.nvml import GpuWatcher
from ..collect.kernel import machine
from ..libraries.nvidia import NO_IOMMU, NO_P2P, REBOOT, RECOVER_IMEX, RESET, bad_driver, no_acs
from ..model.checks import Check
from ..model.gpus import Gpu, GpuReading
from .xids import recent_xids


def check(node: str, env: Mapping[str, str], until: float, root: Path = machine.ROOT) -> list[Check]:
    with closing(GpuWatcher(node)) as watcher:
        reading = watcher.sample(until - time.monotonic())
    checks, gpus = [devices(reading)], reading.gpus
    if gpus:
        checks.append(driver(gpus, env))
    if len(gpus) > 1:
        checks += [iommu(gpus, env, root), acs(gpus, env, root)]
    if gpus or reading.gaps:
        checks.append(recent_xids(gpus, root))
    return checks


def devices(reading: GpuReading) -> Check:
    gpus, gaps = reading.gpus, list(reading.gaps)
    if reading.refusal and "mismatch" in reading.refusal:
        fix = "Reboot the node: the driver was upgraded while its old kernel module was loaded."
        return Check("gpus", "fail", "The driver's library and kernel module differ in version.", fix, gaps)
    if gaps and all(gpu.silent for gpu in gpus):  # without persistence mode a healthy driver is slow to start
        return Check(
            "gpus", "warn", gaps[0], "Run `nvidia-smi`. If that fails or hangs too, reboot the node.", gaps[1:]
        )
    if not gpus:
        return Check("gpus", "pass", "There is no NVIDIA GPU to check.")
    return _broken(gpus, gaps) or _degraded(gpus, gaps) or _healthy(gpus, gaps)


def _broken(gpus: Sequence[Gpu], gaps: list[str]) -> Check | None:
    broken = [gpu for gpu in gpus if gpu.fault or gpu.silent]
    if not broken:
        return None
    summary = " ".join(f"GPU {gpu.index}: {gpu.fault or 'the driver does not answer'}." for gpu in broken)
    fix = _reset(broken) if all(" reset" in (gpu.fault or "") for gpu in broken) else REBOOT
    return Check("gpus", "fail", summary, fix, gaps)


def _degraded(gpus: Sequence[Gpu], gaps: list[str]) -> Check | None:
    degraded = [gpu for gpu in gpus if gpu.degraded or gpu.uncorrected_ecc]
    if not degraded:
        return None
    notes = (
        gpu.degraded or f"{gpu.uncorrected_ecc} uncorrected memory errors since its last reset" for gpu in degraded
    )
    summary = " ".join(f"GPU {gpu.index}: {note}." for gpu, note in zip(degraded, notes, strict=True))
    return Check("gpus", "warn", summary, RECOVER_IMEX if "IMEX" in summary else _reset(degraded), gaps)


def _healthy(gpus: Sequence[Gpu], gaps: list[str]) -> Check:
    models = ", ".join(f"{count} x {name}" for name, count in Counter(gpu.name for gpu in gpus).items())
    return Check("gpus", "pass", f"{models}, with no fault reported.", evidence=gaps)


def _reset(gpus: Sequence[Gpu]) -> str:
    return RESET.replace("INDEX", ",".join(str(gpu.index) for gpu in gpus))


def _p2p_off(env: Mapping[str, str]) -> bool:
    return env.get("NCCL_P2P_DISABLE") == "1" or env.get("NCCL_P2P_LEVEL") in ("LOC", "0")


def driver(gpus: Sequence[Gpu], env: Mapping[str, str]) -> Check:
    version, known = gpus[0].driver, bad_driver(gpus)
    if not known:
        return Check("driver", "pass", f"Driver {version} has no hang that hangdog knows of on these GPUs.")
    if known.workaround == NO_P2P and _p2p_off(env):
        return Check("driver", "pass", f"Driver {version} {known.problem}, but NCCL is told not to use them.")
    return Check("driver", "fail", f"Driver {version} {known.problem}.", known.remedy)


def _exempt(name: str, env: Mapping[str, str], root: Path) -> Check | None:
    if _p2p_off(env):
        return Check(name, "pass", "NCCL is told not to use peer-to-peer copies.")
    if machine.is_virtual(root):
        return Check(name, "pass", "This is a virtual machine, where that is the host's to set.")
    return None


def iommu(gpus: Sequence[Gpu], env: Mapping[str, str], root: Path) -> Check:
    if exempt := _exempt("iommu", env, root):
        return exempt
    modes = [machine.iommu_mode(gpu.bus_id, root) for gpu in gpus]
    evidence = [f"GPU {gpu.index} ({gpu.bus_id}): {mode or 'unknown'}" for gpu, mode in zip(gpus, modes, strict=True)]
    if "translating" in modes:
        summary = "The IOMMU translates the GPUs' addresses, which can hang peer-to-peer copies over PCIe."
        return Check("iommu", "warn", summary, NO_IOMMU, evidence)
    if None in modes:
        fix = "Look for the default domain type in `sudo dmesg | grep -i iommu`: it should be Passthrough."
        return Check("iommu", "unknown", "/sys does not give the IOMMU's mode.", fix, evidence)
    return Check("iommu", "pass", "The IOMMU does not translate the GPUs' addresses.", evidence=evidence)


def acs(gpus: Sequence[Gpu], env: Mapping[str, str], root: Path) -> Check:
    if exempt := _exempt("acs", env, root):
        return exempt
    above = [machine.acs_bridges(gpu.bus_id, root) for gpu in gpus]
    if bridges := sorted({bridge for found in above for bridge in found or ()}):
        summary = "ACS sends peer-to-peer copies over PCIe through the CPU, which slows them and can hang them."
        return Check("acs", "warn", summary, no_acs(bridges), [f"It is on at {', '.join(bridges)}."])
    if None in above:
        fix = "Run `sudo lspci -vvv | grep ACSCtl`: `SrcValid+` means that it is on."
        return Check("acs", "unknown", "The PCI bridges' settings could not be read, which takes root.", fix)
    return Check("acs", "pass", "ACS is off on every bridge above the GPUs.")
