# /// case
# story = "A forked stager has one barrier for each of 24 shards, and meets the trainer there when the shard is staged. One shard takes it 11 s."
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


def stage(barriers):
    for shard in range(len(barriers)):
        time.sleep(11 if shard == 20 else 0.01)
        barriers[shard].wait()


barriers = [mp.Barrier(2) for _ in range(24)]
stager = mp.Process(target=stage, args=(barriers,))
stager.start()
for barrier in barriers:
    barrier.wait()
    train(2)
stager.join()
print("done")
