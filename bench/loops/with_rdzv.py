import rdzv
from bench.loops.common import loss_of, model, optimizer, record

with rdzv.Replica({"model": model, "optimizer": optimizer}, rdzv.Settings(steps=10**9)) as replica:
    for step in replica.steps():
        step.backward(loss_of(model))
        if step.commit():
            optimizer.step()
            record(step.number, replica.nodes)
