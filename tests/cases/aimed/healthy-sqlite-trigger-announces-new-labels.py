# /// case
# story = "A label store in SQLite has a trigger that announces each new row on the trainer's queue. The labelling thread inserts one after 11 s."
# ranks = 0
# expect = "healthy"
# fools_a_guess = true
# ///
import queue
import sqlite3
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


fresh = queue.Queue()
store = sqlite3.connect("labels.db", check_same_thread=False)
store.create_function("announce", 1, fresh.put)
store.executescript("""
    create table labels (sample, label);
    create temp trigger added after insert on labels begin select announce(new.sample); end;
""")


def label():
    time.sleep(11)
    with store:
        store.execute("insert into labels values (7, 'cat')")


train(30)
threading.Thread(target=label).start()
print("labelled sample", fresh.get())
train(5)
print("done")
