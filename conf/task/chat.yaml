# @package _global_
# Fine-tunes a language model on conversations. docs/fine-tuning.md has the guide.
task:
  _target_: train.tasks.chat.Chat
  model: Qwen/Qwen2.5-1.5B-Instruct  # a name on Hugging Face, or a folder; this one suits an 8 GB GPU
  path: ???  # a JSONL, JSON, CSV or Parquet file
  validation_path: null  # null: 5% of the rows are held out, and at most 200
  max_length: 1024  # in tokens; longer samples are truncated
  lora_rank: 16  # null: train every weight
  lora_alpha: 32  # the adapter is scaled by lora_alpha / lora_rank
  quantize: null  # 4bit: QLoRA
  gradient_checkpointing: true  # far less memory, for about a third more time
  sample_tokens: 64  # of each sample answer for TensorBoard; 0: none
  # A new key renames every run, unless it is also listed under `_added_`. See conf/config.yaml.

optimizer:
  lr: ${if:${task.lora_rank},0.0002,0.00002}  # with LoRA, and without

schedule:
  warmup_steps: 5

trainer:
  epochs: 3
  global_batch: 16
  micro_batch: 4
  eval_every: 50
  loader_workers: 0  # the samples are tokenized already
