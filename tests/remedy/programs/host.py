"""Imports torch and its arguments once, then forks a process for each scenario named on standard input."""

import importlib
import json
import os
import signal
import sys
import traceback
from multiprocessing import util


def run(request):
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.chdir(request["folder"])
    for fd in (1, 2):
        os.dup2(os.open(f"{os.getpid()}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), fd)
    module, function = request["scenario"].split(".")
    try:
        outcome = {"result": getattr(importlib.import_module(module), function)(**request["options"])}
    except Exception:
        outcome = {"error": traceback.format_exc()}
    util._exit_function()
    with open(f"{os.getpid()}.partial", "w") as file:
        json.dump(outcome, file)
    os.rename(file.name, f"{os.getpid()}.json")
    os._exit(0)


if __name__ == "__main__":
    import torch._dynamo  # every optimizer imports it

    for name in sys.argv[1:]:
        importlib.import_module(name)
    torch.set_num_threads(1)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while line := sys.stdin.readline():  # The variable of a `for` would count as a setting of each training.
        pid = os.fork()
        if not pid:
            run(json.loads(line))
        print(pid, flush=True)
