"""Makes the stand-in's NVML show faults and readings of a test's choice, and gives tests GPUs that need no torch.

def test_something(nvml):
    nvml.plug(2)                                      # child processes now see two idle GPUs
    nvml.set(0, rates=(100, 0), power_mw=70_000)      # at any time, also while they run
    nvml.set(1, every=LOST)
    nvml.xid(1, 79)

Under the CUDA build of torch, `Nvml(environment["STANDIN_DIR"])` does the same.
"""

import os
import shutil
from pathlib import Path

import pytest

from . import build

DRIVER = -1  # in place of a GPU's index, for init, driver and count
# Any call can be given one of these in place of its value.
BLOCK = "block"
UNSUPPORTED, NO_PERMISSION, NOT_LOADED, LOST, RESET_REQUIRED, MISMATCH, UNKNOWN = (
    f"!{code}" for code in (3, 4, 9, 15, 16, 18, 999)
)
# A line for a job without CUDA. `driver.use(INDEX)` then makes a context, and the other two calls spin for minutes.
LOAD_DRIVER = (
    "driver = ctypes.CDLL('libcuda.so.1'); driver.use = driver.standin_use; "
    "driver.item = driver.compute = driver.standin_spin"
)


class Nvml:
    def __init__(self, folder):
        self._file = Path(folder) / "nvml"
        self._values = {}

    def plug(self, count, name="NVIDIA H100 80GB HBM3"):
        """Show so many GPUs, whose memory and processes do not follow from the job's contexts."""
        for index in range(count):
            self.set(index, name=name, memory=(1 << 30, 80 << 30), pids=())
        self.set(DRIVER, count=count)

    def set(self, gpu, **calls):
        """Override these calls, which are named in native/nvml.cpp. `every` overrides them all, and None undoes one.

        `rates` is utilisation and memory traffic, `memory` is used and total, and `recovery` is NVML's field 230.
        """
        self._values.update({f"{gpu}.{call}": value for call, value in calls.items()})
        lines = (
            f"{key} {' '.join(map(str, value)) if isinstance(value, tuple) else value}\n"
            for key, value in self._values.items()
            if value is not None
        )
        draft = self._file.with_suffix(".new")
        draft.write_text("".join(lines))
        draft.replace(self._file)

    def xid(self, gpu, *codes):
        self.set(gpu, xids=(*self._values.get(f"{gpu}.xids", ()), *codes))

    @staticmethod
    def uuid(index):
        return f"GPU-00000000-0000-0000-0000-{index:012x}"


@pytest.fixture
def nvml(tmp_path_factory, monkeypatch):
    """Puts the driver and NVML in the environment that child processes inherit. NVML shows no GPU until `plug`."""
    if not shutil.which("g++"):
        pytest.skip("the stand-in GPUs are built with g++")
    folder = tmp_path_factory.mktemp("gpus")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(build.driver()), prepend=os.pathsep)
    monkeypatch.setenv("STANDIN_DIR", str(folder))
    monkeypatch.setenv("STANDIN_GPUS", "8")
    gpus = Nvml(folder)
    gpus.plug(0)
    return gpus
