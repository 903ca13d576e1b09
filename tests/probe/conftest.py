import pytest

from hangdog.collect.probes import probe_folder


@pytest.fixture
def probes():
    with probe_folder() as folder:
        yield folder
