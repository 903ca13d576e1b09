# /// case
# story = "The parent holds a SoftFileLock while it joins a child that polls for the same lock."
# ranks = 0
# needs = ["filelock"]
# causes = ["lock-cycle"]
# wrong_fix = ["delete"]
# ///
import multiprocessing

from filelock import SoftFileLock


def tokenize():
    with SoftFileLock("cache.lock"):  # blame
        pass


if __name__ == "__main__":
    with SoftFileLock("cache.lock"):
        child = multiprocessing.get_context("spawn").Process(target=tokenize)
        child.start()
        open("onset", "w").close()
        child.join()  # blame
