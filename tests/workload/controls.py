"""Lets a test steer and watch a worker through files in its working folder.

`pace` and `drag`: seconds added to each step, and to each micro-batch.
`trap`: a place at which the worker then fails, once.
`steps.log`: a line for each step that a worker commits.
"""

import ctypes
import os
import signal
import sys
import time
from contextlib import suppress
from functools import cache, wraps
from pathlib import Path


def read(name):
    with suppress(FileNotFoundError):
        return insist(Path(name).read_text)
    return ""


def insist(action):
    """Windows refuses to open or remove a file while a sibling worker has it in hand."""
    while True:
        with suppress(PermissionError):
            return action()


def springs(place):
    if read("trap") != place:
        return False
    with suppress(FileNotFoundError):
        insist(Path("trap").unlink)
        print(f"TRAP {place}", flush=True)
        return True
    return False


def die_at(place):
    if springs(place):
        os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))  # on Windows, that is as abrupt


def hang_at(place):
    if springs(place):
        while not read("release"):
            time.sleep(0.05)
        Path("release").unlink()


def hold_the_gil_if_armed():
    if not ((trap := read("trap")).startswith("hold the GIL for ") and springs(trap)):
        return
    seconds = int(trap.split()[-1])
    if sys.platform == "win32":
        ctypes.PyDLL("kernel32").Sleep(1000 * seconds)
    else:
        ctypes.PyDLL(None).sleep(seconds)


def log_commit(step, workers):
    """All lines are equally long, as on Windows two workers that append at once may write over each other."""
    with open("steps.log", "a") as log:
        log.write(f"{step:9} {workers:3} {os.getpid():9} {time.time():.6f}\n")


def in_user_code(model):
    if model.training:  # a first evaluation gets minutes
        hang_at("hang")
        hold_the_gil_if_armed()
    time.sleep(float(read("drag") or 0))
    if springs("overflow"):
        hook = model.head.bias.register_hook(lambda gradient: hook.remove() or gradient * float("inf"))
    if springs("outgrow"):
        hook = model.head.register_forward_hook(lambda *given: hook.remove() or given[2] * float("inf"))
    if read("trap") == "raise":
        raise KeyError("a bug in the task")
    if not model.training:
        die_at("evaluation")


def _wrap(owner, name, before=None, after=None):
    original = getattr(owner, name)

    @wraps(original)
    def wrapper(*arguments):
        if before:
            before(*arguments)
        result = original(*arguments)
        if after:
            after(*arguments)
        return result

    setattr(owner, name, wrapper)


def _place(step):
    return f"{'evaluation' if step.is_evaluation else 'step'} {step.number}"


def _before_reporting(*_):
    die_at("reduction")
    time.sleep(float(read("pace") or 0))


def _after_deciding(machine, step, *_):
    die_at(f"after {_place(step)}")
    if not step.is_evaluation and "pytest" not in sys.modules:
        log_commit(step.number, machine._reducer.group.size)


@cache
def install():
    """For a Replica."""
    from rdzv.group.gloo import GlooGroup
    from rdzv.group.relay import RelayGroup

    install_common()
    for kind in (GlooGroup, RelayGroup):
        _wrap(kind, "start_broadcast", after=lambda _, tensor, __: tensor.numel() > 1000 and die_at("heal"))


@cache
def install_common():
    from rdzv.formats.snapshot import Snapshot
    from rdzv.membership.generation_store import GenerationStore
    from rdzv.sync.diloco import Rounds
    from rdzv.sync.streaming import StreamedRounds
    from rdzv.worker.checkpoints.manager import CheckpointManager
    from rdzv.worker.replica import Replica
    from rdzv.worker.step_machine import StepMachine

    _wrap(Replica, "steps", lambda replica: springs(f"dawdle in {replica.run}") and Path("pace").write_text("0.5"))
    _wrap(Rounds, "_average", after=lambda *_: die_at("merge"))
    _wrap(StreamedRounds, "_finish", lambda *_: die_at("merge"))
    _wrap(GenerationStore, "exchange", after=lambda *_: die_at("regroup"))
    _wrap(CheckpointManager, "read", after=lambda *_: die_at("heal"))
    _wrap(Snapshot, "write", after=lambda *_: die_at("save"))
    _wrap(StepMachine, "_commit", lambda machine, *_: die_at(f"before {_place(machine._step)}"))
    _wrap(StepMachine, "_flags_for", _before_reporting)
    _wrap(StepMachine, "_decide", after=_after_deciding)
    _wrap(StepMachine, "_decide_alone", after=_after_deciding)
