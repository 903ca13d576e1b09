import signal

import pytest

from hangdog.collect.probe_client.injection import probe_folder
from tests.support.standin_gpu.build import has_cuda_torch
from tests.support.standin_gpu.nvml import nvml  # noqa: F401


def pytest_configure():
    """A shell starts a background command with these ignored, and every job of the tests would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGQUIT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


def pytest_runtest_setup(item):
    if item.get_closest_marker("needs_cuda_torch") and not has_cuda_torch():
        pytest.skip("it needs the CUDA build of torch: run `make test-newest`")


@pytest.fixture
def probes():
    with probe_folder() as folder:
        yield folder
