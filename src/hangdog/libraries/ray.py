"""Declares Ray's daemons, the threads that it keeps in each process, and the one on which Ray Train runs a rank."""

import re

from ..model.base import Stack
from ..model.processes import Error, Process
from ..model.threads import Thread
from .base import Code, Library, Meaning, Message, Role

_WORKER = "ray/_private/worker.py"
_MAIN_LOOP = Code(_WORKER, "main_loop")
_RUNNER = "ray/train/v2/_internal/execution/worker_group/thread_runner.py"
_DAEMON_CODE = ("ray/dashboard/", "ray/autoscaler/_private/monitor.py", "ray/autoscaler/v2/monitor.py")
_NATIVE = re.compile(
    r"gcs_client_io|default-executo|resolver-execut|grpc_global_tim|grpcpp_sync_ser|(client|server)\.poll|event_engine"
    r"|lifeguard|timer_manager|nexting_thread|global\.accessor|worker\.(io|user_obj)|task_event_buff|jemalloc_bg"
)

_TRAIN_BARRIERS = {
    Code("ray/train/v2/_internal/execution/context.py", "report"): "ray.train.report()",
    Code("ray/train/collective/collectives.py", "barrier"): "ray.train.collective.barrier()",
    Code("ray/train/collective/collectives.py", "broadcast_from_rank_zero"): "broadcast_from_rank_zero()",
}

CYCLE_FIX = (
    "an actor runs one call at a time, so it must not wait in `ray.get` for a call that needs it. Return the reference "
    "and get it in the caller, pass the value along, or give the actor `max_concurrency`."
)
UNCALLED_FIX = (
    "submit the call to every rank before waiting for any: `ray.get([worker.step.remote() for worker in workers])`."
)
UNFETCHED_FIX = (
    "mend that exception. So that the next one ends the job, wait with a time-out and check the producer's result "
    "meanwhile, with `ray.wait([result], timeout=0)`."
)
REPORT_FIX = (
    "call `{}` on every rank at the same step: outside any test on the rank, and after the same number "
    "of batches, as `streaming_split(equal=True)` gives."
)
BUSY_FIX = "ask for less (`num_cpus=0` suits an actor that mostly waits), end actors that are done, or add a node."
TOO_SMALL_FIX = "ask for less, or add a node that has it; `ray status` shows what each node offers."


def awaits_a_task(stack: Stack) -> bool:
    return bool(stack) and stack[0] in _MAIN_LOOP


def train_barrier(stack: Stack) -> str | None:
    """Return the call of Ray Train's on this stack that waits for every rank, though no process group sees it."""
    return next((name for code, name in _TRAIN_BARRIERS.items() if code.on(stack)), None)


def ended_a_task(error: Error) -> bool:
    return any(frame.function.endswith("execute_task") for frame in error.stack)


def is_own_thread(name: str) -> bool:
    """Return whether a native thread is Ray's, by the kernel's name for it, in a process that has joined Ray."""
    return _NATIVE.match(name) is not None


def _carries_messages(process: Process, thread: Thread) -> bool:
    """Return whether a thread is one of Ray's messaging threads, which also run the callbacks of its futures."""
    return process.runner is not None and is_own_thread(thread.name)


LIBRARY = Library(
    name="Ray",
    checked="2.61",
    packages=("ray",),
    is_plumbing=True,
    unnamed_threads={_carries_messages: Role.COMMUNICATION},
    threads={
        Code(_WORKER, "print_logs", "listen_error_messages"): Role.HOUSEKEEPING,
        Code("ray/_private/gc_collect_manager.py"): Role.HOUSEKEEPING,
        Code(_RUNNER, "_monitor_target"): Role.HOUSEKEEPING,
        **{Code(path): Role.HOUSEKEEPING for path in (*_DAEMON_CODE, "ray/_private/log_monitor.py")},
    },
    waiting_threads={awaits_a_task: Role.IDLE},
    training_threads=(Code(_RUNNER, "_run_target"), Code("ray/air/_internal/util.py", "run")),
    programs=dict.fromkeys(("raylet", "gcs_server"), Role.HOUSEKEEPING),
    messages=(
        Message(
            r"(?:ActorDied|RayActor)Error: The actor died unexpectedly|WorkerCrashedError",
            Meaning.WORKER_GONE,
            "a Ray worker",
            "find what ended it, in `dmesg` and its `worker-*.err` among Ray's logs; most often it is lack of memory.",
        ),
    ),
    daemons=(
        r"\S*/(raylet|gcs_server) ",
        r"ray(::(Dashboard|RuntimeEnv)Agent|-dashboard)",
        r"\S*python\S* (-u )?\S*/ray/(dashboard/|autoscaler/)",
        r"\S*python\S* (-u )?\S*/ray/_private/(log_monitor|ray_process_reaper|runtime_env/agent)",
    ),
)
