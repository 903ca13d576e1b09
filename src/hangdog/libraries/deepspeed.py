"""Declares DeepSpeed's launcher, and the calls of its engine that need every rank."""

from ..model.base import Stack
from . import cpython
from .base import Code, CollectiveWrapper, Library, Meaning, Message, Role

# The command starts one launcher on each node and waits for it. That starts the ranks, and polls them every second.
_LAUNCHERS = (Code("deepspeed/launcher/runner.py", "main"), Code("deepspeed/launcher/launch.py", "main"))
_PARTITIONS = "deepspeed/runtime/zero/partition_parameters.py"
_PROFILED = Code("deepspeed/utils/nvtx.py", "wrapped_fn")  # it calls `Work.wait` under another name

_ALL_RANKS_FIX = (
    "under ZeRO-3 each rank holds a part of every weight, so every rank must run the same modules in the same order, "
    "also to evaluate or generate (`synced_gpus=True`). Where the data chooses the modules, mark their parent with "
    "`deepspeed.utils.set_z3_leaf_modules`."
)


def _awaits_children(stack: Stack) -> bool:
    own = next((frame for frame in stack if frame not in cpython.SUBPROCESS), None)
    return own is not None and any(own in launcher for launcher in _LAUNCHERS)


def _awaits_weights(stack: Stack) -> bool:
    return len(stack) > 1 and stack[0] in _PROFILED and stack[1] in Code(_PARTITIONS, "wait")


LIBRARY = Library(
    name="DeepSpeed",
    checked="0.20",
    modules=("deepspeed",),
    packages=("deepspeed",),
    checkout=("deepspeed/runtime", "deepspeed/comm", "deepspeed/utils"),
    waiting_threads={_awaits_children: Role.LAUNCHER},
    launcher_commands=("deepspeed", "ds", "deepspeed.launcher.launch"),
    launcher_files=("deepspeed/launcher/",),
    pipelines=(Code("deepspeed/runtime/pipe/"),),
    phases={"save_checkpoint": "checkpoint", "save_16bit_model": "checkpoint", "eval_batch": "validation"}
    | dict.fromkeys(("backward", "step", "train_batch"), "training"),
    calls=(
        *(
            CollectiveWrapper(
                function,
                f"engine.{function}()",
                fix=f"call `engine.{function}()` on every rank, with the same arguments: each has its own part of the "
                "state, and DeepSpeed chooses which of them touches which file.",
            )
            for function in ("save_checkpoint", "save_16bit_model", "load_checkpoint")
        ),
        *(
            CollectiveWrapper(
                function, f"{function}()", fix=f"call `{function}()` on every rank, and use the result on one."
            )
            for function in ("safe_get_full_fp32_param", "safe_get_full_grad", "safe_get_full_optimizer_state")
        ),
        CollectiveWrapper("fetch_sub_module", "ZeRO-3's gathering of a module's weights", fix=_ALL_RANKS_FIX),
        *(
            CollectiveWrapper(function, f"engine.{function}()")
            for function in ("backward", "step", "train_batch", "eval_batch")
        ),
    ),
    collective_names=r"save_16bit_model|load_checkpoint|safe_get_full_\w+|GatheredParameters|engine\.(step|\w+_batch)",
    work_waits=(_awaits_weights,),
    lone_call_fixes={
        Code(_PARTITIONS, "__enter__", "__exit__"): "enter `GatheredParameters` "
        "on every rank, and keep any test on the rank inside the `with` block.",
    },
    fixes={
        "uneven-data": "give every rank the same number of batches: cut each rank's data to the shortest, or train "
        "for a fixed number of steps. DeepSpeed's engine has no `join()`.",
    },
    messages=(
        Message(
            r"Detected a disagreement on list (length|contents) between rank0",
            Meaning.DIAGNOSIS,
            "the ranks did not run the same modules under ZeRO-3",
            _ALL_RANKS_FIX,
            "collective-mismatch",
        ),
    ),
)
