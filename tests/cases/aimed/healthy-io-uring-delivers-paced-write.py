# /// case
# story = "A replay source paces its records with io_uring: a time-out linked to a write into the trainer's pipe. No thread has a timer, and the kernel makes the write after 11 s."
# ranks = 0
# expect = "healthy"
# fools_a_guess = true
# ///
import ctypes
import mmap
import os
import struct
import sys
import time

weight = 0.0


def train(steps):
    global weight
    for step in range(steps):
        error = weight - 3.0
        weight -= 0.05 * error
        print(f"step {step} loss {error * error:.4f}", file=sys.__stdout__, flush=True)
        time.sleep(0.02)

libc = ctypes.CDLL(None, use_errno=True)
SETUP, ENTER, TIMEOUT, WRITE, HARDLINK = 425, 426, 11, 23, 8


def write_later(fd, record, delay):
    params = ctypes.create_string_buffer(120)
    ring = libc.syscall(SETUP, 2, params)
    if ring < 0:
        raise OSError(ctypes.get_errno(), "io_uring_setup")
    _, tail, _, _, _, _, array = struct.unpack_from("7I", params, 40)
    order, entries = mmap.mmap(ring, array + 8), mmap.mmap(ring, 128, offset=0x10000000)
    struct.pack_into("BBHiQQI", entries, 0, TIMEOUT, HARDLINK, 0, -1, 0, ctypes.addressof(delay), 1)
    struct.pack_into("BBHiQQI", entries, 64, WRITE, 0, 0, fd, 0, ctypes.addressof(record), len(record))
    struct.pack_into("2I", order, array, 0, 1)
    struct.pack_into("I", order, tail, 2)
    assert libc.syscall(ENTER, ring, 2, 0, 0, None, None) == 2


train(30)
records, records_in = os.pipe()
record, delay = ctypes.create_string_buffer(b"episode 2"), (ctypes.c_int64 * 2)(11, 0)
write_later(records_in, record, delay)
print(os.read(records, 64))
train(5)
