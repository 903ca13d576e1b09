"""Hugging Face Accelerate."""

from .base import Call, Library

LIBRARY = Library(
    name="Accelerate",
    checked="1.16",
    modules=("accelerate",),
    packages=("accelerate",),
    launcher_commands=("accelerate",),
    phases={"save_state": "checkpoint", "save_model": "checkpoint", "backward": "training"},
    calls=(
        *(
            Call(
                function,
                f"accelerator.{function}()",
                fix=f"call `accelerator.{function}()` on every process, and keep only the use of its result under "
                "`is_main_process`.",
            )
            for function in ("gather_for_metrics", "gather", "reduce", "pad_across_processes", "get_state_dict")
        ),
        Call(
            "save_state",
            "accelerator.save_state()",
            fix="call `accelerator.save_state()` on every process; it chooses which of them writes.",
        ),
        Call(
            "wait_for_everyone",
            "accelerator.wait_for_everyone()",
            fix="call `accelerator.wait_for_everyone()` outside any `is_main_process` block.",
        ),
        Call("backward", "accelerator.backward()"),
    ),
    fixes={
        "uneven-data": "pass the loader through `accelerator.prepare()` with `even_batches=True`, or wrap the loop in "
        "`accelerator.join_uneven_inputs([model])`. To stop early, use `set_trigger()` and `check_trigger()`.",
    },
)
