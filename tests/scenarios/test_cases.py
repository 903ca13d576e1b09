"""The cases, run for real. tests/diagnose replays all of them from recordings in a few seconds."""

from importlib.util import find_spec

import pytest

from tests.support import cases, stacks

IN_EVERY_RUN = {
    "iter-runner-eval-exception",
    "prefetcher-worker-killed-holding-write-lock",
    "forked-evaluator-torch-openmp",
    "shared-memory-too-small-for-one-batch",
    "healthy-thread-joins-collective-late",
}


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=case.name, marks=[] if case.name in IN_EVERY_RUN else pytest.mark.slow)
        for case in cases.all_cases()
    ],
)
def test_without_ptrace_or_root(case, tmp_path):
    if case.launcher is cases.deepspeed and not find_spec("deepspeed"):
        pytest.skip("needs the dependency group `stacks`")
    stacks.require(*case.truth.get("needs", ()), offline=case.truth.get("offline", False))
    prefix = () if case.truth.get("needs_ptrace") else cases.UNPRIVILEGED
    assert cases.run(case, tmp_path, prefix=prefix).faults == []
