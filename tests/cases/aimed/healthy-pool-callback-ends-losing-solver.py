# /// case
# story = "Two solvers race, one in a Pool and one in a process that gets stuck. The trainer joins the stuck one; the Pool's result callback ends it when the other finishes after 8 s."
# ranks = 0
# expect = "healthy"
# ///
import multiprocessing as mp
import time

weight = 0.0


def train(steps):
    global weight
    for step in range(steps):
        error = weight - 3.0
        weight -= 0.05 * error
        print(f"step {step} loss {error * error:.4f}", flush=True)
        time.sleep(0.02)


def exact():
    mp.Semaphore(0).acquire()


def approximate():
    time.sleep(8)
    return 0.5


train(30)
with mp.Pool(1) as pool:
    solver = mp.Process(target=exact)
    solver.start()
    answer = pool.apply_async(approximate, callback=lambda _: solver.kill())
    solver.join()
    print(answer.get())
train(5)
print("done")
