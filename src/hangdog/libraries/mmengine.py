"""Declares the phases and hidden collectives of OpenMMLab's runner."""

from .base import CollectiveWrapper, Library

LIBRARY = Library(
    name="mmengine",
    checked="0.10",
    modules=("mmengine",),
    packages=("mmengine",),
    phases={"hooks/checkpoint_hook.py": "checkpoint", "save_checkpoint": "checkpoint", "val_step": "validation"}
    | {"evaluator/evaluator.py": "validation", "val": "validation", "train_step": "training", "train": "training"},
    calls=(
        CollectiveWrapper(
            "evaluate",
            "Evaluator.evaluate()",
            fix="run validation on every rank: `collect_results` needs them all.",
        ),
        CollectiveWrapper(
            "collect_results",
            "collect_results()",
            fix="call `collect_results()` on every rank, and use the result on one.",
        ),
        CollectiveWrapper("all_reduce_params", "SyncBuffersHook"),
        CollectiveWrapper("train_step", "model.train_step()"),
    ),
    fixes={
        "uneven-data": "use `DefaultSampler(round_up=True)` or `InfiniteSampler` with `IterBasedTrainLoop`, so that "
        "every rank runs the same number of iterations.",
    },
)
