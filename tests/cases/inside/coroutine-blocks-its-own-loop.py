# /// case
# story = "A coroutine calls the blocking wrapper that hands coroutines to its own loop."
# ranks = 0
# causes = ["lock-cycle"]
# fix_says = "`await`"
# provable = true
# ///
import asyncio
import threading

loop = asyncio.new_event_loop()
threading.Thread(target=loop.run_forever, daemon=True, name="io").start()


def sync(coroutine):
    return asyncio.run_coroutine_threadsafe(coroutine, loop).result()


async def fetch():
    return sync(asyncio.sleep(0))  # blame


open("onset", "w").close()
sync(fetch())
