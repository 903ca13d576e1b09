"""Who is ruled out as a releaser, and on what grounds: real processes without torch, under each Python."""

import pytest

from tests.probe.waiting import examined, settled
from tests.support.pythons import python, under_each_python

# The wait at the end of each would be released in ten minutes, by a way that is easy to miss.
RELEASED = {
    "a suspended coroutine": """
        async def download(out):
            await asyncio.sleep(600)
            out.put(1)
        def main():
            items, loop = queue.Queue(), asyncio.new_event_loop()
            start(loop.run_forever), asyncio.run_coroutine_threadsafe(download(items), loop)
            ready(), items.get()
        main()
        """,
    "a suspended generator": """
        def steps(out):
            yield
            out.put(1)
        def drive(work):
            for _ in work:
                time.sleep(600)
        items = queue.Queue()
        start(drive, steps(items)), ready(), items.get()
        """,
    "a generator that only the operand stack holds": """
        def steps(out):
            yield
            out.put(1)
        def drive(box):
            for _ in box.pop():
                time.sleep(600)
        items = queue.Queue()
        start(drive, [steps(items)]), ready(), items.get()
        """,
    "a name built at run time": """
        event = threading.Event()
        class Notify:
            def on_end(self):
                event.set()
        start(lambda each: (time.sleep(600), getattr(each, "".join(["on_", "end"]))()), Notify())
        ready(), event.wait()
        """,
    "a global looked up by name": """
        event = threading.Event()
        start(lambda: (time.sleep(600), globals()["tneve"[::-1]].set())), ready(), event.wait()
        """,
    "text that is evaluated": """
        event = threading.Event()
        start(lambda: (time.sleep(600), eval("event.set()"))), ready(), event.wait()
        """,
    "an import inside the thread's function": """
        open("state.py", "w").write("import queue; items = queue.Queue()")
        def download():
            time.sleep(600)
            from state import items
            items.put(1)
        def main():
            from state import items
            start(download), ready(), items.get()
        main()
        """,
    "an import that has not happened yet": """
        event = threading.Event()
        def later():
            time.sleep(600)
            import finisher
        start(later), ready(), event.wait()
        """,
    "a method that a library calls on the job's object": """
        event = threading.Event()
        class Receiver(asyncio.Protocol):
            def data_received(self, data):
                event.set()
        ours, theirs = socket.socketpair()
        child = subprocess.Popen(["sleep", "600"], stdout=theirs)
        loop = asyncio.new_event_loop()
        loop.run_until_complete(loop.create_connection(Receiver, sock=ours))
        start(loop.run_forever), ready(), event.wait()
        """,
    "a callback that native code holds": """
        import ctypes
        event, libc = threading.Event(), ctypes.CDLL(None)
        callback = ctypes.CFUNCTYPE(None)(lambda: event.set())
        libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.sleep, ctypes.c_void_p(600))
        ready(), event.wait()
        """,
    "a callback that only a reference count shows": """
        event = threading.Event()
        sys.addaudithook(lambda name, _: name == "done" and event.set())
        start(lambda: (time.sleep(600), sys.audit("done"))), ready(), event.wait()
        """,
    "a callback in a library's list": """
        import gc
        event = threading.Event()
        gc.callbacks.append(lambda phase, info: info["generation"] > 2 and event.set())
        ready(), event.wait()
        """,
    "a function put into a library": """
        import warnings
        event = threading.Event()
        warnings.showwarning = lambda *_: event.set()
        ready(), event.wait()
        """,
    "a handler that a logger of its own has": """
        import logging
        items = queue.Queue()
        class Relay(logging.Handler):
            def emit(self, record):
                items.put(record)
        logging.getLogger("asyncio").addHandler(Relay())
        ready(), items.get()
        """,
    "a future that a timer settles": """
        pool = futures.ThreadPoolExecutor(1)
        future = pool.submit(threading.Event().wait)
        threading.Timer(600, future.set_result, [0]).start()
        ready(), future.result()
        """,
    "a lock that another thread breaks": """
        lock = threading.Lock()
        start(lambda: (time.sleep(600), lock.release()))
        with lock:
            ready(), lock.acquire()
        """,
    "a socket that another thread shuts down": """
        ours, theirs = socket.socketpair()
        start(lambda: (time.sleep(600), ours.shutdown(socket.SHUT_RDWR))), ready(), ours.recv(1)
        """,
    "a child's thread that prints": """
        code = "import threading; threading.Timer(600, print).start(); threading.Event().wait()"
        child = subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE)
        ready(), child.stdout.readline()
        """,
    "a signal that asyncio handles": """
        async def main():
            resume = asyncio.Event()
            asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, resume.set)
            ready()
            await resume.wait()
        asyncio.run(main())
        """,
    "the signal that asks it to stop": """
        event = threading.Event()
        signal.signal(signal.SIGTERM, lambda *_: event.set())
        ready(), event.wait()
        """,
    "a library in a folder named torch": """
        os.makedirs(site := os.path.abspath("envs/torch/site-packages")), sys.path.append(site)
        open(site + "/feed.py", "w").write("import queue, time; q = queue.Queue(); go = lambda: q.put(time.sleep(600))")
        import feed
        start(feed.go), ready(), feed.q.get()
        """,
    "a tracker that was handed a callback": """
        os.makedirs(site := os.path.abspath("site-packages")), sys.path.append(site), os.mkdir(site + "/wandb")
        open(site + "/wandb/__init__.py", "w").write("import time; upload = lambda done: done(time.sleep(600))")
        import wandb
        items = queue.Queue()
        start(wandb.upload, items.put), ready(), items.get()
        """,
    "faulthandler's watchdog": """
        import faulthandler
        faulthandler.dump_traceback_later(600, exit=True)
        ready(), threading.Event().wait()
        """,
    "a lock whose exit is a callback": """
        lock = threading.Lock()
        with lock:
            start(lambda done: (time.sleep(600), done(None, None, None)), lock.__exit__), ready(), lock.acquire()
        """,
    "garbage with a finalizer": """
        import gc
        class Batch:
            def __del__(self):
                self.pool.put(1)
        def main():
            gc.disable()
            pool, batch = queue.SimpleQueue(), Batch()
            batch.pool, batch.cycle = pool, batch
            del batch
            ready(), pool.get()
        main()
        """,
    "a terminal that a timer closes": """
        pid, terminal = os.forkpty()
        if not pid:
            threading.Event().wait()
        threading.Timer(600, os.close, [terminal]).start(), ready(), os.waitpid(pid, 0)
        """,
    "a child that may die with the thread that started it": """
        child = mp.Process(target=threading.Event().wait)
        start(lambda: (child.start(), time.sleep(600))), time.sleep(0.5), ready(), child.join()
        """,
    "a signal for a ready descriptor": """
        signal.signal(signal.SIGIO, lambda *_: 1 / 0)
        ready(), threading.Event().wait()
        """,
    "a pipe that a child opens by its path": """
        path = lambda: f"/proc/{os.getppid()}/fd/{open('number').read()}"
        mp.Process(target=lambda: (time.sleep(600), open(path(), "w").write("x"))).start()
        reader, writer = os.pipe()
        ready(), os.read(reader, 1)
        """,
    "a semaphore that a starting child has yet to map": """
        if __name__ != "__main__":
            time.sleep(600)
        spawn = multiprocessing.get_context("spawn")
        done = spawn.Semaphore(0)
        spawn.Process(target=print, args=(done,)).start(), ready(), done.acquire()
        """,
    "a connection that the kernel gives up on": """
        server = socket.create_server(("127.0.0.1", 0))
        client = socket.create_connection(server.getsockname())
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 600_000)
        connection = server.accept()
        ready(), client.sendall(bytes(64 << 20))
        """,
    "a future that only a loop's list holds": """
        def serve(inbox):
            for seconds, future in [inbox.pop(), inbox.pop()]:
                time.sleep(seconds), future.set_result(0)
        def main():
            future = futures.Future()
            start(serve, [(0, future), (600, futures.Future())]), ready(), future.result()
        main()
        """,
    "a handler that waits above a join": """
        lock, pool = threading.Lock(), futures.ThreadPoolExecutor(1)
        def save(*unused):
            del unused
            with lock:
                trainer_may_go.set(), ready(), pool.submit(time.sleep, 600).result()
        signal.signal(signal.SIGUSR1, save)
        trainer_may_go = threading.Event()
        threading.Timer(0.2, signal.pthread_kill, [threading.get_ident(), signal.SIGUSR1]).start()
        start(lambda: (trainer_may_go.wait(), lock.acquire())).join()
        """,
    "an alarm that ends a program with no handler": """
        child = subprocess.Popen(["cat"], stdin=subprocess.PIPE, preexec_fn=lambda: signal.alarm(600))
        ready(), child.wait()
        """,
    "an alarm in an isolated Python": """
        code = "import signal, threading; signal.alarm(600); threading.Event().wait()"
        ready(), subprocess.run([sys.executable, "-I", "-c", code])
        """,
    "a program that could be a watchdog": """
        child = subprocess.Popen(["sh", "-c", "sleep 600; kill -INT $PPID"])
        ready(), threading.Event().wait()
        """,
}

