# /// case
# story = "A sweep subclasses torch elastic's agent to give each trial 12 s, with no restarts. The trial deadlocks, the agent reports it as failed, and the sweep trains with its default settings."
# ranks = 0
# expect = "healthy"
# fools_a_guess = true
# ///
import threading
import time

from torch.distributed.elastic.agent.server.api import RunResult, WorkerSpec, WorkerState
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.rendezvous import RendezvousParameters
from torch.distributed.elastic.rendezvous.registry import get_rendezvous_handler

weight = 0.0


def train(steps):
    global weight
    for step in range(steps):
        error = weight - 3.0
        weight -= 0.05 * error
        print(f"step {step} loss {error * error:.4f}", flush=True)
        time.sleep(0.02)


class BudgetedAgent(LocalElasticAgent):
    deadline = None

    def _monitor_workers(self, group):
        self.deadline = self.deadline or time.monotonic() + 12
        if time.monotonic() > self.deadline:
            return RunResult(state=WorkerState.FAILED)
        return super()._monitor_workers(group)


def trial():
    train(30)
    threading.Event().wait()


handler = get_rendezvous_handler(RendezvousParameters("c10d", "127.0.0.1:0", "trial", 1, 1, local_addr="127.0.0.1"))
spec = WorkerSpec("trial", 1, handler, entrypoint=trial, max_restarts=0, monitor_interval=0.5, local_addr="127.0.0.1")
result = BudgetedAgent(spec, DefaultLogsSpecs(log_dir="logs"), start_method="fork").run()
handler.shutdown()
print("trial failed:", result.is_failed())
train(5)
print("done")
