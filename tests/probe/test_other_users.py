"""Nothing that another user can create is run, whatever paths a job's environment still names."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from hangdog._boot import sitecustomize
from hangdog.collect.probe_client import injection
from hangdog.collect.probe_client.probes import Probes
from hangdog.model.base import UsageError
from hangdog.runfolder.folder import open_run_folder
from tests.support.probed import run, started

OTHER_USER = 54321
PROBED = "import sys; print('_hangdog' in sys.modules)"

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder to another user")


@pytest.fixture
def moved(probes, tmp_path):
    """A working probe folder, under a parent that the test may give away."""
    folder = tmp_path / "user" / "probe"
    shutil.copytree(probes.folder, folder, ignore=shutil.ignore_patterns("supervisor"))
    (folder / "supervisor").symlink_to(probes.folder / "supervisor")
    folder.parent.chmod(0o700)
    return Probes(folder)


@pytest.fixture
def installed_in_public(tmp_path, monkeypatch):
    (tmp_path / "public").mkdir()
    (tmp_path / "public").chmod(0o1777)
    monkeypatch.setattr(sitecustomize, "__file__", shutil.copy(sitecustomize.__file__, tmp_path / "public"))
    injection.boot_folder.cache_clear()
    yield
    injection.boot_folder.cache_clear()


def test_what_the_variables_name_is_still_ours_when_we_have_gone():
    with injection.probe_folder() as probes:
        variables = injection.probe_variables(probes, {})
    folder, boot = Path(variables["HANGDOG_PROBE_DIR"]), Path(variables["PYTHONPATH"])
    assert not folder.exists() and sitecustomize.is_private(str(folder.parent))
    assert (boot / "sitecustomize.py").exists() and variables["HANGDOG_PROBE"] == str(boot)
    assert not any(each.stat().st_mode & 0o002 for each in (boot, *boot.parents))
    done = subprocess.run([sys.executable, "-c", PROBED], env=os.environ | variables, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("False\n", "")


CHANGES = {
    "open to all": lambda parent: parent.chmod(0o777),
    "open to the group": lambda parent: parent.chmod(0o770),
    "a link": lambda parent: parent.symlink_to(parent.rename(parent.with_name("elsewhere"))),
    "another user's": lambda parent: os.chown(parent, OTHER_USER, OTHER_USER),
}


@pytest.mark.parametrize("change", [*list(CHANGES)[:-1], pytest.param("another user's", marks=as_root)])
def test_a_probe_folder_that_is_not_private_is_not_run(moved, change):
    assert run(moved, [sys.executable, "-c", PROBED]).stdout == "True\n"
    CHANGES[change](moved.folder.parent)
    done = run(moved, [sys.executable, "-c", PROBED])
    assert (done.stdout, done.stderr) == ("False\n", "")


@as_root
def test_a_process_that_outlives_its_folder_takes_nothing_from_the_next_owner(moved, tmp_path):
    source = """
        import os, sys
        print()
        input()
        import _pytest.runner
        os.waitpid(os.fork() or os._exit(0), 0)
        print("_hangdog.probe.plugins.pytest" in sys.modules)
    """
    with started(moved, tmp_path, source) as job:
        for file in moved.folder.iterdir():
            file.name == "supervisor" or file.unlink()
        os.chown(moved.folder.parent, OTHER_USER, OTHER_USER)
        assert job.communicate("\n")[0] == "True\n"
    assert [file.name for file in moved.folder.iterdir()] == ["supervisor"]


def test_an_installation_in_a_public_folder_is_reached_through_the_home(probes, installed_in_public):
    if any(each.stat().st_mode & 0o022 for each in (Path.home(), *Path.home().parents)):
        pytest.skip("this user's home is shared")
    assert Path(injection.boot_folder()).is_relative_to(Path.home().resolve())
    assert run(probes, [sys._base_executable, "-c", PROBED]).stdout == "True\n"


@pytest.mark.parametrize("home", ["/proc/no-such-home", "public"])
def test_without_a_safe_home_pythonpath_is_left_alone(probes, installed_in_public, tmp_path, monkeypatch, home):
    monkeypatch.setenv("HOME", str(tmp_path / home))
    assert set(injection.probe_variables(probes, {})) == {"HANGDOG_PROBE_DIR"}
    assert run(probes, [sys.executable, "-c", PROBED]).stdout == "True\n"  # through hangdog.pth


@as_root
def test_state_is_not_kept_in_a_folder_that_another_user_has_made_in_a_public_one(tmp_path):
    tmp_path.chmod(0o1777)
    (tmp_path / "runs").mkdir()
    os.chown(tmp_path / "runs", OTHER_USER, OTHER_USER)
    with pytest.raises(UsageError, match="belongs to another user"):
        open_run_folder(tmp_path / "runs/first", "", ["python"], is_shared=False, saves_state=True)


def test_state_is_not_kept_in_a_temporary_folder_that_we_chose(monkeypatch):
    monkeypatch.chdir("/proc")
    monkeypatch.setenv("XDG_STATE_HOME", "/proc/none")
    with pytest.raises(UsageError, match="name another with --dir"):
        open_run_folder(None, "", ["python"], is_shared=False, saves_state=True)
