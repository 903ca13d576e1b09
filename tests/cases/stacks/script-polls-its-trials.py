# /// case
# story = "A launch script starts two trials and polls them. One has finished, and the other takes its own lock twice."
# ranks = 0
# expect = "hang"
# causes = ["lock-cycle"]
# provable = false
# ///
import subprocess, sys, threading, time

if len(sys.argv) == 1:
    trials = [subprocess.Popen([sys.executable, __file__, str(seed)]) for seed in range(2)]
    while any(trial.poll() is None for trial in trials):
        time.sleep(0.5)
elif sys.argv[1] == "1":
    lock = threading.Lock()
    with lock:
        open("onset", "w").close()
        with lock:  # blame
            pass
