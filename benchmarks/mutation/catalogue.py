"""The healthy programs, and how each is started."""

import importlib.util
import sys
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).parent
SCRIPT = "train.py"
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "PYTHONUNBUFFERED": "1",
    "PYTHONDONTWRITEBYTECODE": "",
    "DS_ACCELERATOR": "cpu",
    "HF_HOME": "out/huggingface",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


@dataclass(frozen=True)
class Program:
    name: str
    ranks: int  # 0: one process, and no launcher
    weight: int  # its share of the mutants: the less it costs to import, the more
    needs: str = "torch"

    @property
    def source(self):
        return (HERE / "programs" / f"{self.name}.py").read_text()

    @property
    def is_installed(self):
        return importlib.util.find_spec(self.needs) is not None

    def command(self, *arguments):
        launcher = [str(HERE / "launch.py"), str(self.ranks)] if self.ranks else []
        return [sys.executable, *launcher, *arguments, SCRIPT]


PROGRAMS = {
    each.name: each
    for each in (
        Program("ddp", 2, 5),
        Program("contrastive", 3, 2),
        Program("fsdp", 2, 3),
        Program("pipeline", 2, 3),
        Program("threads", 0, 4),
        Program("accelerate_loop", 2, 2, "accelerate"),
        Program("trainer", 2, 1, "datasets"),
        Program("lightning_module", 2, 1, "lightning"),
        Program("zero", 2, 1, "deepspeed"),
    )
}
