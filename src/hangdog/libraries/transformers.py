"""Declares the phases and hidden collectives of the Hugging Face Trainer."""

from .base import CollectiveWrapper, Library

LIBRARY = Library(
    name="the Hugging Face Trainer",
    checked="5.27",
    modules=("transformers.trainer",),
    packages=("transformers/trainer",),
    phases={
        "_save_checkpoint": "checkpoint",
        "save_model": "checkpoint",
        "evaluate": "validation",
        "predict": "validation",
        "train": "training",
    },
    calls=(
        CollectiveWrapper(  # before the calls that it makes, which are then not the user's
            "_maybe_log_save_evaluate",
            "the Trainer's logging, evaluation and saving",
            fix="make callbacks set `control.should_log`, `should_evaluate`, `should_save` and `should_training_stop` "
            "alike on every rank.",
        ),
        CollectiveWrapper(
            "evaluate", "trainer.evaluate()", fix="call `trainer.evaluate()` on every rank, and print on one."
        ),
        CollectiveWrapper(
            "predict", "trainer.predict()", fix="call `trainer.predict()` on every rank, and use the result on one."
        ),
        CollectiveWrapper(
            "save_model",
            "trainer.save_model()",
            fix="call `trainer.save_model()` on every rank; the Trainer itself writes only on the main process.",
        ),
        CollectiveWrapper(
            "store_flos",
            "the end of the Trainer's loop",
            fix="make all ranks stop at the same step: a callback or `compute_metrics` must decide from values that "
            "are the same on every rank, such as the gathered predictions.",
            set_up_by=("EarlyStoppingCallback",),
        ),
        CollectiveWrapper("training_step", "Trainer.training_step()"),
    ),
    collective_names=r"should_(log|evaluate|save|training_stop|epoch_stop)|trainer\.(train|evaluate|predict|save_model)",
    fixes={
        "uneven-data": "make every rank take the same number of steps: set `max_steps` to what the shortest has, "
        "or, for a stream, use `accelerator_config={'dispatch_batches': True}`.",
    },
)
