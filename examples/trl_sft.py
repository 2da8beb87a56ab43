"""LoRA for SmolLM2 with TRL's SFTTrainer (`pip install trl`). Run it with plain python or, on each PC:

torchrun --rdzv_backend=etcd --rdzv_endpoint=MAC_IP:2379 --nnodes=1:8 examples/trl_sft.py

It takes SFTConfig's own flags.
"""

import sys
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer, TrlParser

import rdzv

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULTS = "--output_dir=outputs/smollm --num_train_epochs=2 --learning_rate=0.0005"
BATCH = "--per_device_train_batch_size=4 --gradient_accumulation_steps=2"
PRECISION = f"--bf16={torch.cuda.is_available()}"

(args,) = TrlParser(SFTConfig).parse_args_and_config([*DEFAULTS.split(), *BATCH.split(), PRECISION, *sys.argv[1:]])
rows = Dataset.from_json(str(Path(__file__).with_name("home_commands.jsonl")))
lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")

trainer = SFTTrainer(MODEL, args, train_dataset=rows, peft_config=lora)
trainer = rdzv.elastic(trainer)
trainer.train()
trainer.save_model()
