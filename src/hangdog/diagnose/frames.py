"""Finds known functions on a stack."""

from ..libraries.paths import module_path
from ..model.base import Frame, Stack

C10D = "torch/distributed/distributed_c10d.py"
DATALOADER = "torch/utils/data/dataloader.py"


def is_in(frame: Frame, file: str, *functions: str) -> bool:
    return (not functions or frame.function in functions) and f"/{module_path(frame.file)}".endswith("/" + file)


def find(stack: Stack, file: str, *functions: str) -> Frame | None:
    return next((frame for frame in stack if is_in(frame, file, *functions)), None)
