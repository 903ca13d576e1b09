"""Installed away from the checkout, and without torch, the package does its main job."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("origin", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_installed_from(tmp_path, origin):
    wanted = f"git+{ROOT.as_uri()}"
    if origin == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT], check=True)
        wanted = next(tmp_path.glob("*.whl"))
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    subprocess.run([tmp_path / "venv/bin/pip", "install", "--quiet", wanted], check=True)
    assert list(tmp_path.glob("venv/lib/*/site-packages/hangdog.pth"))
    done = subprocess.run([tmp_path / "venv/bin/hangdog", "demo"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0
    assert "hangdog: hung [worker-died]" in done.stderr
    assert ">gone<" in (Path(done.stdout.split()[-1]) / "report.html").read_text()
