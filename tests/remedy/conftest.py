import pytest

from tests.remedy.lab import Lab, host


@pytest.fixture(scope="package")
def hosted():
    with host(["heal", "rescue", "resume"]) as running:
        yield running


@pytest.fixture(scope="package")
def hosted_bare():
    with host([]) as running:
        yield running


@pytest.fixture
def lab(hosted, tmp_path):
    made = Lab(hosted, tmp_path)
    yield made
    made.close()


@pytest.fixture
def bare(hosted_bare, tmp_path_factory):
    """The same, without the remedies."""
    made = Lab(hosted_bare, tmp_path_factory.mktemp("bare"))
    yield made
    made.close()