# Each is deadlocked on a lock that it holds itself, and has its own means to get out.
WAYS_OUT = {
    "a watchdog that exits": "start(lambda: (time.sleep(600), os._exit(1)))",
    "a watchdog that executes anew": "threading.Timer(600, os.execl, [sys.executable, 'python']).start()",
    "a watchdog that runs scancel": "start(lambda: (time.sleep(600), subprocess.run(['scancel', '1'])))",
    "a watchdog in a child": "mp.Process(target=lambda: (time.sleep(600), os.kill(os.getppid(), 2))).start()",
    "an alarm in a child": "mp.Process(target=lambda: (signal.alarm(600), time.sleep(900))).start()",
}
DEADLOCK = """
lock = threading.Lock()
with lock:
    ready(), lock.acquire()
"""

# Each is stuck beside the prelude's heartbeat, which a search has to rule out.
LIKELY = {
    "a deadlock": DEADLOCK,
    "a deadlock beside a thread that takes the lock too": "def log():\n    time.sleep(600)\n    with lock: pass\n"
    "start(log)" + DEADLOCK,
    "a deadlock beside an exit handler that kills": "import atexit; atexit.register(lambda: os.kill(0, 0))" + DEADLOCK,
    "a deadlock beside a thread that runs programs": "start(lambda: (time.sleep(600), subprocess.run(['nvidia-smi'])))"
    + DEADLOCK,
    "an empty queue": "ready(), queue.Queue().get()",
    "an empty queue whose producer has died": """
        def main():
            items = queue.Queue()
            def produce():
                items.put(1 / 0)
            start(produce).join(), ready(), items.get()
        main()
        """,
    "an empty queue beside a monitor that has its owner": """
        class Trainer:
            def __init__(self):
                self.batches, self.step = queue.Queue(), 0
            def monitor(self):
                while self.step >= 0:
                    time.sleep(0.1)
        trainer = Trainer()
        start(trainer.monitor), ready(), trainer.batches.get()
        """,
}

