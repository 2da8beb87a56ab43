"""The text task's model in a bare, tuned loop: data on the device, no metrics, and no wait for the device.

Arguments: size, context, batch, micro-batch, warm-up steps, timed steps. Prints tokens a second.
"""

import sys
import time

import torch
from torch.nn import functional

from train.tasks.gpt import GPT
from train.tasks.text import SIZES

context, batch, micro_batch, warm_up, steps = map(int, sys.argv[2:])
on_card = torch.cuda.is_available()
device = "cuda" if on_card else "cpu"
dtype = torch.float16 if on_card and torch.cuda.get_device_capability() < (8, 0) else torch.bfloat16
torch.set_float32_matmul_precision("high" if on_card else "highest")
model = GPT(*SIZES[sys.argv[1]], context, dropout=0).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
scaler = torch.GradScaler(device, enabled=dtype == torch.float16)
data = torch.randint(256, (warm_up + steps, batch, context + 1), device=device)

for step, tokens in enumerate(data):
    if step == warm_up:
        torch.get_device_module(device).synchronize()
        started = time.perf_counter()
    for piece in tokens.split(micro_batch):
        with torch.autocast(device, dtype, enabled=on_card):
            loss = functional.cross_entropy(model(piece[:, :-1]).flatten(0, 1), piece[:, 1:].flatten())
        scaler.scale(loss * (len(piece) / batch)).backward()
    scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
torch.get_device_module(device).synchronize()
print(steps * batch * context / (time.perf_counter() - started))
