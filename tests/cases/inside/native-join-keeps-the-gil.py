# /// case
# story = "A native call joins a thread without releasing the GIL, and that thread's callback needs it."
# ranks = 0
# causes = ["lock-cycle"]
# must_say = ["GIL"]
# wrong_fix = ["dmesg"]
# ///
import ctypes
import time

libc = ctypes.PyDLL(None)


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
def on_frames(_):
    time.sleep(0.2)


def decode():
    thread = ctypes.c_ulong()
    libc.pthread_create(ctypes.byref(thread), None, on_frames, None)
    libc.pthread_join(thread, None)  # blame


open("onset", "w").close()
decode()
