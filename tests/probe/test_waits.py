"""Each kind of wait, in a real process without torch, under each Python: what is proved, and what must not be."""

import time

import pytest

from tests.probe.waiting import examined
from tests.support.jobs import wait_for
from tests.support.pythons import SUPPORTED, python, under_each_python

# name: the cause, and a program whose guilty line is marked
HUNG = {
    "a lock named twice on one line": (
        "orphaned-lock",
        """
        lock = threading.Lock()
        ready(), lock.acquire(), lock.acquire()  # blame
        """,
    ),
    "an asyncio lock that a cancelled task kept": (
        "orphaned-lock",
        """
        async def main():
            lock = asyncio.Lock()
            await asyncio.ensure_future(lock.acquire())
            ready()
            async with lock:  # blame
                pass
        asyncio.run(main())
        """,
    ),
    "an asyncio lock taken twice": (
        "lock-cycle",
        """
        async def main():
            lock = asyncio.Lock()
            async with lock:
                ready()
                await lock.acquire()  # blame
        asyncio.run(main())
        """,
    ),
    "two locks in one with": (
        "lock-cycle",
        """
        a, b, both = threading.Lock(), threading.Lock(), threading.Barrier(2)
        class Meet:
            __enter__ = lambda self: both.wait()
            __exit__ = print
        meet = Meet()
        def other():
            with b, meet, a:
                pass
        start(other), ready()
        with a, meet, b:  # blame
            pass
        """,
    ),
    "a private lock taken twice": (
        "lock-cycle",
        """
        class Cache:
            def __init__(self):
                self.__locks = {"rows": threading.Lock()}
            def read(self, name, again):
                with self.__locks[name]:  # blame
                    return again and self.read(name, False)
        ready(), Cache().read("rows", True)
        """,
    ),
    "a join under the lock that the thread needs": (
        "lock-cycle",
        """
        lock = threading.RLock()
        with lock:
            thread = start(lambda: lock.acquire())
            ready(), thread.join()  # blame
        """,
    ),
    "an RLock whose owner ended": (
        "orphaned-lock",
        """
        lock = threading.RLock()
        start(lambda: lock.acquire()).join(), ready()
        lock.acquire()  # blame
        """,
    ),
    "a producer that raised into its future": (
        "producer-gone",
        """
        items, pool = queue.SimpleQueue(), futures.ThreadPoolExecutor(1)
        pool.submit(lambda: items.put(1 / 0)).exception()  # blame
        ready(), items.get()
        """,
    ),
    "a producer that logged its exception and returned": (
        "producer-gone",
        """
        import logging
        items = queue.Queue()
        def produce():
            try:
                items.put(1 / 0)  # blame
            except ZeroDivisionError as error:
                logging.warning("giving up: %s", error)
        start(produce).join(), ready(), items.get()
        """,
    ),
    "a task that waits on its own full pool": (
        "lock-cycle",
        """
        pool = futures.ThreadPoolExecutor(1)
        def outer():
            return pool.submit(int).result()  # blame
        ready(), pool.submit(outer).result()
        """,
    ),
    "an asyncio producer that raised": (
        "producer-gone",
        """
        async def produce(items):
            await items.put(1 / 0)  # blame
        async def main():
            items = asyncio.Queue()
            task = asyncio.ensure_future(produce(items))
            await asyncio.sleep(0.01)
            ready()
            await items.get()
        asyncio.run(main())
        """,
    ),
    "a pool made before the fork": (
        "fork-unsafe",
        """
        pool = futures.ThreadPoolExecutor(1)
        pool.submit(int).result(), time.sleep(0.2)
        def child():
            ready(), pool.submit(int).result()  # blame
        (process := mp.Process(target=child)).start(), process.join()
        """,
    ),
    "a process killed holding a lock": (
        "orphaned-lock",
        """
        lock = mp.Lock()
        (process := mp.Process(target=lambda: (lock.acquire(), os.kill(os.getpid(), 9)))).start(), process.join()
        ready()
        with lock:  # blame
            pass
        """,
    ),
    "a worker that raised before its answer": (
        "worker-died",
        """
        results = mp.Queue()
        def work():
            results.put(1 / 0)  # blame
        (process := mp.Process(target=work)).start(), process.join()
        ready(), results.get()
        """,
    ),
    "both ends of a pipe receive": (
        "lock-cycle",
        """
        ours, theirs = mp.Pipe()
        mp.Process(target=theirs.recv).start()
        ready(), ours.recv()  # blame
        """,
    ),
    "a join before the queue is emptied": (
        "blocked-io",
        """
        results = mp.Queue()
        (process := mp.Process(target=results.put, args=(bytes(1 << 20),))).start()
        ready(), process.join()  # blame
        """,
    ),
    "output that nobody reads": (
        "blocked-io",
        """
        child = subprocess.Popen(["head", "-c", "1000000", "/dev/zero"], stdout=subprocess.PIPE)
        ready(), child.wait()  # blame
        """,
    ),
    "a file lock held by the waiting parent": (
        "lock-cycle",
        """
        def locked():
            file = open("cache.lock", "w")
            fcntl.flock(file, fcntl.LOCK_EX)  # blame
            return file
        held = locked()
        (process := mp.Process(target=locked)).start(), ready(), process.join()
        """,
    ),
    "a thread that keeps the process from exiting": (
        "exit-blocked",
        """
        records = queue.Queue()
        def write():
            records.get()  # blame
        threading.Thread(target=write).start(), ready()
        """,
    ),
}

