"""Declares what is known of torch's DataLoader, and of torchdata's StatefulDataLoader, which is built alike."""

from ..model.base import Stack
from ..model.processes import Error, Process
from . import cpython
from .base import Code, Library, Meaning, Message, Role, once_per_stack

DATALOADER = Code("torch/utils/data/dataloader.py", copy="torchdata/stateful_dataloader/stateful_dataloader.py")
LOADING = Code("torch/utils/data/")
AWAITS_BATCH = Code(DATALOADER.path, "_get_data", "_try_get_data", "_get_batch", copy=DATALOADER.copy)
NEXT_BATCH = Code(DATALOADER.path, "__next__")
FETCHER = Code("torch/utils/data/_utils/fetch.py")
PIN_MEMORY = Code("torch/utils/data/_utils/pin_memory.py")
PIN_MEMORY_GONE = "Pin memory thread exited"  # all that a loader says of that thread's exception
WORKER_NAME = "pt_data_worker"

SHARED_MEMORY_FIX = (
    "give /dev/shm more room (`docker run --shm-size=8g`, or a memory-backed emptyDir), or put less in it: fewer "
    "workers, a lower `prefetch_factor`, smaller batches."
)
MEMORY_FIX = (
    "ask for more memory, or use less: fewer workers, a lower `prefetch_factor`, and numpy arrays instead of long "
    "Python lists in the dataset, which each forked worker ends up copying."
)

_LOOPS = (
    Code("torch/utils/data/", "_worker_loop", "do_one_step", "_pin_memory_loop"),
    Code("torchdata/stateful_dataloader/", "_worker_loop"),
)


@once_per_stack
def awaits_work(stack: Stack) -> bool:
    """Return whether a stack is a DataLoader worker or pin-memory thread that is waiting for its next batch."""
    for index, frame in enumerate(stack):
        if any(frame in loop for loop in _LOOPS):
            return index > 0 and stack[index - 1] in cpython.PROCESS_QUEUE_GET and cpython.is_polling(stack)
    return False


@once_per_stack
def runs_worker(stack: Stack) -> bool:
    """Return whether a stack is the main thread of a DataLoader worker."""
    return any(frame.function == "_worker_loop" for frame in stack)


def lost_its_worker(error: Error) -> bool:
    """Return whether a DataLoader raised this as it fetched a batch's tensors from a worker that had just ended."""
    broken = error.type.startswith(("EOFError", "Connection", "BrokenPipe", "FileNotFound"))
    in_loader = PIN_MEMORY.on(error.stack) or AWAITS_BATCH.on(error.stack)
    return bool(broken and in_loader and Code("multiprocessing/").on(error.stack[:1]))


def is_loader_worker(process: Process) -> bool:
    main = process.main
    return bool(main and (main.name == WORKER_NAME or runs_worker(main.stack))) or bool(DATALOADER.on(process.origin))


LIBRARY = Library(
    name="the DataLoader",
    checked="torch 2.4 and 2.13, torchdata 0.11",
    packages=("torch/utils/data", "torchdata"),
    waiting_threads={awaits_work: Role.IDLE},
    programs={"torch_shm_manager": Role.UTILITY},
    messages=(
        Message(r"DataLoader worker \(pid(?:\(s\))? (\d+)", Meaning.WORKER_GONE, WORKER_NAME),
        Message(r"DataLoader timed out", Meaning.GAVE_UP),
        Message(
            r"Too many open files|received 0 items of ancdata",
            Meaning.EXHAUSTED,
            "descriptors",
            "raise `ulimit -n`, or call `torch.multiprocessing.set_sharing_strategy('file_system')`, and keep no "
            "references to past batches.",
        ),
        Message(
            r"(?i)shared memory|/dev/shm|</torch_|\bshm\b|Bus error",
            Meaning.EXHAUSTED,
            "shared memory",
            SHARED_MEMORY_FIX,
        ),
        Message(r"MemoryError|Cannot allocate memory|can't allocate memory", Meaning.EXHAUSTED, "memory", MEMORY_FIX),
    ),
)
