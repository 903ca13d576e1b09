# /// case
# story = "An fsspec file system made in the parent is used by a forked child, which polls for an I/O thread that it lacks."
# ranks = 0
# needs = ["fsspec"]
# causes = ["fork-unsafe"]
# must_say = ["fsspec"]
# ///
import asyncio
import multiprocessing

from fsspec.asyn import get_loop, sync

LOOP = get_loop()


def fetch(seconds):
    return sync(LOOP, asyncio.sleep, seconds)  # blame


fetch(0.01)
with multiprocessing.get_context("fork").Pool(1) as pool:
    open("onset", "w").close()
    pool.map(fetch, [0.01])
