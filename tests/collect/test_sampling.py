"""What a sample of a stack is taken for, and that the job does not notice being sampled."""

import array
import contextlib
import os
import socket

import pytest

from hangdog.collect.activity.sampler import Sampler
from hangdog.collect.activity.spots import SpotReader, ThreadLoad
from hangdog.collect.kernel import procfs
from hangdog.probe import wire
from tests.support.jobs import wait_for
from tests.support.probed import every_python, started

FILES = {"own": "/src/train.py", "threading": "/usr/lib/python3.11/threading.py"}
MODULE = "torch/nn/modules/module.py:_call_impl"
ENGINE = "torch/autograd/graph.py:_engine_run_backward torch/_tensor.py:backward"
BARRIER = "torch/distributed/distributed_c10d.py:barrier"
LOADER = "torch/utils/data/dataloader.py:_try_get_data torch/utils/data/dataloader.py:__next__"
BLOCKED = """
    import os, sys
    sys.modules["_hangdog.probe.progress"].mark()
    print()
    os.read(0, 1)
"""


def answer(stack, steps=9, **fields):
    """Return a probe's answer. The stack is written as `file:function`, innermost first."""
    pairs = [each.split(":") for each in stack.split()]
    frames = [
        (FILES.get(file, f"/env/site-packages/{file}" if file[0] != "/" else file), 1, name) for file, name in pairs
    ]
    counters = array.array("q", [steps] + [0] * wire.SPARE_LOADER).tobytes()
    usual = {"inputs": 0, "step_age_s": 0.1, "usual_step_s": 0.2, "on_gpu": False}
    return usual | {"stack": frames, "counters": counters} | fields


def load(is_asleep):
    found = ThreadLoad(0)
    found.is_asleep, found.starved = is_asleep, 0.5
    return found


def read(stack, is_asleep=False, notes=None, reader=None, **fields):
    return (reader or SpotReader()).read(answer(stack, **fields), {"rank": 0} | (notes or {}), load(is_asleep), 1.0)


@pytest.mark.parametrize(
    ("stack", "facts", "part", "state"),
    [
        (f"own:forward {MODULE} own:main", {}, "compute", "running"),
        (f"own:forward {MODULE} own:main", {"steps": 0}, "startup", "running"),
        (f"torch/_dynamo/convert_frame.py:_compile {MODULE} own:main", {}, "startup", "running"),
        (f"{ENGINE} own:main", {}, "compute", "running"),
        (f"{ENGINE} own:main", {"is_asleep": True}, "waiting", "held"),
        (f"{ENGINE} own:main", {"is_asleep": True, "on_gpu": True}, "compute", "held"),
        (f"own:backward {ENGINE} own:main", {"is_asleep": True}, "compute", "asleep"),
        (f"{BARRIER} own:main", {"on_gpu": True}, "waiting", "held"),
        (f"{BARRIER} own:save_checkpoint own:main", {}, "saving", "held"),
        (f"threading:wait {LOADER} own:main", {"is_asleep": True}, "data", "running"),
        ("own:get_batch own:main", {}, "data", "running"),
        (f"{LOADER} own:evaluate own:train", {}, "validation", "running"),
        (f"{MODULE} own:train_epoch own:evaluate_config", {}, "compute", "running"),
        (f"{MODULE} own:train_and_evaluate", {}, "compute", "running"),
        (f"{MODULE} transformers/trainer.py:evaluate transformers/trainer.py:train", {}, "validation", "running"),
        ("own:__getstate__ torch/serialization.py:save own:main", {}, "saving", "running"),
        (f"own:checkpoint own:forward {MODULE} own:main", {}, "compute", "running"),
        ("own:load_checkpoint own:main", {}, "other", "running"),
        ("torch/utils/tensorboard/writer.py:add_histogram own:main", {}, "other", "running"),
        ("own:log_loss own:main", {}, "other", "running"),
        ("own:main", {"notes": {"phase": "final evaluation"}}, "validation", "running"),
    ],
)
def test_the_part_and_the_state_of_a_stack(stack, facts, part, state):
    spot = read(stack, **facts).spot
    assert (spot.part, spot.state) == (part, state)


