"""The NCCL backend, and the CUDA driver beneath it."""

from .base import Library, Role

LIBRARY = Library(
    name="NCCL",
    checked="torch 2.11 on an H100",
    native_threads={r"pt_nccl|NCCL |cuda[-\d]": Role.HOUSEKEEPING},
    programs={"nvidia-smi": Role.UTILITY},
)
