"""Declares NVIDIA's driver and CUDA errors, what each Xid means, and which drivers hang on which GPUs."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from ..model.events import Xid
from ..model.gpus import Gpu
from .base import Library, Meaning, Message

# harmless: stops nothing by itself. job: ends one job's work on the device. device: outlasts the job.
Harm = Literal["harmless", "job", "device", "unknown"]


class XidMeaning(NamedTuple):
    text: str
    harm: Harm
    action: str


RESET = "Stop every process on the GPU and run `sudo nvidia-smi --gpu-reset -i INDEX`, or reboot the node."
REBOOT = "Reboot the node. If it happens again, have the GPU's power, cooling and seating checked."
RECOVER_IMEX = "Have the administrator recover the IMEX domain, by which NVLink reaches other nodes."
NO_P2P = "Run with `NCCL_P2P_DISABLE=1`, which is safe but slower."
NO_IOMMU = f"Boot with `iommu=pt`, or switch the IOMMU (VT-d, AMD-Vi) off in the firmware. Until then: {NO_P2P}"
KERNEL_FIX = (
    "run with `CUDA_LAUNCH_BLOCKING=1` to see which line launches the kernel. If it is always this GPU, check "
    "`dmesg -T | grep Xid` and reset it with `sudo nvidia-smi --gpu-reset`."
)
DRIVER_FILES = ("libcuda.", "libcudart")
_RESTART = "Restart the job."
DEBUG = "Restart the job. A bug in a kernel is the usual cause: find it with `compute-sanitizer`."
_SERVICE = f"{RESET} Then report the GPU to its vendor."
_LINKS = f"{RESET} Then check its links with `nvidia-smi nvlink --errorcounters`."
_IF_FATAL = "If the log calls it fatal: "
_FOLLOW = "Look for another Xid just before it."

_XIDS = {
    8: XidMeaning("the GPU stopped processing", "job", _RESTART),
    13: XidMeaning("an exception in a kernel", "job", DEBUG),
    31: XidMeaning("a page fault on the GPU", "job", DEBUG),
    32: XidMeaning("a corrupt command stream", "job", _RESTART),
    43: XidMeaning("a channel was stopped after a fault in its program", "harmless", _FOLLOW),
    45: XidMeaning("clean-up after a process was ended or another error", "harmless", _FOLLOW),
    48: XidMeaning("a double-bit memory error", "device", RESET),
    62: XidMeaning("an internal controller halted", "device", RESET),
    63: XidMeaning("a memory row was marked for remapping", "harmless", "Reset the GPU when it is next free."),
    64: XidMeaning("a memory row could not be remapped", "device", _SERVICE),
    74: XidMeaning("an NVLink error", "device", _LINKS),
    79: XidMeaning("the GPU fell off the bus", "device", REBOOT),
    92: XidMeaning("many corrected memory errors", "harmless", "Have the GPU's memory tested."),
    94: XidMeaning("a memory error that was contained to one process", "job", _RESTART),
    95: XidMeaning("a memory error that could not be contained", "device", RESET),
    109: XidMeaning("a context switch timed out", "device", RESET),
    119: XidMeaning("the GPU's firmware did not answer", "device", RESET),
    120: XidMeaning("an error in the GPU's firmware", "device", RESET),
    140: XidMeaning("a memory error that was not recovered", "device", _SERVICE),
    # The number alone does not say whether one of these was fatal.
    **dict.fromkeys(range(144, 151), XidMeaning("an NVLink error", "unknown", _IF_FATAL + _LINKS)),
    154: XidMeaning("the driver changed its recovery advice", "harmless", _FOLLOW),
}
_UNLISTED = XidMeaning("an error that hangdog does not know", "unknown", "Look it up in NVIDIA's Xid catalogue.")
_SWITCH = XidMeaning("an NVSwitch error", "unknown", "Reboot the node, and have its NVSwitch checked.")
_FATAL = re.compile(r"(?i)(?<!non)(?<!non-)fatal")


def xid_meaning(code: int) -> XidMeaning:
    return _XIDS.get(code, _UNLISTED)


def meaning_of(xid: Xid) -> XidMeaning:
    """Return the description, severity and advice for an NVIDIA Xid error, whose log line may mark it as fatal."""
    meaning = _SWITCH if xid.switch else xid_meaning(xid.code)
    if meaning.harm == "unknown" and any(_FATAL.search(quote.text) for quote in xid.quotes):
        return XidMeaning(meaning.text, "device", meaning.action.removeprefix(_IF_FATAL))
    return meaning


def remedy_for(fault: str) -> str:
    """Return what to do about a GPU for which the driver reports this fault: a reset or a reboot."""
    return RESET if " reset" in fault or fault == "ERR!" else REBOOT


def no_acs(bridges: Sequence[str]) -> str:
    loop = f"for b in {' '.join(bridges)}; do sudo setpci -s $b ECAP_ACS+0x6.w=0000; done"
    return f"Switch ACS off in the firmware, or run `{loop}` after each boot. Until then: {NO_P2P}"


class BadDriver(NamedTuple):
    model: str  # a pattern for `Gpu.name`
    fixed_in: str
    gpus: int  # it takes at least this many to hang
    problem: str
    workaround: str = ""

    @property
    def remedy(self) -> str:
        return f"Upgrade the NVIDIA driver to {self.fixed_in} or later. {self.workaround}".rstrip()


_BAD_DRIVERS = (
    BadDriver(r"V100", "396.26", 1, "can deadlock a V100 under CUDA 9 and later"),
    BadDriver(r"RTX 40[5-9]0", "550.40.07", 2, "offers RTX 40 cards peer-to-peer copies that hang", NO_P2P),
)


def bad_driver(gpus: Sequence[Gpu]) -> BadDriver | None:
    """Return the known driver bug that can hang one node's GPUs, or None."""
    for known in _BAD_DRIVERS:
        old = [gpu for gpu in gpus if () < _version(gpu.driver) < _version(known.fixed_in)]
        if sum(bool(re.search(known.model, gpu.name)) for gpu in old) >= known.gpus:
            return known
    return None


def _version(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)))


LIBRARY = Library(
    name="CUDA",
    checked="torch 2.11 on an H100; the faults by NVIDIA's documents alone",
    messages=(
        Message(
            r"uncorrectable (ECC|NVLink) error|GPU is lost|hardware error",
            Meaning.DIAGNOSIS,
            "a GPU has failed",
            "look for `Xid` in that node's `dmesg -T`, and restart without it.",
            "gpu-fault",
        ),
        Message(
            r"(?:CUDA|HIP|XPU|NPU|MPS backend) (?:error: )?out of memory",
            Meaning.EXHAUSTED,
            "GPU memory",
            "use a smaller batch, gradient checkpointing or mixed precision.",
        ),
    ),
)
