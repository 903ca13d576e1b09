import subprocess
import sys
from pathlib import Path

from tests.support.jobs import write_script

TESTS = """
    import multiprocessing, os, subprocess, threading
    import pytest

    def touch(): subprocess.run(["touch", "started"])
    def test_popen(): touch()
    def test_system(): os.system("touch started")
    def test_fork(): os.fork()
    def test_spawn(): multiprocessing.get_context("spawn").Process(target=os.mkdir, args=["started"]).start()
    def test_in_a_thread():
        thread = threading.Thread(target=touch)
        thread.start()
        thread.join()
    def test_torch(): raise ModuleNotFoundError(name="torch")

    def test_a_mistyped_import_fails(): import hangdgo
    def test_a_failure_fails(): assert False

    @pytest.mark.sampled
    @pytest.mark.parametrize("case", range(25))
    def test_many(case): pass
"""


def test_quick_skips_only_what_starts_a_process_or_needs_a_large_package(tmp_path):
    script = tmp_path / write_script(tmp_path, TESTS, "test_inner.py")
    settings = Path(__file__).parents[2] / "pyproject.toml"
    options = ["-q", "-c", settings, "-p", "tests.support.quick", "-p", "no:cacheprovider", "--disable-plugin-autoload"]
    ran = subprocess.run(
        [sys.executable, "-m", "pytest", *options, script], cwd=tmp_path, capture_output=True, text=True
    )
    assert "2 failed, 10 passed, 6 skipped, 15 deselected" in ran.stdout, ran.stdout + ran.stderr
    assert not (tmp_path / "started").exists()
