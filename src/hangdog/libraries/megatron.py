"""Declares the hidden collectives of Megatron, which is mostly run from a checkout under the user's script."""

from .base import Code, CollectiveWrapper, Library

LIBRARY = Library(
    name="Megatron",
    checked="Megatron Core 0.16, and Megatron-LM of August 2026, by their source alone",
    modules=("megatron.core",),
    packages=("megatron",),
    checkout=("megatron/core", "megatron/training", "megatron/legacy"),
    pipelines=(Code("megatron/core/pipeline_parallel/p2p_communication.py"),),
    phases={"save_checkpoint": "checkpoint", "core/dist_checkpointing/serialization.py": "checkpoint"}
    | {"evaluate": "validation", "train_step": "training"},
    calls=(
        *(
            CollectiveWrapper(
                function, f"{function}()", fix=f"call `{function}()` on every rank: each has its own shard."
            )
            for function in ("save_checkpoint", "load_checkpoint")
        ),
        CollectiveWrapper(
            "initialize_model_parallel",
            "initialize_model_parallel()",
            fix="call `initialize_model_parallel()` on every rank, with the same sizes.",
        ),
        CollectiveWrapper(
            "build_generic_dataset",
            "the building of the datasets",
            fix="build the datasets on every rank: Megatron itself has rank 0 write the index first.",
        ),
        CollectiveWrapper(
            "_get_elapsed_time_all_ranks",
            "the timers' report",
            fix="log the timers on every rank, with the same names; Megatron prints them on one.",
        ),
        CollectiveWrapper(
            "_communicate",
            "a transfer between pipeline stages",
            fix="give every stage the same number of microbatches. If their lengths vary, set "
            "`variable_seq_lengths`, so that the stages tell each other the shapes.",
        ),
        *(
            CollectiveWrapper(
                function,
                f"{function}()",
                fix=f"call `{function}()` on every rank of the tensor-parallel group, also on those without the data.",
            )
            for function in ("broadcast_data", "get_batch_on_this_tp_rank")
        ),
        *(
            CollectiveWrapper(
                function,
                "the experts' exchange of tokens",
                fix="run every MoE layer on every rank of the expert-parallel group, also on one that has no tokens.",
            )
            for function in ("token_dispatch", "token_combine")
        ),
        CollectiveWrapper("finalize_model_grads", "the gradients' synchronisation"),
        CollectiveWrapper("training_log", "training_log()"),
        CollectiveWrapper("evaluate", "evaluate()"),
        CollectiveWrapper("train_step", "train_step()"),
    ),
    fixes={
        "uneven-data": "give every data-parallel rank data for all of `--train-iters`: each must run the same number "
        "of microbatches in every step.",
    },
)
