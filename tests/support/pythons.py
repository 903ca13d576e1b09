"""The other Pythons on this machine, for the probe to be tested under."""

import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

SUPPORTED = ("3.9", "3.10", "3.11", "3.12", "3.13")


@cache
def _find(version):
    if version == "{}.{}".format(*sys.version_info):
        return sys.executable
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    for candidate in filter(None, [*pyenv.glob(f"versions/{version}.*/bin/python"), shutil.which(f"python{version}")]):
        if subprocess.run([candidate, "-c", ""], capture_output=True).returncode == 0:
            return str(candidate)
    return None


def python(version):
    return _find(version) or pytest.skip(f"Python {version} is not installed")


def under_each_python(names):
    """Parametrize `name` and `version`. For `make test` the Pythons take turns, and the other pairs are slow."""
    pairs = [
        pytest.param(name, version, marks=[] if version == SUPPORTED[turn % len(SUPPORTED)] else pytest.mark.slow)
        for turn, name in enumerate(names)
        for version in SUPPORTED
    ]
    return pytest.mark.parametrize(("name", "version"), pairs)
