"""Declares what is known of torch itself: autograd, the compiler and the store."""

from ..model.base import Frame, Stack
from .base import Code, CollectiveWrapper, Library, Role

SAVE = Code("torch/", "save")
BACKWARD = Code("torch/", "backward")
AUTOGRAD_ENGINE = Code("torch/autograd/", "_engine_run_backward", "backward", "grad")
SYNCHRONIZE = Code("torch/cuda/", "synchronize")
COMPUTING = (Code("torch/optim/"), Code("torch/autograd/"), Code("torch/_tensor.py"), Code("torch/nn/modules/"))
COMPILING = (Code("torch/_dynamo/convert_frame.py"), Code("torch/_inductor/compile_fx.py"), Code("triton/compiler/"))
SPAWN_JOIN = Code("torch/multiprocessing/spawn.py", "join")
BUILD_LOCK = Code("torch/utils/file_baton.py")
BUILDER = "ninja"
BUILD_LOCK_FIX = (
    "if no other job is building it, delete `lock` in the build folder (by default under ~/.cache/torch_extensions)."
)
NATIVE_LIBRARY = "/libtorch"  # in the maps of a process that has imported torch
RANK_ARGUMENT = "i"  # of the function that `starts_rank` knows
RANKS_ARGUMENT = "nprocs"  # of `spawn`

_WATCHES_PARENT = Code("torch/_inductor/compile_worker/utils.py", "run")  # ends a compile worker that is orphaned


def may_be_in_a_job(name: str) -> bool:
    """Return whether a process name could be a training job's, as `python3`, `pt_main_thread` or an empty one could."""
    return not name or name.startswith(("python", "pt_", "torch", "ray::"))


def starts_rank(frame: Frame) -> bool:
    """Return whether a frame is the one from which `torch.multiprocessing.spawn` calls a rank's function."""
    return frame.function == "_wrap" and frame.file.endswith("spawn.py")


def awaits_its_ranks(stack: Stack) -> bool:
    """Return whether a stack is `mp.spawn` waiting for its ranks to exit, which it does only while none has failed."""
    return [frame.function for frame in stack[:2]] == ["select", "wait"] and SPAWN_JOIN.on(stack[2:3]) is not None


LIBRARY = Library(
    name="torch",
    checked="2.4 and 2.13",
    packages=("torch", "torchvision", "triton"),
    # Autograd's threads work only for a thread that is in `backward`, whose own wait leads to them.
    native_threads={r"pt_tcpstore|torch_shm_manag|jemalloc": Role.HOUSEKEEPING, "pt_autograd": Role.IDLE},
    calls=(
        CollectiveWrapper(
            "run_compiler_collective",
            "a compilation by torch.compile",
            fix="make all ranks compile together: give them inputs of the same shapes, or call "
            "`torch.compiler.set_enable_guard_collectives(True)`.",
        ),
        CollectiveWrapper(
            "guard_collectives_hook",
            "torch.compile's vote on recompiling",
            fix="call the compiled function on every rank, since guard collectives are on.",
        ),
    ),
    threads={Code("torch/_inductor/compile_worker/timer.py"): Role.HOUSEKEEPING},
    waiting_threads={lambda stack: _WATCHES_PARENT.on(stack[:1]): Role.IDLE},
)
