"""Text classification with the Hugging Face Trainer and datasets."""

import json
import os
import random

import numpy as np
import torch
import torch.distributed as dist
from datasets import load_dataset
from torch.nn import functional as F
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    EarlyStoppingCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

OUTPUT_DIR = "out"
WORDS = ["good", "fine", "great", "bad", "poor", "awful", "the", "film", "was", "plot", "very", "not"]
VOCAB = {word: index for index, word in enumerate(WORDS, 2)}


def write_corpus(path, count=100):
    source = random.Random(0)
    with open(path, "w") as file:
        for _ in range(count):
            label = source.randrange(2)
            words = source.choices(WORDS[6:], k=source.randrange(3, 9)) + source.choices(WORDS[3 * label :][:3], k=2)
            file.write(json.dumps({"text": " ".join(words), "label": label}) + "\n")


def tokenize(batch):
    ids = [[1] + [VOCAB[word] for word in text.split()] for text in batch["text"]]
    return {"input_ids": ids}


def prepare_datasets(args):
    path = os.path.join(OUTPUT_DIR, "reviews.jsonl")
    with args.main_process_first(desc="preparing the corpus"):
        if not os.path.exists(path):
            write_corpus(path)
        raw = load_dataset("json", data_files=path, split="train", cache_dir=os.path.join(OUTPUT_DIR, "cache"))
        raw = raw.filter(lambda example: len(example["text"]) > 8)
        encoded = raw.map(tokenize, batched=True, remove_columns=["text"])
    return encoded.select(range(64)), encoded.select(range(64, 88))


def collate(features):
    longest = max(len(each["input_ids"]) for each in features)
    ids = torch.tensor([each["input_ids"] + [0] * (longest - len(each["input_ids"])) for each in features])
    labels = torch.tensor([each["label"] for each in features])
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}


def compute_metrics(prediction):
    guesses = np.argmax(prediction.predictions, axis=-1)
    positives = (guesses == 1) & (prediction.label_ids == 1)
    f1 = 2 * positives.sum() / max(guesses.sum() + prediction.label_ids.sum(), 1)
    return {"accuracy": float((guesses == prediction.label_ids).mean()), "f1": float(f1)}


class WeightedTrainer(Trainer):
    def __init__(self, *args, class_weights, **kwargs):
        super().__init__(*args, **kwargs)
        self.class_weights = class_weights
        self.margins = []

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs["labels"]
        outputs = model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"])
        loss = F.cross_entropy(outputs.logits, labels, weight=self.class_weights)
        if model.training:
            margin = outputs.logits.detach().diff().abs()
            self.margins.append(self.accelerator.gather(margin).mean().item())
        return (loss, outputs) if return_outputs else loss

    def log(self, logs, *args, **kwargs):
        if self.margins:
            logs["margin"] = round(sum(self.margins) / len(self.margins), 4)
            self.margins.clear()
        super().log(logs, *args, **kwargs)


class WeightNormCallback(TrainerCallback):
    def on_step_end(self, args, state, control, model=None, **kwargs):
        if state.global_step % 4 == 0:
            norm = torch.stack([p.detach().norm() for p in model.parameters()]).norm()
            dist.all_reduce(norm, op=dist.ReduceOp.MAX)
            if state.is_world_process_zero:
                print(f"step {state.global_step}: weight norm {norm:.3f}", flush=True)


class ManifestCallback(TrainerCallback):
    def on_save(self, args, state, control, **kwargs):
        if state.is_world_process_zero:
            with open(os.path.join(args.output_dir, "manifest.json"), "w") as file:
                json.dump({"step": state.global_step, "best": state.best_metric}, file)
        dist.barrier()


def class_weights(dataset, args):
    shard = dataset.shard(args.world_size, args.process_index)
    counts = torch.bincount(torch.tensor(list(shard["label"])), minlength=2).float()
    dist.all_reduce(counts)
    return counts.sum() / (2 * counts)


def build_model():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    return BertForSequenceClassification(BertConfig(vocab_size=16, max_position_embeddings=16, **sizes))


def write_predictions(trainer, dataset):
    output = trainer.predict(dataset)
    if trainer.is_world_process_zero():
        np.savetxt(os.path.join(OUTPUT_DIR, "predictions.txt"), output.predictions.argmax(-1), fmt="%d")


def main():
    args = TrainingArguments(
        output_dir=OUTPUT_DIR,
        use_cpu=True,
        ddp_backend="gloo",
        ddp_find_unused_parameters=False,
        num_train_epochs=2,
        per_device_train_batch_size=8,
        per_device_eval_batch_size=4,
        learning_rate=5e-3,
        logging_steps=2,
        eval_strategy="epoch",
        save_strategy="epoch",
        save_total_limit=1,
        metric_for_best_model="accuracy",
        report_to=[],
    )
    set_seed(args.seed)
    os.makedirs(OUTPUT_DIR, exist_ok=True)
    train_set, eval_set = prepare_datasets(args)
    trainer = WeightedTrainer(
        model=build_model(),
        args=args,
        train_dataset=train_set,
        eval_dataset=eval_set,
        data_collator=collate,
        compute_metrics=compute_metrics,
        class_weights=class_weights(train_set, args),
        callbacks=[WeightNormCallback(), ManifestCallback(), EarlyStoppingCallback(3)],
    )
    trainer.train()
    trainer.save_model()
    trainer.log_metrics("eval", trainer.evaluate())
    write_predictions(trainer, eval_set)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
