"""Declares the packages that read and lock data, so that their lines are not taken for the user's."""

from .base import Code, Library

LOCK_POLLERS = (Code("filelock/"), Code("fasteners/"), Code("portalocker/"))

LIBRARY = Library(
    name="a storage library",
    checked="filelock 3; the others by their names alone",
    packages=(
        *("filelock", "fasteners", "portalocker", "fsspec", "s3fs", "requests", "urllib3", "boto3", "botocore"),
        *("huggingface_hub", "numpy", "pandas", "PIL", "h5py"),
    ),
)
