"""A script for transformers' Trainer. One line makes it elastic. Run it with plain python or, on each PC:

torchrun --rdzv_backend=etcd --rdzv_endpoint=MAC_IP:2379 --nnodes=1:8 examples/hf_trainer.py

It teaches a tiny new model to answer commands, byte by byte, in about a minute. It takes Trainer's own flags.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

import rdzv

DEFAULTS = "--output_dir=outputs/commands --max_steps=300 --learning_rate=0.003 --eval_strategy=steps --eval_steps=50"
BATCH = "--per_device_train_batch_size=4 --gradient_accumulation_steps=4"  # 16 samples a step, on any number of PCs
IGNORED = -100


def encode(row: dict[str, str]) -> dict[str, list[int]]:
    prompt, answer = list(f"{row['prompt']}\n".encode()), list(row["completion"].encode())
    return {"input_ids": prompt + answer, "labels": [IGNORED] * len(prompt) + answer}


def collate(samples: list[dict[str, list[int]]]) -> dict[str, torch.Tensor]:
    return {
        key: pad_sequence([torch.tensor(each[key]) for each in samples], batch_first=True, padding_value=padding)
        for key, padding in (("input_ids", 0), ("labels", IGNORED))
    }


def accuracy(results: Any) -> dict[str, float]:
    guesses, labels = results.predictions[:, :-1].argmax(-1), results.label_ids[:, 1:]
    return {"accuracy": (guesses == labels)[labels != IGNORED].mean()}


parser = transformers.HfArgumentParser(transformers.TrainingArguments)  # type: ignore[arg-type]
(args,) = parser.parse_args_into_dataclasses([*DEFAULTS.split(), *BATCH.split(), *sys.argv[1:]])
lines = Path(__file__).with_name("home_commands.jsonl").read_text(encoding="utf-8").splitlines()
data: Any = [encode(json.loads(line)) for line in lines]
transformers.set_seed(0)
sizes: Any = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, **sizes))

trainer = transformers.Trainer(model, args, collate, data[20:], data[:20], compute_metrics=accuracy)
trainer = rdzv.elastic(trainer)
trainer.train()
trainer.save_model()
