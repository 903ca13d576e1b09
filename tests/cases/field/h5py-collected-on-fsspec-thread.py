# /// case
# story = "h5py reads through an fsspec file and holds its global lock while fsspec's I/O thread fetches. The garbage collector runs on that thread and frees an h5py object from a reference cycle, which needs the same lock."
# source = "https://github.com/h5py/h5py/issues/2019"
# thread_fix = "Keep h5py objects out of reference cycles (weakref), or disable the garbage collector around the read (h5py PR 2021; mechanism in dask issue 7547)."
# ranks = 0
# needs = ["h5py", "fsspec", "aiohttp"]
# expect = "hang"
# causes = ["lock-cycle"]
# must_say = ["fsspec"]
# needs_ptrace = true
# ///
import http.server
import multiprocessing
import time

import fsspec
import h5py
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset


class Bucket(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.answer(False)

    def do_GET(self):
        self.answer(True)

    def answer(self, with_body):
        with open("archive.h5", "rb") as source:
            data = source.read()
        if span := self.headers.get("Range"):
            first, last = span.removeprefix("bytes=").split("-")
            data = data[int(first) : int(last) + 1]
        self.send_response(206 if span else 200)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        if with_body:
            self.wfile.write(data)

    def log_message(self, *args):
        pass


def publish():
    with h5py.File("archive.h5", "w") as out:
        out.create_dataset("wind", data=np.random.rand(512, 32).astype("f4"), chunks=(512, 1))
    server = http.server.HTTPServer(("127.0.0.1", 0), Bucket)
    multiprocessing.Process(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}/archive.h5"


class Variable:
    def __init__(self, owner, name):
        self.owner = owner  # blame
        self.data = owner.file[name]

    def row(self, index):
        return self.data[index]  # blame


class Granule:
    def __init__(self, file):
        self.file = file
        self.variables = {name: Variable(self, name) for name in file}  # blame


class Weather(Dataset):
    def __init__(self, source):
        self.file = h5py.File(source, "r", rdcc_nbytes=0)  # blame

    def __len__(self):
        return 512

    def __getitem__(self, index):
        row = torch.from_numpy(Granule(self.file).variables["wind"].row(index))
        return row[:-1], row[-1:]


def fit(model, optimizer, data):
    for step, (x, y) in enumerate(DataLoader(data, batch_size=8)):
        loss = (model(x) - y).pow(2).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0:
            print(f"step {step} loss {loss.item():.3f}", flush=True)
        time.sleep(0.03)


def main():
    url = publish()
    model = torch.nn.Linear(31, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    remote = Weather(fsspec.open(url, "rb", cache_type="none").open())
    fit(model, optimizer, Weather("archive.h5"))
    open("onset", "w").close()
    fit(model, optimizer, remote)


main()
