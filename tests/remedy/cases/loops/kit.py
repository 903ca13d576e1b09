"""What the programs share: a place to strike, a hash, toy data. See benchmarks/resumes.py."""

import hashlib
import json
import os
import signal
import threading
import time

import torch


def strike(place):
    """Fail here, once, if STRIKE (such as `exception@13`, or several joined by `+`) names this place."""
    for number, each in enumerate(filter(None, os.environ.get("STRIKE", "").split("+"))):
        kind, _, where = each.partition("@")
        if where != str(place) or os.path.exists(f"struck-{number}"):
            continue
        open(f"struck-{number}", "w").close()
        if kind == "exception":
            raise OSError("a passing fault")
        if kind == "hang":
            lock = threading.Lock()
            with lock, lock:
                pass
        if kind == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if kind == "termjob":  # as `kill PID` of the trainer
            os.kill(os.getpid(), signal.SIGTERM)
        if kind in ("term", "ctrlc"):  # to the whole process group, which the benchmark made for this job
            os.killpg(int(open("group").read()), signal.SIGTERM if kind == "term" else signal.SIGINT)
        time.sleep(1)


def digest(*modules):
    tensors = [t for m in modules for t in (m if isinstance(m, dict) else m.state_dict()).values()]
    return hashlib.sha256(b"".join(t.detach().contiguous().numpy().tobytes() for t in tensors)).hexdigest()[:10]


def result(**values):
    print("\nRESULT", json.dumps(values), flush=True)


def data(n=64, seed=0):
    x = torch.randn(n, 8, generator=torch.Generator().manual_seed(seed))
    noise = torch.randn(n, 1, generator=torch.Generator().manual_seed(seed + 100))
    return torch.utils.data.TensorDataset(x, x[:, :2].sum(1, keepdim=True) + noise)


def net():
    return torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.ReLU(), torch.nn.Dropout(0.1), torch.nn.Linear(32, 1))


def loss_of(model, batch):
    return torch.nn.functional.mse_loss(model(batch[0]), batch[1])