@pytest.mark.parametrize(
    ("line", "on_gpu", "part"),
    [
        ("total += loss.item()", True, "compute"),
        ("total += loss.item()", False, "other"),
        ("work.wait()", True, "waiting"),
    ],
)
def test_a_native_wait_is_known_by_its_line(tmp_path, line, on_gpu, part):
    (script := tmp_path / "train.py").write_text(line)
    assert read(f"{script}:main", on_gpu=on_gpu).spot.part == part


def test_a_function_that_trains_is_no_validation_whatever_its_name():
    reader = SpotReader()
    read(f"{ENGINE} own:cross_validate", reader=reader)
    assert read(f"{MODULE} own:cross_validate", reader=reader).spot.part == "compute"


def test_a_wait_for_a_batch_takes_the_line_and_the_state_of_a_busy_worker():
    reader = SpotReader()
    reader.note_worker(answer("own:decode torch/utils/data/_utils/worker.py:_worker_loop own:forked_here"), load(True))
    sample = read(f"threading:wait {LOADER} own:main", is_asleep=True, reader=reader)
    assert [frame.function for frame in sample.spot.frames] == ["decode", "main"]
    assert (sample.spot.inside, sample.spot.state, sample.starved, sample.awaits_workers) == (
        "worker",
        "asleep",
        0,
        True,
    )


@contextlib.contextmanager
def sampled(probes, pid):
    with contextlib.closing(Sampler(probes)) as sampler:
        probes.refresh()
        sampler.follow([probes.pages[pid]])
        yield sampler


def wait_for_samples(sampler, pid, count):
    seen = {0}
    wait_for(lambda: seen.add(sum(sampler.time_of(pid)[0].values())) or len(seen) > count)


@every_python
def test_a_blocked_thread_is_not_woken_and_its_process_shows_no_progress(probes, tmp_path, version):
    with started(probes, tmp_path, BLOCKED, version) as job:
        wait_for(lambda: "pipe_read" in procfs.read(f"/proc/{job.pid}/wchan"))
        before, moved = procfs.read_thread(job.pid, job.pid), procfs.read(f"/proc/{job.pid}/io")
        with sampled(probes, job.pid) as sampler:
            wait_for_samples(sampler, job.pid, 3)
        probes.refresh()
        assert (procfs.read_thread(job.pid, job.pid), probes.pages[job.pid].progress) == (before, 1)
        assert procfs.read(f"/proc/{job.pid}/io") == moved
        assert sampler.time_of(job.pid)[1]["other"].line == 4


def test_the_job_never_sees_that_a_request_pauses_the_collector(probes, tmp_path):
    source = """
        import gc, sys
        server, seen = sys.modules["_hangdog.probe.server"], []
        def as_the_job_might(_):
            seen.append(gc.get_threshold()[0])
            gc.set_threshold(0)
            return {}
        server.handlers["sample"] = as_the_job_might
        gc.set_threshold(555)
        print()
        input()
        print(*seen, gc.get_threshold()[0])
    """
    with started(probes, tmp_path, source) as job:
        for request in ("sample", "mend"):
            probes.ask({job.pid: {"ask": request}}, 60)
        assert job.communicate("\n")[0] == "555 0\n"


def test_a_process_that_does_not_answer_is_asked_once(probes, tmp_path, monkeypatch):
    monkeypatch.setattr("hangdog.collect.activity.sampler.LOST_S", 0.001)
    with started(probes, tmp_path, BLOCKED) as silent, started(probes, tmp_path, BLOCKED) as other:
        os.unlink(address := probes.file(silent.pid, wire.SOCKET))
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as unread, sampled(probes, other.pid) as sampler:
            unread.bind(address)
            sampler.follow([probes.pages[silent.pid], probes.pages[other.pid]])
            wait_for_samples(sampler, other.pid, 3)
            assert unread.recv(100, socket.MSG_DONTWAIT)
            with pytest.raises(BlockingIOError):
                unread.recv(100, socket.MSG_DONTWAIT)
