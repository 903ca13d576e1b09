"""The probe's word on whether the main thread has stayed in one call, and which, under each Python."""

import json
import subprocess
from pathlib import Path

import pytest

import hangdog
from tests.support.pythons import SUPPORTED, python
from tests.support.standin_gpu.nvml import LOAD_DRIVER

PRELUDE = f"""
import ctypes, dis, json, os, sys, threading, time, types
sys.modules["copy_of"] = package = types.ModuleType("copy_of")
package.__path__ = [{str(Path(hangdog.__file__).parent)!r}]
from copy_of.probe import cuda, look
look.main_ident = threading.get_ident()
"""

CALLS = """
class Tensor:
    def seen(self, *args, **kwargs):
        names.append(cuda.callee(sys._getframe(1)))
        return True
    item = to = __bool__ = __matmul__ = seen

    def __float__(self):
        names.append(cuda.callee(sys._getframe(1)))
        return 1.0

def calls(x, heavy):
    x.item()
    heavy(x.item())
    x.to(max(1, 2) + 3, non_blocking=x.__class__.__name__)
    float(x)
    if x:
        x @ x

for _ in range(100):  # until the interpreter has specialised them
    names = []
    calls(Tensor(), Tensor().seen)
print(json.dumps(names))
"""

WATCHED = """
def watch():
    answers = []
    for _ in range(6):
        time.sleep(0.1)
        answers.append(cuda.native_call({{}}))
        if {returns}:
            before = turns
            while turns < before + 2:
                time.sleep(0.01)
    print(json.dumps(answers[-1]), flush=True)
    os._exit(0)

{load}
libc, turns = ctypes.CDLL(None), 0
if {returns}:
    driver.item = libc.sched_yield
threading.Thread(target=watch).start()
while True:
    driver.item(); turns += 1
"""


def run(version, source):
    done = subprocess.run([python(version), "-c", PRELUDE + source], capture_output=True, text=True, timeout=120)
    assert not done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("version", SUPPORTED)
def test_the_callee_is_named(version):
    assert run(version, CALLS) == ["item", "item", "", "to", "float", "bool", ""]


@pytest.mark.parametrize("version", SUPPORTED)
def test_one_long_call_is_told_from_a_loop_of_short_ones(version, nvml):
    stuck = run(version, WATCHED.format(load=LOAD_DRIVER, returns=False))
    assert (stuck["name"], stuck["seconds"] > 0) == ("item", True)
    assert run(version, WATCHED.format(load=LOAD_DRIVER, returns=True))["seconds"] == 0


def test_asking_for_the_gpus_does_not_load_the_driver(nvml, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,5")  # CUDA's ordinals are then not NVML's indices.
    source = """
before = cuda.gpus({})["gpus"], "libcuda" in open("/proc/self/maps").read()
driver = ctypes.CDLL("libcuda.so.1")
unused = cuda.gpus({})["gpus"]
driver.standin_use(5)
print(json.dumps([before, unused, [raw[-1] for raw in cuda.gpus({})["gpus"]]]))
"""
    assert run("3.11", source) == [[None, False], [], [5]]


RECORDER = """
from copy_of.probe import distributed
torch = sys.modules["torch"] = types.SimpleNamespace(__version__={version!r})
torch._C = types.SimpleNamespace(_distributed_c10d=types.SimpleNamespace(**{functions}))
os.environ.update({given})
distributed._start_recorder()
print(json.dumps(sorted(line for line in os.popen("env").read().split() if "BUFFER_SIZE" in line)))
"""


@pytest.mark.parametrize(
    ("version", "functions", "given", "expected"),
    [
        ("2.5.1+cu124", {}, {}, ["TORCH_NCCL_TRACE_BUFFER_SIZE=2000"]),
        ("2.8.0a0", {"_dump_fr_trace": 0}, {}, ["TORCH_FR_BUFFER_SIZE=2000"]),
        ("2.8.0", {"_dump_fr_trace": 0}, {"TORCH_NCCL_TRACE_BUFFER_SIZE": "0"}, ["TORCH_NCCL_TRACE_BUFFER_SIZE=0"]),
        ("2.13.0", {"_dump_fr_trace": 0}, {}, []),
    ],
)
def test_the_recorder_is_switched_on_by_the_one_name_that_torch_knows(version, functions, given, expected):
    assert run("3.11", RECORDER.format(version=version, functions=functions, given=given)) == expected
