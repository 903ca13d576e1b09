"""A run folder without hard links, as on an object store's mount. `link` is made to fail."""

import errno
import os

import pytest

from hangdog.doctor.limits import hard_links
from tests.support.simulation import World


@pytest.mark.parametrize("supported", [True, False])
def test_the_supervisor_and_the_doctor_say_so_before_any_hang(tmp_path, monkeypatch, capfd, supported):
    def refuse(*_):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    if not supported:
        monkeypatch.setattr(os, "link", refuse)
    world = World(tmp_path, monkeypatch)
    world.at(2, world.job.exit, 0)
    assert world.run(nodes=2) == 0
    assert ("[run-folder]: the run folder has no hard links (Operation not" in capfd.readouterr().err) != supported
    assert hard_links({"HANGDOG_DIR": str(tmp_path / "new")}).status == ("pass" if supported else "warn")
    assert list(tmp_path.rglob(".*")) == []
