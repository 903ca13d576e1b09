"""The probe's plugins change nothing that a job computes, and cost nothing until it imports their package."""

import sys

import pytest

from hangdog.probe import wire
from tests.support import stacks
from tests.support.jobs import watched, write_script
from tests.support.probed import run

LOADED = "print(sorted(name for name in sys.modules if '.plugins.' in name and name.startswith('_hangdog')))"


def test_a_plugin_is_loaded_only_with_its_package(probes):
    done = run(probes, [sys.executable, "-c", f"import sys; {LOADED}; import _pytest.runner; {LOADED}"])
    assert done.stdout.splitlines() == ["[]", "['_hangdog.probe.plugins.pytest']"]


def test_a_job_whose_progress_is_not_seen_is_not_given_up_while_it_computes(tmp_path):
    source = """
        import os, time
        while not os.path.exists("rest"):
            pass
        time.sleep(600)
    """
    with watched(tmp_path, source, "--stall-after", "2s", "--give-up-after", "2s", "--on-hang", "kill") as job:
        job.wait_for_output("is not given up while it uses the CPU")
        assert job.wait_for_report("stalled")["blind"].startswith("No step or batch of this job has been seen")
        assert job.process.poll() is None
        (tmp_path / "rest").touch()
        assert job.wait() == 124


def marks_and_failures(probes):
    probes.refresh()
    return [(page.counters[wire.MARKS], page.notes.get("failures")) for page in probes.departed if page.progress]


@pytest.mark.slow
def test_communicators_behave_as_they_do_bare(probes, tmp_path):
    stacks.require("mpi4py", offline=True)
    source = """
        import copy, pickle
        from mpi4py import MPI
        from mpi4py.util import pkl5

        world = MPI.COMM_WORLD
        assert isinstance(world, MPI.Intracomm) and type(world).__name__ == "Intracomm"
        assert pickle.loads(pickle.dumps(world)) is world and copy.copy(world) == world
        half = world.Split(color=0 if world.rank else MPI.UNDEFINED)
        assert (half == MPI.COMM_NULL) == (world.rank == 0)
        twin = world.Dup()
        assert twin.allreduce(sendobj=1) == 2 and pkl5.Intracomm(world).bcast(world.rank) == 0
        assert twin.Create_cart([2]).allgather(world.rank) == [0, 1]
        assert world.send("x", dest=1) is None if world.rank == 0 else world.recv() == "x"
        twin.Free()
        assert twin == MPI.COMM_NULL
        try:
            twin.Barrier()
        except MPI.Exception:
            print("refused")
    """
    options = ["--allow-run-as-root", "--oversubscribe", "--mca", "plm", "isolated", "--mca", "btl", "self,vader"]
    command = ["mpirun", *options, "--mca", "oob_tcp_if_include", "lo", "-n", "2", sys.executable]
    done = run(probes, [*stacks.OFFLINE, *command, write_script(tmp_path, source)], cwd=tmp_path)
    assert (done.returncode, done.stdout.count("refused")) == (0, 2), done.stderr
    assert marks_and_failures(probes) == [(4, None), (4, None)]


@pytest.mark.slow
def test_each_compiled_call_of_jax_is_progress_and_its_check_for_nans_still_works(probes):
    stacks.require("jax")
    source = """if True:
        import jax
        step = jax.jit(lambda x: x / x)
        for _ in range(100):
            step(1.0)
        jax.config.update("jax_debug_nans", True)
        step(jax.numpy.zeros(()))
    """
    assert "FloatingPointError" in run(probes, [sys.executable, "-c", source], {"JAX_PLATFORMS": "cpu"}).stderr
    ((marks, failures),) = marks_and_failures(probes)
    assert 99 <= marks <= 100 and failures is None
