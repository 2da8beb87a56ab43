"""TRL's SFTTrainer on the job of bench/fine_tuning.py: `chat_trl.py MODEL FILE BATCH MICRO_BATCH STEPS ORDER`."""

import sys

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

from bench.loops.chat_meter import meter_updates

model, path, batch, micro_batch, steps, order = sys.argv[1:]
on_gpu = torch.cuda.is_available()
settings = SFTConfig(
    output_dir="trl",
    model_init_kwargs={"dtype": "bfloat16" if on_gpu else "float32"},  # most CPUs are far slower in bf16
    bf16=on_gpu,
    use_cpu=not on_gpu,
    per_device_train_batch_size=int(micro_batch),
    gradient_accumulation_steps=int(batch) // int(micro_batch),
    max_steps=int(steps),
    learning_rate=2e-4,
    assistant_only_loss=True,
    train_sampling_strategy=order,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
)
rows = Dataset.from_json(path, cache_dir="cache")
lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
meter_updates()
SFTTrainer(model, settings, train_dataset=rows, peft_config=lora).train()