# Each looks hung, and something could still wake it.
STALLED = {
    "a finalizer": "import weakref\nevent = threading.Event()\nclass Box: pass\nbox = Box()\n"
    "weakref.finalize(box, event.set)\nstart(lambda held: time.sleep(600), box)\ndel box\nready(), event.wait()",
    "a weak reference's callback": "import weakref\nevent = threading.Event()\nclass Box: pass\nbox = Box()\n"
    "ref = weakref.ref(box, lambda _: event.set())\nstart(lambda held: time.sleep(600), box)\ndel box\n"
    "ready(), event.wait()",
    "a destructor": "event = threading.Event()\nclass Box:\n    def __del__(self): event.set()\n"
    "start(lambda held: time.sleep(600), Box())\nready(), event.wait()",
    "a hook for a thread's exception": "event = threading.Event()\nthreading.excepthook = lambda _: event.set()\n"
    "ready(), event.wait()",
    "a logging handler": "import logging.handlers\nitems = queue.Queue()\n"
    "logging.root.addHandler(logging.handlers.QueueHandler(items))\n"
    "start(lambda: (time.sleep(600), logging.error('late')))\nready(), items.get()",
    "a stream that stands in for stdout": "items = queue.Queue()\n"
    "class Tee:\n    write = lambda _, text: items.put(text)\n"
    "sys.stdout = Tee()\nstart(lambda: (time.sleep(600), print('late')))\nready(), items.get()",
    "a timer that sets the event": "event = threading.Event()\nthreading.Timer(600, lambda: event.set()).start()\n"
    "ready(), event.wait()",
    "a producer behind two calls": "items = queue.Queue()\nclass Feed:\n    def send(self): items.put(1)\n"
    "def relay(): Feed().send()\nstart(lambda: (time.sleep(600), relay()))\nready(), items.get()",
    "a queue in a list too long to search": "items = queue.Queue()\nboxes = [[] for _ in range(99999)] + [items]\n"
    "start(lambda: (time.sleep(600), boxes[-1].put(1)))\nready(), items.get()",
    "a time-out": "ready(), threading.Event().wait(600)",
    "an alarm": "signal.alarm(600)\nready(), threading.Event().wait()",
    "a watchdog that interrupts": "import _thread\nthreading.Timer(600, _thread.interrupt_main).start()\n"
    "ready(), threading.Event().wait()",
    "a watchdog that kills the child": "child = subprocess.Popen('cat', stdin=subprocess.PIPE)\n"
    "threading.Timer(600, child.kill).start()\nready(), child.wait()",
    "a child that signals its parent": "wake = lambda: (time.sleep(600), os.kill(os.getppid(), 10))\n"
    "mp.Process(target=wake).start()\nready(), threading.Event().wait()",
    "a child that only has to exit": "(child := mp.Process(target=time.sleep, args=(600,))).start()\n"
    "import multiprocessing.connection\nready(), multiprocessing.connection.wait([child.sentinel])",
    "a socket that the kernel times out": "ours, theirs = socket.socketpair()\n"
    "ours.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack('ll', 600, 0))\nready(), ours.recv(1)",
    "a pipe written by number": "reader, writer = os.pipe()\nstart(lambda: (time.sleep(600), os.write(writer, b'x')))\n"
    "ready(), os.read(reader, 1)",
    "a tracker that is being flushed": "os.mkdir('site-packages'), os.mkdir('site-packages/wandb')\n"
    "open('site-packages/wandb/__init__.py', 'w').write('import threading, time\\ndone = threading.Event()\\n'\n"
    "'def upload(): time.sleep(600), done.set()\\ndef finish(): threading.Thread(target=upload).start(), "
    "done.wait()')\n"
    "sys.path.append(os.path.abspath('site-packages'))\nimport wandb\nready(), wandb.finish()",
    "a named pipe": "os.mkfifo('fifo')\nready(), open('fifo')",
    "standard input": "ready(), sys.stdin.read()",
    "two threads that take turns": "ping, pong = mp.Pipe()\ndef echo(end):\n    while True: end.send(end.recv())\n"
    "mp.Process(target=echo, args=(pong,)).start()\nping.send(0), ready(), echo(ping)",
}


