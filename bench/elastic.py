"""One worker under `rdzv.elastic`, beside the same Trainer without it. Only the steps are timed."""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import chdir, redirect_stdout
from typing import Any

import torch

import rdzv

TOKENS, MICRO_BATCH, ACCUMULATION = 32, 2, 2


def _tiny() -> Any:
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    return transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model("llama", vocab_size=256, **sizes)
    )  # type: ignore[no-untyped-call]


def _with_lora() -> Any:
    import peft
    import transformers

    base = transformers.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32")
    return peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))


CASES = {"a Llama of 0.1M parameters": (_tiny, 300), "SmolLM2-135M with LoRA": (_with_lora, 6)}


def _steps_per_second(make_model: Callable[[], Any], steps: int, wrap: Callable[[Any], Any]) -> float:
    import transformers

    times: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            times.append(time.perf_counter())

        on_step_end = on_step_begin

    data: Any = [{"input_ids": each, "labels": each} for each in torch.randint(256, (1000, TOKENS)).tolist()]
    sizes: Any = {"per_device_train_batch_size": MICRO_BATCH, "gradient_accumulation_steps": ACCUMULATION}
    with tempfile.TemporaryDirectory() as folder, chdir(folder), redirect_stdout(sys.stderr):
        args = transformers.TrainingArguments("out", max_steps=steps, save_strategy="no", disable_tqdm=True, **sizes)
        wrap(transformers.Trainer(make_model(), args, train_dataset=data, callbacks=[Clock()])).train()
    return steps / (times[-1] - times[0])


def run(repeats: int) -> None:
    torch.set_num_threads(1)
    print("| Model | Steps a second | Unwrapped | Ratio |\n|---|---|---|---|")
    for name, case in CASES.items():
        pairs = [
            (_steps_per_second(*case, rdzv.elastic), _steps_per_second(*case, lambda each: each))
            for _ in range(repeats)
        ]
        speeds = " | ".join(f"{statistics.median(each):.2f}" for each in zip(*pairs, strict=True))
        print(f"| {name} | {speeds} | {statistics.median(ours / stock for ours, stock in pairs):.2f} |", flush=True)