# Each is deadlocked with no heartbeat, beside one thing. The guess that this takes, or None for a proof.
BESIDE = {
    "nothing": (None, ""),
    "an idle pool": (None, "futures.ThreadPoolExecutor(2).submit(int)"),
    "a child that waits for good": (None, "mp.Process(target=threading.Event().wait).start()"),
    "a thousand idle threads": (None, "work = queue.Queue()\nfor _ in range(1000): start(work.get)"),
    "a thread that sleeps": ("active-thread", "start(time.sleep, 600)"),
    "a thread that waits with a time-out": ("active-thread", "start(threading.Event().wait, 600)"),
    "a thread that listens": ("active-thread", "start(socket.create_server(('127.0.0.1', 0)).accept)"),
    "a native thread that sleeps": (
        "active-thread",
        "import ctypes; libc = ctypes.CDLL(None)\n"
        "libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.sleep, ctypes.c_void_p(600))",
    ),
    "a program without a probe": ("unseen-process", "child = subprocess.Popen(['cat'], stdin=subprocess.PIPE)"),
    "a signal handler": ("handlers", "signal.signal(signal.SIGUSR1, lambda *_: print('save'))"),
}


@under_each_python(RELEASED)
def test_a_wait_that_could_be_released_is_not_even_likely_hung(tmp_path, name, version):
    with examined(tmp_path, python(version), RELEASED[name]) as examine:
        report = settled(examine)
    assert (report.verdict, report.likely_hung) == ("stalled", False)
    assert not [line for line in report.unseen if "probe" in line and "No probe" not in line]


@pytest.mark.parametrize("name", WAYS_OUT)
def test_a_job_with_a_way_out_is_told_so(tmp_path, name):
    with examined(tmp_path, python("3.11"), WAYS_OUT[name] + DEADLOCK) as examine:
        report = settled(examine)
    assert (report.verdict, report.likely_hung, report.findings[0].cause) == ("stalled", False, "lock-cycle")
    assert report.way_out


@under_each_python(LIKELY)
def test_a_hang_beside_a_heartbeat_is_only_likely(tmp_path, name, version):
    with examined(tmp_path, python(version), LIKELY[name]) as examine:
        report = settled(examine)
    assert (report.verdict, report.likely_hung) == ("stalled", True)
    assert [each.kind for each in report.assumed if each.can_err] == ["active-thread"]
    assert report.findings[0].evidence[-1].endswith("at train.py:10 is still active.")


@pytest.mark.parametrize("name", BESIDE)
def test_only_a_still_world_is_hung(tmp_path, name):
    guess, source = BESIDE[name]
    with examined(tmp_path, python("3.11"), source + DEADLOCK, prelude="") as examine:
        report = settled(examine)
    assert (report.verdict, report.likely_hung) == (("stalled", True) if guess else ("hung", False))
    assert [each.kind for each in report.assumed if each.can_err] == ([guess] if guess else [])
