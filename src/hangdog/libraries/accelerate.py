"""Declares Hugging Face Accelerate's launcher, the calls that need every rank, and their fixes."""

from .base import CollectiveWrapper, Library

LIBRARY = Library(
    name="Accelerate",
    checked="1.16",
    modules=("accelerate",),
    packages=("accelerate",),
    launcher_commands=("accelerate",),
    phases={"save_state": "checkpoint", "save_model": "checkpoint", "backward": "training"},
    calls=(
        *(
            CollectiveWrapper(
                function,
                f"accelerator.{function}()",
                fix=f"call `accelerator.{function}()` on every process, even if only one uses its result.",
            )
            for function in ("gather_for_metrics", "gather", "reduce", "pad_across_processes", "get_state_dict")
        ),
        CollectiveWrapper(
            "save_state",
            "accelerator.save_state()",
            fix="call `accelerator.save_state()` on every process; it chooses which of them writes.",
        ),
        CollectiveWrapper(
            "wait_for_everyone",
            "accelerator.wait_for_everyone()",
            fix="call `accelerator.wait_for_everyone()` on every process.",
        ),
        CollectiveWrapper("backward", "accelerator.backward()"),
    ),
    collective_names=r"gather_for_metrics|gather_object|accelerator\.(gather|reduce|prepare|accumulate)|save_state"
    r"|load_state|pad_across_processes|wait_for_everyone|main_process_first|check_trigger",
    fixes={
        "uneven-data": "give every process the same number of batches: filter the data before `accelerator.prepare()` "
        "shards it, and keep `even_batches=True`. To stop early, use `set_trigger()` and `check_trigger()`.",
    },
)
