"""The text task's model in a bare, tuned loop: data on the device, no metrics, and no wait for the device.

Arguments: size, context, batch, micro-batch, warm-up steps, timed steps. Prints tokens a second.
"""

import sys
import time

import torch
from torch.nn import functional

import rdzv
from train.hardware.devices import best_precision
from train.tasks.gpt import GPT
from train.tasks.text import SIZES

context, batch, micro_batch, warm_up, steps = map(int, sys.argv[2:])
device = rdzv.pick_device("cuda" if torch.cuda.is_available() else "cpu")
dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(best_precision(device))
torch.set_float32_matmul_precision("high" if device.type == "cuda" else "highest")
model = GPT(*SIZES[sys.argv[1]], context, dropout=0).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
scaler = torch.GradScaler(device.type, enabled=dtype == torch.float16)
data = torch.randint(256, (warm_up + steps, batch, context + 1), device=device)

for step, tokens in enumerate(data):
    if step == warm_up:
        torch.get_device_module(device).synchronize()
        started = time.perf_counter()
    for piece in tokens.split(micro_batch):
        with torch.autocast(device.type, dtype, enabled=dtype is not None):
            loss = functional.cross_entropy(model(piece[:, :-1]).flatten(0, 1), piece[:, 1:].flatten())
        scaler.scale(loss * (len(piece) / batch)).backward()
    scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
torch.get_device_module(device).synchronize()
print(steps * batch * context / (time.perf_counter() - started))