def is_called_hung(report):
    return report.verdict == "hung" or report.likely_hung


def blamed_line(folder):
    lines = (folder / "train.py").read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if line.endswith("# blame"))


@under_each_python(HUNG)
def test_proved(tmp_path, name, version):
    cause, source = HUNG[name]
    if version == "3.9" and name == "two locks in one with":
        pytest.skip("Python 3.9 cannot tell which item of a `with` is being entered")
    with examined(tmp_path, python(version), source) as examine:
        report = wait_for(lambda: is_called_hung(found := examine()) and found, "a proof", seconds=30)
    assert report.findings[0].cause == cause
    assert blamed_line(tmp_path) in [place.line for place in report.findings[0].locations[:3]]


@under_each_python(STALLED)
def test_never_called_hung(tmp_path, name, version):
    with examined(tmp_path, python(version), STALLED[name]) as examine:
        time.sleep(0.2)
        assert [(report.verdict, report.likely_hung) for report in (examine(), examine())] == [("stalled", False)] * 2


@pytest.mark.parametrize("version", SUPPORTED)
def test_a_stack_comes_even_when_the_gil_is_held(tmp_path, version):
    with examined(tmp_path, python(version), "ready(), re.match('(a+)+$', 'a' * 99 + 'b')  # blame") as examine:
        report = examine()
    assert (report.verdict, report.findings[0].cause) == ("stalled", "busy-loop")
    assert report.findings[0].locations[0].line == blamed_line(tmp_path)


@pytest.mark.parametrize("version", SUPPORTED)
def test_a_look_keeps_none_of_the_jobs_objects_alive(tmp_path, version):
    source = """
        import gc, weakref
        gc.disable()
        def step():
            batch = threading.Event()
            alive = weakref.ref(batch)
            ready()
            while not os.path.exists("go"):
                time.sleep(0.01)
            del batch
            print("leaked" if alive() else "freed", flush=True)
        step()
    """
    with examined(tmp_path, python(version), source) as examine:
        examine()
        (tmp_path / "go").touch()
        assert wait_for(lambda: (tmp_path / "stdout.txt").read_text().removeprefix("ready")) == "freed\n"
