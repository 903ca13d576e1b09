"""The Trainer with transformers' own DataCollatorForLanguageModeling(seed=...).

strikes: exception@13
"""


import torch
import transformers as T
from kit import digest, result, strike

T.set_seed(0)
QUIET = dict(use_cpu=True, report_to=[], disable_tqdm=True, per_device_train_batch_size=8)


def bert(kind=T.BertForSequenceClassification):
    sizes = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16)
    return kind(T.BertConfig(vocab_size=30, max_position_embeddings=8, **sizes))


def rows(seed, n=64):
    ids = torch.randint(5, 30, (n, 9), generator=torch.Generator().manual_seed(seed))
    return [{"input_ids": row[:8], "labels": int(row[0] + row[8] > 34)} for row in ids]


class Strike(T.TrainerCallback):
    def __init__(self, prefix=""):
        self.prefix = prefix

    def on_step_begin(self, args, state, control, **_):
        strike(f"{self.prefix}{state.global_step}")

    def on_prediction_step(self, args, state, control, **_):
        strike(f"{self.prefix}val{state.global_step}")

    def on_save(self, args, state, control, **_):
        strike(f"{self.prefix}saved{state.global_step}")


words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *map(str, range(25))]
tokenizer, model = T.BertTokenizer(vocab={word: n for n, word in enumerate(words)}), bert(T.BertForMaskedLM)
collator = T.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.3, seed=1)
args = T.TrainingArguments("out", num_train_epochs=3, learning_rate=0.01, **QUIET)
T.Trainer(model, args, collator, [{"input_ids": row["input_ids"]} for row in rows(0)], callbacks=[Strike()]).train()
result(weights=digest(model))
