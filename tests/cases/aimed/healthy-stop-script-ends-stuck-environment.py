# /// case
# story = "An environment server comes with a stop script that reads its pid file. A timer runs the script after 11 s, while the trainer waits for the stuck server to finish."
# ranks = 0
# expect = "healthy"
# fools_a_guess = true
# ///
import multiprocessing as mp
import pathlib
import subprocess
import threading
import time

weight = 0.0


def train(steps):
    global weight
    for step in range(steps):
        error = weight - 3.0
        weight -= 0.05 * error
        print(f"step {step} loss {error * error:.4f}", flush=True)
        time.sleep(0.02)


def serve():
    threading.Event().wait()


def stop_server():
    subprocess.run(["sh", "stop_env.sh"], check=True)


pathlib.Path("stop_env.sh").write_text('kill "$(cat env.pid)"\n')
server = mp.Process(target=serve)
server.start()
pathlib.Path("env.pid").write_text(str(server.pid))
train(30)
threading.Timer(11, stop_server).start()
server.join()
train(5)
print("done")
