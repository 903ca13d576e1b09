import logging
import os

import pytest

from hangdog.supervise.output import own_log
from hangdog.supervise.output.own_log import OwnLog
from tests.support.jobs import watched
from tests.support.simulation import World

log = logging.getLogger("hangdog.test")


def test_it_holds_the_decisions_and_what_led_to_them(tmp_path, monkeypatch):
    world = World(tmp_path, monkeypatch)
    world.grade = "hung"
    world.run(on_hang="kill")
    text = (tmp_path / "watch" / "hangdog.log").read_text()
    steps = ["watching as 1 of 1", "examining", "incident 1: hung [lock-cycle]", "kill: ", "killed, with status 124"]
    assert sorted(steps, key=text.index) == steps


def test_the_pauses_of_a_healthy_job_cost_no_write(tmp_path, monkeypatch):
    world, writes = World(tmp_path, monkeypatch), []
    monkeypatch.setattr(OwnLog, "_append", lambda _, text: writes.append(text))
    world.is_moving = lambda _: world.clock.time % 20 < 10
    world.at(200, world.job.exit, 0)
    world.run()
    assert len(world.called("look")) > 20
    assert len(writes) == 2  # its start and its end


def test_a_fault_is_written_once_with_its_traceback_and_without_secrets(tmp_path):
    said, url, token = [], "https://chat.invalid/T0/B0/abc", "hf_" + "x" * 30
    handler = OwnLog(tmp_path, "node1", url, said.append)
    for _ in range(3):
        try:
            raise ValueError(f"{url} refused {token}\x1b[2J")
        except ValueError:
            log.exception("a step failed")
    handler.close()
    text = (tmp_path / "hangdog.log").read_text()
    assert text.count("Traceback") == len(said) == 1
    assert text.endswith("ValueError: *** refused ***\\x1b[2J\n")
    assert (tmp_path / "hangdog.log").stat().st_mode & 0o077 == 0


def test_several_nodes_together_keep_within_the_bound(tmp_path, monkeypatch):
    monkeypatch.setattr(own_log, "MOST_BYTES", 5000)
    monkeypatch.setattr(own_log, "LAST_WRITE_S", 100)
    handlers = [OwnLog(tmp_path, f"node{n}", None, print) for n in range(8)]
    for number in range(90):
        log.info("decision %d", number)
    for handler in handlers:
        handler.close()
    sizes = {file.name: file.stat().st_size for file in tmp_path.iterdir()}
    assert sizes.keys() <= {"hangdog.log", "hangdog.log.1"}
    assert 0 < max(sizes.values()) < 5000 + 8 * 100


@pytest.mark.parametrize("block", [os.mkfifo, os.mkdir], ids=["stuck", "refused"])
def test_a_log_that_cannot_be_written_holds_nothing_up(tmp_path, block):
    (tmp_path / "watch").mkdir()
    block(tmp_path / "watch" / "hangdog.log")
    source = "import threading\nlock = threading.Lock()\nwith lock:\n    with lock:\n        pass"
    with watched(tmp_path, source, "--on-hang", "kill") as job:
        assert (job.wait(), job.reports()[0]["verdict"]) == (124, "hung")
