import socket
from datetime import timedelta
from typing import Any

import torchft

from bench.loops.common import loss_of, model, optimizer, record


def load(state: dict[str, Any]) -> None:
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])


timeout = timedelta(seconds=2)
manager = torchft.Manager(
    pg=torchft.ProcessGroupGloo(timeout=timeout),
    load_state_dict=load,
    state_dict=lambda: {"model": model.state_dict(), "optimizer": optimizer.state_dict()},
    min_replica_size=1,
    timeout=timeout,
    replica_id=socket.gethostname(),
)
while True:
    manager.start_quorum()
    optimizer.zero_grad()
    loss_of(model).backward()
    for work in [manager.allreduce(parameter.grad) for parameter in model.parameters()]:
        work.wait()
    if manager.should_commit():
        optimizer.step()
        record(manager.current_step(), manager.num_participants())
