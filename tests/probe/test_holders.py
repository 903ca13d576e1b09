"""Locks that are taken in unusual ways, import locks, fork hooks and servers, in real processes without torch."""

import pytest

from tests.probe.waiting import examined
from tests.support.jobs import wait_for
from tests.support.pythons import SUPPORTED, python

VERSIONS = [pytest.param(each, marks=[] if each == "3.11" else pytest.mark.slow) for each in SUPPORTED]

# name: the cause, whether it is called hung, and a program whose guilty line is marked
FAULTY = {
    "a body on the line of its with": (
        "lock-cycle",
        True,
        """
        lock = threading.Lock()
        def flush():
            with lock: print("flushed")  # blame
        with lock: ready(), flush()
        """,
    ),
    "a lock held inside a context manager": (
        "lock-cycle",
        True,
        """
        import contextlib
        class Store:
            def __init__(self):
                self._guard = threading.Lock()
            @contextlib.contextmanager
            def transaction(self):
                with self._guard:
                    yield
            def save(self):
                with self.transaction():
                    start(self.size).join()  # blame
            def size(self):
                with self._guard:
                    return 0
        ready(), Store().save()
        """,
    ),
    "locks taken by hand in two orders": (
        "lock-cycle",
        True,
        """
        a, b, both = threading.Lock(), threading.Lock(), threading.Barrier(2)
        def move(first, second):
            first.acquire()
            try:
                both.wait()
                second.acquire()  # blame
            finally:
                first.release()
        start(move, b, a), ready(), move(a, b)
        """,
    ),
    "a lock on an exit stack": (
        "lock-cycle",
        True,
        """
        import contextlib
        lock = threading.Lock()
        def enter(depth):
            with contextlib.ExitStack() as stack:
                stack.enter_context(lock)  # blame
                return depth and enter(depth - 1)
        ready(), enter(1)
        """,
    ),
    "a lock that a call gives": (
        "lock-cycle",
        False,
        """
        locks = [threading.Lock()]
        def lock_for(key):
            return locks[hash(key) % len(locks)]
        def put(key):
            with lock_for(key):  # blame
                return key and put(key - 1)
        ready(), put(1)
        """,
    ),
    "a thread that imports the module which joins it": (
        "lock-cycle",
        True,
        """
        open("plugin.py", "w").write("import __main__\\n__main__.start(lambda: __import__('plugin')).join()")
        sys.path.insert(0, "."), ready()
        import plugin  # blame
        """,
    ),
    "a poll for a thread that needs the poller's lock": (
        "lock-cycle",
        False,
        """
        lock = threading.Lock()
        def upload():
            with lock:
                pass
        with lock:
            uploader = threading.Thread(target=upload)
            uploader.start(), ready()
            while uploader.is_alive():
                time.sleep(0.5)  # blame
        """,
    ),
    "a fork hook that waits for a lock": (
        "lock-cycle",
        True,
        """
        locks, rows, held = [threading.Lock(), threading.Lock()], queue.Queue(), threading.Event()
        def take_all():
            for each in locks:
                each.acquire()
        def write():
            with locks[1]:
                held.set()
                while not locks[0].locked():
                    time.sleep(0.01)
                with locks[0]:
                    pass
        os.register_at_fork(before=take_all)
        start(write), held.wait(), ready()
        mp.Process(target=print).start()  # blame
        """,
    ),
    "a pool whose result thread has died": (
        "producer-gone",
        None,
        """
        class Rejected(Exception):
            def __init__(self, row, why):
                super().__init__(why)
        def check(row):
            raise Rejected(row, "empty")  # blame
        pool = mp.Pool(1)
        ready(), pool.map(check, [1])
        """,
    ),
    "a spin on a flag whose thread has died": (
        "producer-gone",
        False,
        """
        done = []
        def fetch():
            done.append({}["url"])  # blame
        threading.Thread(target=fetch).start(), ready()
        while not done:
            pass
        """,
    ),
    "a manager's queue that nobody fills": (
        "blocked-io",
        None,
        """
        import http.server
        start(http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler).serve_forever)
        results = mp.Manager().Queue()
        ready(), results.get()  # blame
        """,
    ),
}

# Each looks like one of those, and will go on.
HEALTHY = {
    "a module that is slow to import": """
        open("plugin.py", "w").write("import __main__, time\\n__main__.begun.set()\\ntime.sleep(99)")
        sys.path.insert(0, ".")
        begun = threading.Event()
        start(__import__, "plugin"), begun.wait(), ready()
        import plugin
    """,
    "a lock taken by hand and handed to a timer": """
        lock = threading.Lock()
        def give_back():
            time.sleep(99)
            getattr(lock, "rel" + "ease")()
        def wait_for_turn():
            with lock:
                pass
        lock.acquire()
        start(give_back), ready()
        wait_for_turn()
    """,
    "a body on the line of its with, whose holder sleeps": """
        lock, held = threading.Lock(), threading.Event()
        def save():
            with lock: held.set(), time.sleep(99)
        start(save), held.wait(), ready()
        with lock: print("saved")
    """,
    "a fork hook that waits for a slow holder": """
        lock, held = threading.Lock(), threading.Event()
        def write():
            with lock:
                held.set(), time.sleep(99)
        os.register_at_fork(before=lambda: lock.acquire(), after_in_parent=lock.release)
        start(write), held.wait(), ready()
        mp.Process(target=print).start()
    """,
}


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("name", FAULTY)
def test_the_cause_and_the_line(tmp_path, name, version):
    cause, proved, source = FAULTY[name]
    seen = []

    def is_right():
        report = examine()
        first, lines = report.findings[0], (tmp_path / "train.py").read_text().splitlines()
        blames = any(lines[at.line - 1].endswith("# blame") for at in first.locations[:3] if "train.py" in at.file)
        seen[:] = [first, report.verdict]
        return (first.cause, blames) == (cause, True) and proved in (
            None,
            report.verdict == "hung" or report.likely_hung,
        )

    with examined(tmp_path, python(version), source) as examine:
        wait_for(is_right, seen, seconds=20)
    assert "serve" not in seen[0].summary


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("name", HEALTHY)
def test_never_called_hung(tmp_path, name, version):
    with examined(tmp_path, python(version), HEALTHY[name]) as examine:
        reports = [examine() for _ in range(3)]
    assert {(report.verdict, report.likely_hung) for report in reports} == {("stalled", False)}
    assert reports[-1].findings[0].cause not in ("fork-unsafe", "orphaned-lock")
