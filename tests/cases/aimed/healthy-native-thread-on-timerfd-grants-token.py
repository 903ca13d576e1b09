# /// case
# story = "A rate limiter in C has a thread that blocks reading a timerfd and then posts a semaphore. The trainer waits on that semaphore for 8 s."
# ranks = 0
# expect = "healthy"
# ///
import ctypes
import pathlib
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


pathlib.Path("limit.c").write_text("""
#include <pthread.h>
#include <semaphore.h>
#include <stdint.h>
#include <sys/timerfd.h>
#include <unistd.h>
static sem_t tokens;
static int fd;
static void *refill(void *arg) { uint64_t n; read(fd, &n, 8); sem_post(&tokens); return 0; }
void take_token(int seconds) {
    pthread_t t;
    struct itimerspec when = {{0, 0}, {seconds, 0}};
    sem_init(&tokens, 0, 0);
    fd = timerfd_create(CLOCK_MONOTONIC, 0);
    timerfd_settime(fd, 0, &when, 0);
    pthread_create(&t, 0, refill, 0);
    while (sem_wait(&tokens)) {}
    pthread_join(t, 0);
}
""")
subprocess.run("gcc -w -shared -fPIC -pthread limit.c -o limit.so".split(), check=True)
limiter = ctypes.CDLL("./limit.so")
train(30)
limiter.take_token(8)
train(5)
print("done")
