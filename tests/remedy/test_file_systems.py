"""States are saved and found on file systems that cache, fail for a moment, or have no hard links."""

import errno
import os
import resource
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from hangdog.cluster.identity import identify
from hangdog.model.base import UsageError
from hangdog.remedy.state.store import files, shards, sharing, states
from hangdog.supervise.options import Options
from hangdog.supervise.recover import forecast
from hangdog.supervise.recover.forecast import StateSize
from hangdog.supervise.recover.save_round import next_folder
from hangdog.supervise.recover.state_folder import StateFolder
from tests.support.jobs import PATIENCE_S, wait_for

TOKEN, GIB = "0123456789ab", 1 << 30
ONE_NODE = identify({}, ["python"], "node", None)
ITEMS = [shards.ShardItem("weight", {}, [b"12345678"])]


def make_state(root, number, step):
    (folder := root / f"{TOKEN}.{number}").mkdir(parents=True)
    sharing.write_each_once(folder, {"rank-0-a.shard": lambda: ITEMS})
    states.publish(folder, {"rank": 0}, [])
    marks = states.read_json(folder / states.report_name(0))["marks_file"]
    ranks = [{"shards": ["rank-0-a.shard"], "marks": marks, "replica": marks}]
    states.commit(folder, {"training": 0, "step": step, "ranks": ranks})
    states.write_json(folder / states.OUTCOME, [True, "", False])
    return folder


def failing(code):
    def fail(*_, **_options):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.fixture
def absent(monkeypatch):
    """The paths that this NFS client remembers as absent, until it lists their folder (nfs(5), lookupcache)."""
    remembered, listdir, read_bytes = set(), os.listdir, Path.read_bytes

    def look_up(path):
        if remembered.intersection((Path(path), *Path(path).parents)):
            raise FileNotFoundError(errno.ENOENT, "No such file or directory", str(path))

    def listing(path):
        look_up(path)
        remembered.difference_update([each for each in remembered if each.parent == Path(path)])
        return listdir(path)

    monkeypatch.setattr(os, "listdir", listing)
    monkeypatch.setattr(Path, "read_bytes", lambda path: look_up(path) or read_bytes(path))
    return remembered


@pytest.mark.parametrize("cached", ["state", f"state/{TOKEN}.0"])
def test_a_save_that_another_node_began_is_seen_though_its_folder_was_absent(tmp_path, absent, cached):
    (tmp_path / "state" / f"{TOKEN}.0").mkdir(parents=True)
    (tmp_path / "state" / f"{TOKEN}.0" / "reached-0.json").touch()
    absent.add(tmp_path / cached)
    assert states.names(next_folder(tmp_path / "state", TOKEN)) == ["reached-0.json"]


def test_a_manifest_that_was_absent_is_found(tmp_path, absent):
    folder = make_state(tmp_path, 0, 5)
    absent.add(folder / states.MANIFEST)
    assert [found for found, _ in states.complete(tmp_path)] == [folder]


def test_a_state_is_made_without_hard_links_and_without_flushing_a_folder(tmp_path, monkeypatch):
    fsync = os.fsync
    monkeypatch.setattr(os, "link", failing(errno.EOPNOTSUPP))
    monkeypatch.setattr(os, "fsync", lambda fd: failing(errno.EINVAL)() if os.path.isdir(fd) else fsync(fd))
    assert StateFolder(Options(resume=True), tmp_path, ONE_NODE).take_over() == []
    assert states.manifest_in(make_state(tmp_path, 0, 5))["step"] == 5
    assert [files.claim(tmp_path / "settler") for _ in range(2)] == [True, False]


def test_a_folder_without_renames_is_refused_at_the_start(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "replace", failing(errno.ENOSYS))
    with pytest.raises(UsageError, match=r"no state can be saved .* a rename fails"):
        StateFolder(Options(resume=True), tmp_path, ONE_NODE).take_over()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("reader", ["_size_and_trailer", "_checksum_on_disk", "_mapped"])
def test_a_read_that_fails_is_tried_again_and_is_never_damage(tmp_path, monkeypatch, reader):
    shards.write(path := tmp_path / "a.shard", ITEMS)
    sealed, turns = shards.seal(path), [failing(errno.ESTALE), *[getattr(shards, reader)] * 9]
    monkeypatch.setattr(files, "RETRY_AFTER_S", (0, 0))
    monkeypatch.setattr(shards, reader, lambda path: turns.pop(0)(path))
    assert shards.Shard(path, sealed)["weight"] == b"12345678"
    monkeypatch.setattr(shards, reader, failing(errno.EIO))
    with pytest.raises(OSError, match="Input/output"):
        shards.Shard(path, sealed)


