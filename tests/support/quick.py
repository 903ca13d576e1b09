"""The pytest plugin of `make quick`, which runs every test that starts no process and needs no torch.

No list says which tests those are. A test is skipped at the moment when it would start a process, or import one of
the large packages that the quick environment lacks. `make test` does not load this plugin, and runs them all.
"""

import multiprocessing.util
import sys
from collections import defaultdict

import pytest

LARGE_PACKAGES = {"numpy", "playwright", "torch"}
PROCESS_EVENTS = {"os.exec", "os.fork", "os.forkpty", "os.posix_spawn", "os.system", "subprocess.Popen"}
SAMPLE_SIZE = 10
STARTS_A_PROCESS = "it starts a process"


class ProcessGuard:
    """Stops a running test from starting a process, and remembers that it tried."""

    def __init__(self):
        self.in_test = False
        self.refused = False

    def refuse(self, *_):
        self.refused = True
        pytest.skip(STARTS_A_PROCESS)

    def audit(self, event, _):
        if self.in_test and event in PROCESS_EVENTS:
            self.refuse()


guard = ProcessGuard()


def pytest_configure(config):
    sys.addaudithook(guard.audit)
    multiprocessing.util.spawnv_passfds = guard.refuse  # The spawn and forkserver methods raise no audit event.
    in_a_thread = f"ignore:(?s).*Skipped. {STARTS_A_PROCESS}:pytest.PytestUnhandledThreadExceptionWarning"
    config.addinivalue_line("filterwarnings", in_a_thread)


def missing_package(error):
    """Return the large package whose absence caused this exception, or None."""
    while error:
        if isinstance(error, ModuleNotFoundError) and error.name in LARGE_PACKAGES:
            return error.name
        error = error.__cause__
    return None


def skip(report, path, reason):
    report.outcome, report.longrepr = "skipped", (str(path), 0, reason)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    if report.failed and (package := missing_package(report.call.excinfo.value)):
        skip(report, collector.path, f"it needs {package}")
        # pytest keeps the half-imported module, and a test file that imports from it would fail on a missing name.
        sys.modules.pop(collector.nodeid.removesuffix(".py").replace("/", "."), None)
    return report


def pytest_collection_modifyitems(config, items):
    """Keep ten evenly spaced cases of each test that is marked `sampled`."""
    cases = defaultdict(list)
    for item in items:
        if item.get_closest_marker("sampled"):
            cases[item.function].append(item)
    dropped = set()
    for each in cases.values():
        dropped |= set(each) - {each[index * len(each) // SAMPLE_SIZE] for index in range(SAMPLE_SIZE)}
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    guard.in_test, guard.refused = True, False
    try:
        return (yield)
    finally:
        guard.in_test = False


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if guard.refused and call.when == "call":
        # The code under test may have caught the refusal, or met it in another thread.
        skip(report, item.path, STARTS_A_PROCESS)
    elif report.failed and call.excinfo and (package := missing_package(call.excinfo.value)):
        skip(report, item.path, f"it needs {package}")
    return report
