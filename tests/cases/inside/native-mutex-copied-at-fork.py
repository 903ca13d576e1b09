# /// case
# story = "A thread is inside a native mutex when a worker is forked. The worker then waits for it with the GIL held."
# ranks = 0
# causes = ["fork-unsafe"]
# ///
import ctypes
import multiprocessing
import threading
import time

libc, mutex, entered = ctypes.PyDLL(None), ctypes.create_string_buffer(64), threading.Event()


def read_header(seconds):
    libc.pthread_mutex_lock(mutex)  # blame
    entered.set()
    time.sleep(seconds)
    libc.pthread_mutex_unlock(mutex)


threading.Thread(target=read_header, args=(0.5,), name="indexer").start()
entered.wait()
with multiprocessing.Pool(1) as pool:
    open("onset", "w").close()
    pool.map(read_header, [0])