def test_a_checksum_that_is_wrong_only_once_is_no_damage(tmp_path, monkeypatch):
    shards.write(path := tmp_path / "a.shard", ITEMS)
    checksums = [0, shards.seal(path)[1]]
    monkeypatch.setattr(shards, "_checksum_on_disk", lambda _: checksums.pop(0))
    assert shards.Shard(path, shards.seal(path))["weight"] == b"12345678"


@pytest.mark.parametrize(
    ("reason", "stands"),
    [("x cannot be read: Cannot allocate memory", False), ("x is damaged: it is not what was written", True)],
)
def test_a_refusal_stands_for_damage_or_while_a_file_is_missing(tmp_path, reason, stands):
    folder = make_state(tmp_path, 0, 5)
    states.write_json(folder / states.REFUSED, reason)
    assert bool(states.refusal_of(folder, states.manifest_in(folder))) == stands
    (folder / "rank-0-a.shard").unlink()
    assert states.refusal_of(folder, states.manifest_in(folder)) == reason


def test_a_shard_that_is_larger_than_the_limit_on_data_is_read(tmp_path):
    shards.write(path := tmp_path / "a.shard", [shards.ShardItem("weight", {}, [bytes(1 << 20)] * 96)])
    source = f"print(len(shards.Shard(pathlib.Path({str(path)!r}), {shards.seal(path)})['weight']) >> 20)"
    command = [sys.executable, "-c", f"import pathlib; from hangdog.remedy.state.store import shards; {source}"]
    limit = lambda: resource.setrlimit(resource.RLIMIT_DATA, (64 << 20, 64 << 20))  # noqa: E731
    assert subprocess.check_output(command, preexec_fn=limit, timeout=PATIENCE_S) == b"96\n"


def test_one_replica_at_a_time_takes_over_from_a_writer_whose_bytes_have_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "BEAT_S", 0.02)
    monkeypatch.setattr(sharing, "TAKE_OVER_S", 0.5)
    drafts, gpu_moves, results = [], threading.Event(), []

    def chunks():
        drafts.append(max(name for name in os.listdir(tmp_path) if ".draft" in name))
        if len(drafts) < 3:
            gpu_moves.wait(PATIENCE_S)
        yield b"12345678"

    def replica():
        results.append(sharing.write_each_once(tmp_path, {"a": lambda: [shards.ShardItem("weight", {}, chunks())]}))

    for _ in range(6):
        threading.Thread(target=replica, daemon=True).start()
    wait_for(lambda: len(results) == 4)
    gpu_moves.set()
    wait_for(lambda: len(results) == 6 and os.listdir(tmp_path) == ["a"])
    assert (drafts[:3], sorted(results)) == (["a.draft0", "a.draft1", "a.draft2"], [[]] * 5 + [["a"]])


@pytest.mark.parametrize(
    ("state", "limit", "free", "words"),
    [
        (StateSize(10 * GIB, 0, 2, False), None, 99, "the state is 20.0 GiB, and writing it takes about 10 s, at the"),
        (StateSize(10 * GIB, 0, 1, False), (30, "x"), 99, "That fits in the 30 s after TERM (x)"),
        (StateSize(28 * GIB, 0, 1, False), (30, "x"), 99, "leaves only 30 s (x), and may save nothing"),
        (StateSize(GIB, 60 * GIB, 1, False), (30, "x"), 99, "60 s for the frozen weights if there is time. That fits"),
        (
            StateSize(5 * GIB, 0, 2, True),
            None,
            99,
            "without any frozen weights, and writing it takes about 20 s",
        ),
        (StateSize(10 * GIB, 0, 1, False), None, 9, "Only 9.0 GiB of disk are free"),
    ],
)
def test_the_forecast_gives_the_size_and_whether_there_will_be_time(state, limit, free, words):
    assert words in forecast.describe(state, GIB, free * GIB, limit)


def test_the_time_to_save_is_the_schedulers(tmp_path):
    (config := tmp_path / "slurm.conf").write_text("#KillWait=5\nKillWait=120\n")
    assert forecast.time_to_save({"SLURM_JOB_ID": "1", "SLURM_CONF": str(config)}) == (120, "Slurm's KillWait")
    assert forecast.time_to_save({"KUBERNETES_SERVICE_HOST": ""})[0] == 30
    assert forecast.time_to_save({}) is None


def test_the_trial_write_leaves_nothing(tmp_path):
    assert "the state is 2 MiB" in forecast.forecast(StateSize(2 << 20, 0, 1, False), tmp_path, 60)
    assert not list(tmp_path.iterdir())
