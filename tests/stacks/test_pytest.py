"""A pytest session that hangs: the report names the test, and the session still writes its results."""

import sys
from xml.etree import ElementTree

import pytest

from tests.support.jobs import HANGDOG, Job, write_script

SUITE = """
    import threading
    import pytest

    lock = threading.Lock()

    def test_fails_normally():
        assert 1 == 2

    @pytest.mark.parametrize("workers", [1])
    def test_loader(workers):
        with lock:
            with lock:
                pass
"""


@pytest.mark.parametrize(
    "options", [(), pytest.param(("-p", "xdist.plugin", "-n", "1"), marks=pytest.mark.slow)], ids=str
)
def test_the_stuck_test_is_named_and_fails_in_the_summary_and_in_junit(tmp_path, options):
    session = [sys.executable, "-m", "pytest", write_script(tmp_path, SUITE, "hung_test.py"), "--junitxml=junit.xml"]
    limits = ["--stall-after", "20s", "--give-up-after", "20s"] if options else []
    command = [HANGDOG, "run", "--dir", "watch", "--on-hang", "kill", *limits, "--", *session, *options]
    with Job(tmp_path, command, {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}) as job:
        assert job.wait() == 124
        finding = job.reports()[-1]["findings"][0]
        assert (finding["cause"], finding["locations"][0]["line"]) == ("lock-cycle", 12)
        assert "`hung_test.py::test_loader[1]`" in finding["evidence"][0]
        assert "2 failed" in job.stdout and "hung_test.py:12: TimeoutError" in job.stdout
    failures = {
        each.get("name"): each[0].get("message") for each in ElementTree.parse(tmp_path / "junit.xml").iter("testcase")
    }
    assert failures["test_fails_normally"] == "assert 1 == 2"
    assert "hangdog ended the run" in failures["test_loader[1]"]
