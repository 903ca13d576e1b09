"""Declares the threads, phases and hidden collectives of Lightning, Fabric and TorchMetrics."""

from .base import Code, CollectiveWrapper, Library, Role

_ROOTS = ("lightning/pytorch", "lightning/fabric", "pytorch_lightning", "lightning_fabric")

LIBRARY = Library(
    name="Lightning",
    checked="2.6",
    modules=("lightning", "pytorch_lightning"),
    packages=("lightning", "pytorch_lightning", "lightning_fabric", "torchmetrics"),
    threads={
        **{Code(f"{root}/callbacks/progress/rich_progress.py"): Role.TRACKER for root in _ROOTS},
        # It ends the other ranks, but only once one of them has died.
        **{Code(f"{root}/strategies/launchers/subprocess_script.py", "run"): Role.HOUSEKEEPING for root in _ROOTS},
    },
    phases={
        "save_checkpoint": "checkpoint",
        "callbacks/model_checkpoint.py": "checkpoint",
        "loops/evaluation_loop.py": "validation",
        "loops/training_epoch_loop.py": "training",
        "loops/fit_loop.py": "training",
    },
    calls=(  # a feature comes before the calls that it makes, which are then not the user's
        *(
            CollectiveWrapper(
                function,
                "ModelCheckpoint",
                fix="give every rank the same ModelCheckpoint, and log the value that it monitors on every rank.",
                set_up_by=("ModelCheckpoint",),
            )
            for function in ("_save_topk_checkpoint", "_save_last_checkpoint", "file_exists")
        ),
        CollectiveWrapper(
            "_run_early_stopping_check",
            "EarlyStopping",
            fix="give every rank the same EarlyStopping, and log the value that it monitors on every rank: a rank that "
            "lacks it skips the vote on stopping.",
            set_up_by=("EarlyStopping",),
        ),
        CollectiveWrapper(
            "get_metrics",
            "the progress bar",
            fix="log the same values on every rank. The progress bar reads them on rank 0 alone, so a value that the "
            "others have not synchronised yet needs `prog_bar=False`.",
            set_up_by=("prog_bar",),
        ),
        CollectiveWrapper(
            "save_checkpoint",
            "trainer.save_checkpoint()",
            fix="call `trainer.save_checkpoint()` on every rank: it ends in a barrier, and Lightning itself "
            "writes only on rank 0.",
        ),
        *(
            CollectiveWrapper(
                function,
                "self.log(sync_dist=True)",
                fix="call `self.log(..., sync_dist=True)` on every rank with the same keys, or log from one rank with "
                "`rank_zero_only=True` and without `sync_dist`.",
                set_up_by=("sync_dist",) if function == "_get_cache" else (),
            )
            for function in ("log", "_get_cache")  # the second syncs a logged value at the end of an epoch
        ),
        CollectiveWrapper(
            "compute",
            "Metric.compute()",
            fix="call the metric's `compute()` on every rank, or create it with `sync_on_compute=False`.",
        ),
        CollectiveWrapper(
            "_sync_dist",
            "a metric's gather in TorchMetrics",
            fix="call the metric on every rank: `compute()` gathers its state, and so does each update with "
            "`dist_sync_on_step=True`. For one rank alone, create it with `sync_on_compute=False`.",
        ),
        CollectiveWrapper(
            "all_gather", "self.all_gather()", fix="call `self.all_gather()` on every rank, then use the result on one."
        ),
        CollectiveWrapper(
            "log_dir", "trainer.log_dir", fix="read `trainer.log_dir` on every rank, since it is broadcast."
        ),
        CollectiveWrapper("_broadcast_sigterm_tensor", "the Trainer's check for SIGTERM before each batch"),
        CollectiveWrapper("backward", "the backward pass"),
        CollectiveWrapper("barrier", "strategy.barrier()"),
    ),
    collective_names=r"sync_dist|save_checkpoint|compute|should_stop|manual_backward|trainer\.(fit|validate|test)",
    fixes={
        "uneven-data": "give every rank the same number of batches: cut each rank's sampler to the shortest, or set "
        "`Trainer(limit_train_batches=N)` to that length. Lightning does not support uneven inputs under DDP.",
    },
)
