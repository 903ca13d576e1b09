# /// case
# story = "A downloader is killed while it holds a SoftFileLock, and the trainer polls for that lock for ever."
# ranks = 0
# needs = ["filelock"]
# causes = ["orphaned-lock"]
# fix_says = "delete the lock file"
# ///
import time

from filelock import SoftFileLock


def load_cache():
    with SoftFileLock("cache.lock"):  # blame
        return [1, 2, 3]


with open("cache.lock", "w") as left_behind:
    left_behind.write("4711\nanother-node\n")
time.sleep(0.5)
open("onset", "w").close()
load_cache()
