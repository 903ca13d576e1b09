"""The healthy programs, and how each is started: our own scripts, and trainers from PyPI."""

import compileall
import importlib.util
import os
import shutil
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from benchmarks.trainers import JOB, OFFLINE
from tests.support import standin_gpu

HERE = Path(__file__).parent
STARTUP = HERE / "startup"
SCRIPT = "train.py"
INSTALLED = "site-packages"
ENVIRONMENT = OFFLINE | {
    "OMP_NUM_THREADS": "1",
    "PYTHONUNBUFFERED": "1",
    "PYTHONDONTWRITEBYTECODE": "",
    "DS_ACCELERATOR": "cpu",
    "HF_HOME": "out/huggingface",
}


@dataclass(frozen=True)
class Program:
    """A script of ours, whose trace is kept in the repository."""

    name: str
    ranks: int  # 0: one process, and no launcher
    weight: int  # its share of the mutants: the less it costs to import, the more
    needs: str = "torch"

    @property
    def is_installed(self):
        return importlib.util.find_spec(self.needs) is not None

    def source(self, file=SCRIPT):
        return (HERE / "programs" / f"{self.name}.py").read_text()

    def launcher(self):
        return [sys.executable, *([str(STARTUP / "launch.py"), str(self.ranks)] if self.ranks else [])]

    def environment(self, folder, gpu=False):
        startup = {"PYTHONPATH": str(STARTUP), "MUTATION_IMPORTS": "torch"}
        return ENVIRONMENT | startup | (standin_gpu.environment(folder) if gpu else {})

    def lay_out(self, folder, installed=False):
        """Put the healthy program into `folder`. Return the root of its files, and Python's arguments to start it."""
        (folder / SCRIPT).write_text(self.source())
        return folder, [SCRIPT]


@dataclass(frozen=True)
class Trainer(Program):
    """A trainer from PyPI. Its packages are copied for each run, as a checkout or as an installation."""

    packages: tuple[str, ...] = ()
    imports: str = ""  # the costly modules that it needs
    unused: str = ""  # optional packages that it would spend seconds importing

    @property
    def runs_on_standin(self):
        return self.name != "trl"  # On a GPU, its loss is a Triton kernel.

    def source(self, file=SCRIPT):
        package, _, inside = file.partition("/")
        return (_folder_of(package) / inside if inside else JOB).read_text()

    def launcher(self):
        return ["env", f"MUTATION_RANKS={self.ranks}", sys.executable]  # hangdog's own Python must not fork.

    def environment(self, folder, gpu=False):
        environment = super().environment(folder, gpu)
        environment["PYTHONPATH"] += f"{os.pathsep}{folder / INSTALLED}"
        # The Trainer's import starts CUDA, which does not survive a fork.
        imports = " ".join(each for each in self.imports.split() if not (gpu and each.startswith("transformers")))
        startup = {"IMPORTS": f"torch._dynamo {imports}", "UNUSED": self.unused}
        return (
            environment | {"TORCH_COMPILE_DISABLE": "1"} | {f"MUTATION_{key}": value for key, value in startup.items()}
        )

    def lay_out(self, folder, installed=False):
        root = folder / INSTALLED if installed else folder
        for package in self.packages:
            shutil.copytree(_folder_of(package), root / package)
        if not installed:
            (root / SCRIPT).write_text(self.source())
            return root, [SCRIPT, self.name]
        (root / self.needs / "tiny_run.py").write_text(self.source())  # The job then has no script at all.
        return root, ["-m", f"{self.needs}.tiny_run", self.name]


@cache
def _folder_of(package):
    """Return an installed package's folder, with its bytecode compiled, so that no copy has to compile it again."""
    folder = Path(importlib.util.find_spec(package).origin).parent
    compileall.compile_dir(folder, quiet=2)
    return folder


def _trainer(name, weight, packages, imports="", unused=""):
    return Trainer(name, 2, weight, packages[0], packages, imports, unused)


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
TRAINERS = {
    each.name: each
    for each in (
        _trainer("ignite", 3, ("ignite",)),
        _trainer("torchtnt", 3, ("torchtnt",), "pkg_resources torch.utils.tensorboard torch.distributed.checkpoint"),
        _trainer(
            "open_clip",
            2,
            ("open_clip_train", "open_clip"),
            "torchvision pandas webdataset",
            "transformers timm tensorboard",
        ),
        _trainer("litgpt", 2, ("litgpt",), "lightning"),
        _trainer(
            "trl", 1, ("trl",), "datasets transformers.trainer transformers.models.llama.modeling_llama", "torchvision"
        ),
    )
}
BY_NAME = PROGRAMS | TRAINERS
