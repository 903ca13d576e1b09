# /// case
# story = "A reward solver written in C gives itself 11 s with alarm(), as SAT solvers do. It waits for the rest of a problem that the trainer never sends, and the alarm ends it."
# ranks = 0
# expect = "healthy"
# fools_a_guess = true
# ///
import subprocess
import time

weight = 0.0


def train(steps):
    global weight
    for step in range(steps):
        error = weight - 3.0
        weight -= 0.05 * error
        print(f"step {step} loss {error * error:.4f}", flush=True)
        time.sleep(0.02)


SOURCE = """
#include <unistd.h>
int main(void) { char text[256]; alarm(11); while (read(0, text, sizeof text) > 0); return 0; }
"""
subprocess.run("gcc -x c - -o solver".split(), input=SOURCE, text=True, check=True)
train(30)
with subprocess.Popen(["./solver"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as solver:
    solver.stdin.write(b"p cnf 3 2\n1 -3 0\n")
    print("reward", 1 if solver.stdout.read() else 0)
train(5)
print("done")
