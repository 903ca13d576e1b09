"""Runs a script as several ranks without torch, and gives the evidence of the hang that it would end in.

Each rank is a real process, so its counters are the interpreter's own. Collectives are stand-ins that only note where
they were called. A first run shows the first call that cannot pair up, and a second stops each rank there.
"""

import marshal
import subprocess
import sys
import textwrap
import time
from itertools import count
from pathlib import Path

import msgspec

import hangdog
from hangdog.collect.collectives.call_history import history_of
from hangdog.collect.source.branches import BranchReader
from hangdog.collect.source.reader import SourceReader
from hangdog.model.base import Stack
from hangdog.model.collectives import Group, Membership, Operation
from hangdog.model.evidence import FORMAT, Evidence, Snapshot
from hangdog.model.processes import Error, Exit, Process
from hangdog.model.threads import Syscall, Thread
from tests.support.evidence import SEEN_IN_FULL

C10D = "/venv/site-packages/torch/distributed/distributed_c10d.py"
STAND_INS = "".join(
    f"def {name}(*_): called('{name}')\n" for name in ("all_reduce", "all_gather", "barrier", "broadcast")
)
DRIVER = f"""
import dis, marshal, os, sys, types
package = sys.modules["_hangdog"] = types.ModuleType("_hangdog")
package.__path__ = [{str(Path(hangdog.__file__).parent)!r}]
from _hangdog.probe import line_counts, stacks
script, rank, stop = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
calls = []
def end(running, error=None):
    os.write(1, marshal.dumps((calls, line_counts.of_threads(running), error), 4))
    os._exit(0)
def called(name):
    calls.append((name, [each for each in stacks.capture(sys._getframe()) if each[0] != "<string>"]))
    if len(calls) == 1 and "-packages/" in script:
        line_counts.keep_running_code()  # as `init_process_group` does
    if len(calls) == stop:
        end([sys._getframe()])
class Tensor:
    def __init__(self, value): self.value = value
    def __getattr__(self, name): return lambda *_: self.value
dist = types.ModuleType("dist")
dist.called, dist.get_rank = called, lambda: rank
exec(compile({STAND_INS!r}, {C10D!r}, "exec"), vars(dist))
code = compile(open(script).read(), script, "exec")
line_counts._kept.append(code)
try:
    exec(code, {{"dist": dist, "Tensor": Tensor, "__name__": "__main__"}})
except SystemExit:
    pass
except Exception as error:
    stack = [each for each in stacks.of_traceback(error.__traceback__) if each[0] != "<string>"]
    end([], dict(kind="uncaught", type=type(error).__name__, message=str(error), stack=stack))
end([])
"""


def _run(python, script, rank, stop):
    done = subprocess.run([python, "-SB", "-c", DRIVER, script, str(rank), str(stop)], capture_output=True, timeout=60)
    assert done.returncode == 0, done.stderr.decode()
    calls, runs, error = marshal.loads(done.stdout)
    calls = [(number, name, msgspec.convert(stack, Stack)) for number, (name, stack) in enumerate(calls, 1)]
    return calls, runs, msgspec.convert(error, Error | None)


def _process(rank, calls, stop, error):
    if len(calls) < stop:
        past = (Membership("0", recorded=False, history=history_of(calls)),) if calls else ()
        ending = {"exit": Exit(1), "errors": (error,)} if error else {"exit": Exit(0)}
        return Process(100 + rank, "node", rank=rank, joined=True, memberships=past, **ending)
    _, name, stack = calls[-1]
    pending = Operation(stop, name, thread=1, age_s=5, timeout_s=1800, stack=stack)
    return Process(
        100 + rank,
        "node",
        rank=rank,
        joined=True,
        probe="answered",
        threads=(Thread(100 + rank, ident=1, state="S", switches=1, syscall=Syscall("futex", False), stack=stack),),
        memberships=(Membership("0", stop, (pending,), history=history_of(calls)),),
        **SEEN_IN_FULL,
    )


def hang_of(folder, source, python=sys.executable, ranks=2):
    script = folder / "train.py"
    script.write_text(textwrap.dedent(source))
    names = [[name for _, name, _ in _run(python, script, rank, 0)[0]] for rank in range(ranks)]
    assert any(each != names[0] for each in names), "this script does not hang"
    stop = next(number for number in count(1) if len({tuple(each[number - 1 : number]) for each in names}) > 1)
    lines = SourceReader(time.time())
    branches, processes = BranchReader(lines), []
    for rank in range(ranks):
        calls, runs, error = _run(python, script, rank, stop)
        processes.append(_process(rank, calls, stop, error))
        branches.add_ways(processes[-1], runs)
    look = Snapshot(0, tuple(processes), {"0": Group(tuple(range(ranks)), "0", "gloo", 1800)})
    sources = {frame.key: line.source for frame, line in lines.read(f for p in processes for f in p.last_stack).items()}
    return Evidence(FORMAT, "run", (look, look), sources=sources | branches.sources(processes), quiet_s=5, overdue=True)


def marked(source, mark):
    return [number for number, line in enumerate(source.split("\n"), 1) if line.endswith(f"# {mark}")]
