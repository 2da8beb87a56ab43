"""The job of with_rdzv.py, as a script for transformers' Trainer."""

import time
from typing import Any

import torch
import transformers

import rdzv
from bench.loops.common import record
from rdzv.worker.worker import Worker


class Sleeping(torch.nn.Linear):
    def forward(self, x: torch.Tensor) -> Any:
        time.sleep(0.01)
        return {"loss": super().forward(x).square().mean()}


def record_with_nodes(worker: Worker, step: rdzv.Step, *weights: float) -> None:
    usual(worker, step, *weights)
    record(step.number, worker.nodes)


usual, Worker._record = Worker._record, record_with_nodes  # type: ignore[method-assign, assignment]
sizes: Any = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 3, "max_steps": 10**9}
args = transformers.TrainingArguments("out", disable_tqdm=True, save_strategy="no", logging_strategy="no", **sizes)
data: Any = [{"x": torch.full([64], number / 2400)} for number in range(2400)]
rdzv.elastic(transformers.Trainer(Sleeping(64, 64), args, train_dataset=data), standby="off").train()
