# /// case
# story = "A spawned evaluator spends 8 s on its imports before it unpickles its arguments, among them the semaphore on which the trainer is already waiting."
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


def evaluate(ready):
    ready.release()


if __name__ == "__main__":
    train(30)
    context = mp.get_context("spawn")
    ready = context.Semaphore(0)
    evaluator = context.Process(target=evaluate, args=(ready,))
    evaluator.start()
    ready.acquire()
    evaluator.join()
    train(5)
else:
    time.sleep(8)
print("done")
