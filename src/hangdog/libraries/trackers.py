"""Declares the threads of experiment trackers and progress bars, which are in most jobs."""

from .base import Code, Library, Role

_PACKAGES = ("tensorboard", "tensorboardX", "wandb", "mlflow", "clearml", "comet_ml", "neptune", "aim", "sentry_sdk")
_BARS = (
    Code("tqdm/_monitor.py"),
    Code("rich/live.py"),
    Code(
        "lightning/pytorch/callbacks/progress/rich_progress.py",
        "run",
        copy="pytorch_lightning/callbacks/progress/rich_progress.py",
    ),
)

PROMPTS = (Code("wandb/sdk/lib/apikey.py"), Code("click/termui.py"))

LIBRARY = Library(
    name="a tracker",
    checked="tqdm 4, rich 15 and tensorboard 2; the others by their names alone",
    packages=(*_PACKAGES, "tqdm", "rich"),
    threads=dict.fromkeys((*(Code(f"{package}/") for package in _PACKAGES), *_BARS), Role.TRACKER),
    programs=dict.fromkeys(("wandb-core", "gpu_stats"), Role.UTILITY),
)
