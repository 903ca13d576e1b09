"""A part of the probe that fails is counted and shown, and an ordinary job has no such part."""

import pytest

from tests.support.jobs import watched
from tests.support.probed import compare, every_python, look, started

ORDINARY = """
    import concurrent.futures, logging, multiprocessing, queue, subprocess, threading
    logging.disable()
    subprocess.run(["true"])
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.map(abs, [1])
    with concurrent.futures.ThreadPoolExecutor() as threads:
        threads.submit(lambda: 1 / 0).exception()
    threading.Thread(target=queue.Queue().get, daemon=True).start()
    print()
    input()
"""


@every_python
def test_an_ordinary_job_has_no_failure(probes, tmp_path, version):
    with started(probes, tmp_path, ORDINARY, version) as job:
        look(probes, job.pid)
        assert look(probes, job.pid).gaps == ()


def test_an_ordinary_torch_job_has_no_failure(probes, tmp_path):
    source = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        optimizer = torch.optim.SGD(model.parameters())
        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self):
                return iter(torch.ones(4, 1))
        for data in (torch.ones(4, 1), Stream()):
            for batch in torch.utils.data.DataLoader(data, batch_size=2, num_workers=1):
                model(batch).sum().backward()
                optimizer.step()
        torch.save(model.state_dict(), "model.pt")
        print()
        input()
    """
    with started(probes, tmp_path, source) as job:
        look(probes, job.pid)
        assert look(probes, job.pid).gaps == ()


def test_a_private_name_that_torch_has_dropped_shows_in_the_report(tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/serialization.py").touch()
    (tmp_path / "torch/__init__.py").write_text("from . import serialization\n")
    with watched(tmp_path, "import threading, torch; threading.Event().wait()") as job:
        (gap,) = job.wait_for_report("hung")["unseen"]
        assert gap.startswith("The probe failed at torch.serialization._save (missing) once in pid")
        job.wait_for_output("unseen:")


def test_a_hook_that_keeps_failing_is_counted_under_the_name_of_what_it_observes(probes, tmp_path):
    source = """
        import logging
        for _ in range(8):
            logging.root.makeRecord("name", level=30, fn="", lno=1, msg="", args=(), exc_info=None)
        import threading
        class Nameless(threading.Thread):
            name = property(lambda self: 1 / 0)
        for _ in range(8):
            Nameless().start()
        print()
        input()
    """
    with started(probes, tmp_path, source) as job:
        (gap,) = look(probes, job.pid).gaps
    assert f"threading.Thread.start (ZeroDivisionError) 8 times or more in pid {job.pid}" in gap


def test_a_request_that_fails_is_counted(probes, tmp_path):
    with started(probes, tmp_path, "print(); input()") as job:
        assert probes.ask({job.pid: {"ask": "inspect"}}, 60) == {job.pid: {"failed": "KeyError"}}
        (gap,) = look(probes, job.pid).gaps
    assert "the inspect request (KeyError) once" in gap


def test_a_process_that_dies_of_a_request_is_not_waited_for(probes, tmp_path):
    source = """
        import os, sys
        sys.modules["_hangdog.probe.server"].handlers["die"] = lambda _: os._exit(1)
        print()
        input()
    """
    with started(probes, tmp_path, source) as job:
        assert probes.ask({job.pid: {"ask": "die"}}, deadline_s=86_400) == {job.pid: None}


@pytest.mark.parametrize("parameters", ["number, frame", "*arguments"])
@every_python
def test_what_a_signal_handler_raises_inside_a_hook_reaches_the_job(probes, tmp_path, version, parameters):
    source = f"""
        import signal, sys, threading
        def too_late({parameters}):
            raise TimeoutError
        signal.signal(signal.SIGALRM, too_late)
        class Interrupted(threading.Thread):
            @property
            def name(self):  # which the probe reads
                signal.raise_signal(signal.SIGALRM)
        try:
            Interrupted().start()
            "_hangdog" in sys.modules or signal.raise_signal(signal.SIGALRM)
        except TimeoutError:
            print("timed out")
    """
    assert compare(probes, version, source, tmp_path).stdout == "timed out\n"


@every_python
def test_an_exception_is_noted_with_the_root_of_its_chain_unless_that_is_suppressed(probes, tmp_path, version):
    source = """
        import threading
        def fail(cause):
            try:
                try:
                    raise KeyError("https://user:hunter2@host/")
                except KeyError:
                    raise OSError("in between")
            except OSError as error:
                raise ValueError(threading.current_thread().name) from cause(error)
        for cause in (lambda error: error, lambda error: None):
            thread = threading.Thread(target=fail, args=(cause,))
            thread.start()
            thread.join()
        print()
        input()
    """
    with started(probes, tmp_path, source, version) as job:
        chained, alone = look(probes, job.pid).processes[0].errors
    assert (chained.type, chained.root.type, alone.root) == ("ValueError", "KeyError", None)
    assert "hunter2" not in chained.root.message


@every_python
def test_an_exception_that_a_handler_raises_again_has_the_stack_of_its_first_raise(probes, tmp_path, version):
    source = """
        import threading
        def again(error):
            raise error
        def step():
            raise ValueError
        def engine():
            try:
                step()
            except ValueError as error:
                again(error)
        thread = threading.Thread(target=engine)
        thread.start()
        thread.join()
        print()
        input()
    """
    with started(probes, tmp_path, source, version) as job:
        [error] = look(probes, job.pid).processes[0].errors
    assert [frame.function for frame in error.stack[:3]] == ["step", "engine", "run"]
