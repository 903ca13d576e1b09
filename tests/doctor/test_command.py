"""`hangdog doctor`, as a user runs it."""

import io
import json
import os
import platform
import socket
import subprocess
import sys
import threading
import time
from importlib import metadata

import pytest

from hangdog.doctor import examine, versions
from hangdog.model.checks import Check, Checkup
from hangdog.report.checks import print_checkup

CLEAN = {"PATH": os.defpath}
DOCTOR = [sys.executable, "-m", "hangdog", "doctor"]
WITHOUT_TORCH = ["--python", "/bin/true"]
CUDA_TORCH = """
from types import SimpleNamespace as Module
__version__, version, cuda = "2.4.0+cu121", Module(cuda="12.1"), Module(nccl=Module(version=lambda: (2, 20, 5)))
"""


def doctor(*args, prefix=(), **env):
    return subprocess.run([*prefix, *DOCTOR, *args], env=CLEAN | env, capture_output=True, text=True, timeout=120)


def failures(result):
    document = json.loads(result.stdout)
    assert (document["schema"], document["ok"]) == (1, result.returncode == 0)
    return {check["name"]: check for check in document["checks"] if check["status"] == "fail"}


@pytest.fixture
def with_shm():
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("a private /dev/shm takes a mount namespace, and so root")
    mount = 'mount -t tmpfs -o size="$0" shm /dev/shm && "$@"; status=$?; ls -A /dev/shm >&2; exit $status'
    return lambda size: ["unshare", "--mount", "sh", "-c", mount, size]


def test_a_sound_machine_exits_0_and_nothing_is_left(with_shm, tmp_path):
    path = f"{os.path.dirname(sys.executable)}:{os.defpath}"
    result = doctor("--json", prefix=with_shm("2g"), PATH=path, HOME=str(tmp_path), TMPDIR=str(tmp_path))
    assert (result.returncode, failures(result), result.stderr, os.listdir(tmp_path)) == (0, {}, "", [])
    assert "has no torch" not in result.stdout


def test_a_64_mb_dev_shm_fails(with_shm):
    result = doctor("--json", *WITHOUT_TORCH, prefix=with_shm("64m"))
    assert (result.returncode, list(failures(result))) == (1, ["shared-memory"])
    assert "64 MiB" in failures(result)["shared-memory"]["summary"]


def test_a_warning_leaves_the_status_at_0(with_shm):
    result = doctor(*WITHOUT_TORCH, prefix=with_shm("512m"))
    assert (result.returncode, result.stdout.split()[:2]) == (0, ["warn", "shared-memory"])


@pytest.mark.parametrize("variable", ["NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"])
def test_a_missing_interface_fails(variable):
    result = doctor("--json", *WITHOUT_TORCH, **{variable: "absent0"})
    assert result.returncode == 1
    assert f"{variable}=absent0" in failures(result)["interfaces"]["summary"]


def test_a_setting_that_is_not_utf8_is_still_reported():
    result = doctor("--json", *WITHOUT_TORCH, NCCL_SOCKET_IFNAME=os.fsdecode(b"eth\xff"))
    assert "interfaces" in failures(result)


def test_a_python_that_is_not_there_is_bad_usage(tmp_path):
    result = doctor("--python", str(tmp_path))
    assert (result.returncode, result.stderr) == (
        2,
        f"hangdog: --python '{tmp_path}' is not a program that can be run\n",
    )


@pytest.mark.parametrize(
    ("torch", "expected"),
    [
        ("raise OSError('broken')", {"torch": "2.0.1", "cuda": None, "nccl": None}),
        (CUDA_TORCH, {"torch": "2.4.0+cu121", "cuda": "12.1", "nccl": "2.20.5"}),
    ],
    ids=["broken", "cuda"],
)
def test_the_versions_are_those_of_the_jobs_python(tmp_path, torch, expected):
    (tmp_path / "torch.py").write_text(torch)
    for name, version in (("torch", "2.0.1"), ("deepspeed", "0.9.9")):
        (folder := tmp_path / f"{name}-{version}.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    found = json.loads(doctor("--json", "--python", sys.executable, PYTHONPATH=str(tmp_path)).stdout)["versions"]
    own = {"hangdog": metadata.version("hangdog"), "python": platform.python_version(), "deepspeed": "0.9.9"}
    assert found.items() >= (own | expected).items()
    assert (found["kernel"].split()[0], found["libc"]) == (platform.release(), os.confstr("CS_GNU_LIBC_VERSION"))


@pytest.mark.parametrize("module", ["UNIX x86_64 Kernel Module", "UNIX Open Kernel Module for x86_64"])
def test_the_drivers_version_comes_from_its_kernel_module(tmp_path, module):
    assert versions.gather(None, tmp_path)["driver"] is None
    (tmp_path / "proc/driver/nvidia").mkdir(parents=True)
    (tmp_path / "proc/driver/nvidia/version").write_text(f"NVRM version: NVIDIA {module}  550.54.15  Tue Mar  5\n")
    assert versions.gather(None, tmp_path)["driver"] == "550.54.15"


def test_a_secret_in_torchs_error_is_not_printed(tmp_path):
    (tmp_path / "torch.py").write_text("raise OSError('no answer from https://bob:sword@mirror/wheel')")
    result = doctor("--json", "--python", sys.executable, PYTHONPATH=str(tmp_path))
    assert failures(result)["torch"]["summary"] == "OSError: no answer from https://***@mirror/***"


def test_a_lookup_that_never_returns_is_unknown(monkeypatch):
    release = threading.Event()
    monkeypatch.setenv("MASTER_ADDR", "node0")
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: release.wait() and [])
    checks = {check.name: check.status for check in examine(None, time.monotonic() + 0.5).checks}
    release.set()
    assert (checks["address"], checks["torch"]) == ("unknown", "unknown")


class Terminal(io.StringIO):
    def isatty(self):
        return True


def shown(file):
    checks = [
        Check("cpu", "pass", "Fine.", evidence=["hidden"]),
        Check("address", "fail", "[b]\x1b[2J", "Do.", ["Why."]),
    ]
    print_checkup(Checkup(1, "node7", False, checks, {"torch": "2.4.0", "cuda": None}), file)
    return file.getvalue()


def test_the_text_and_its_colours(monkeypatch):
    for name in ("NO_COLOR", "FORCE_COLOR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    assert shown(io.StringIO()).splitlines() == [
        "pass     cpu      Fine.",
        "fail     address  [b]\\x1b[2J",
        "                  Why.",
        "                  fix: Do.",
        "",
        "versions: torch 2.4.0, cuda not found",
        "hangdog: node7: 1 failed, 1 passed",
    ]
    assert "31m" in shown(Terminal())
    monkeypatch.setenv("NO_COLOR", "1")
    assert "31m" not in shown(Terminal())
