# /// case
# story = "A Hydra sweep on submitit's local launcher. One trial deadlocks, and its sibling works on for a while."
# ranks = 0
# needs = ["hydra-submitit-launcher"]
# expect = "hang"
# causes = ["lock-cycle"]
# provable = false
# ///
import os, sys, threading, time
import hydra

ONSET = os.path.abspath("onset")

@hydra.main(version_base=None)
def main(cfg):
    import hangdog
    lock = threading.Lock()
    for step in range(60 if cfg.seed == 2 else 20):
        with lock:
            hangdog.progress()
            time.sleep(0.1)
            if cfg.seed == 1 and step == 10:
                open(ONSET, "w").close()
                with lock:  # blame
                    pass
    print("finished", cfg.seed)

if __name__ == "__main__":
    sys.argv += ["-m", "+seed=0,1,2", "hydra/launcher=submitit_local"]
    main()
