"""Works out where a source file lies in its installation. Only what follows the import root counts."""

import re
import sys
from functools import lru_cache

GENERATED = "torch/_inductor/<generated>.py"

# Greedy, so that the innermost root wins: a virtual environment may lie inside anything.
_INSTALLED = re.compile(r"(?:.*/)?(?:(?:site|dist)-packages|(?P<standard>lib(?:64)?/python\d[^/]*))/(?P<inside>.+)")
_COPIES = re.compile(r"^(?:multiprocess|billiard)/")  # of `multiprocessing`, with the same files and functions
_FROZEN = re.compile(r"<frozen ([\w.]+)>")
_COMPILED = re.compile(r"/torchinductor_[^/]*/\w\w/\w+\.py$|/[a-z2-7]{2}/c[a-z2-7]{51}\.py$")


@lru_cache(maxsize=4096)
def installed_path(file: str) -> str | None:
    """Return an installed file's path from its import root, such as `torch/nn/init.py`, or None for any other."""
    if frozen := _FROZEN.fullmatch(file):
        return frozen[1].replace(".", "/") + ".py"
    if found := _INSTALLED.fullmatch(file):
        inside = _COPIES.sub("multiprocessing/", found["inside"])
        return None if found["standard"] and not is_standard(inside) else inside
    return GENERATED if _COMPILED.search(file) else None


def module_path(file: str) -> str:
    """Return a file's path from its import root, or "". A relative path is kept, since py-spy cuts off the root."""
    return installed_path(file) or ("" if file.startswith("/") else file)


def package_of(path: str) -> str:
    return path.partition("/")[0].removesuffix(".py")


def is_standard(path: str) -> bool:
    return package_of(path) in sys.stdlib_module_names
