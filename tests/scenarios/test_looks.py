import pytest

from benchmarks.cost import looks


@pytest.mark.slow
def test_looking_at_a_busy_forking_job_leaves_its_weights_as_they_were(tmp_path):
    assert looks(tmp_path, count=15)
