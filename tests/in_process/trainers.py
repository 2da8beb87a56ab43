"""The real Trainer on nodes that are threads. They share the global random state, so a task must not draw in a step."""

import signal
from contextlib import closing

import pytest
from hydra import compose, initialize_config_dir

import rdzv
from tests.harness.lab import ROOT
from tests.in_process.links import this_node
from tests.in_process.node import Commit, Mortal, Node
from tests.in_process.run import ThreadRun
from train.config import Config
from train.loop import Trainer

SMALL = [
    *("trainer.steps=12", "trainer.global_batch=32", "trainer.micro_batch=8", "trainer.eval_every=4"),
    *("trainer.precision=fp64", "trainer.device=cpu", "schedule=constant", "checkpoint.every_seconds=86400"),
]


def case(task):
    """The overrides of a small run of a task's class, for `train_here` too."""
    keys = [f"~task.{key}" for key in _compose([]).task if key != "_target_"]
    return [*keys, f"task._target_={task.__module__}.{task.__name__}", *SMALL]


def make_trainer(overrides):
    return Trainer(Config.check(_compose(overrides)))


def _compose(overrides):
    with initialize_config_dir(str(ROOT / "conf"), version_base=None):
        return compose("config", list(map(str, overrides)))


class TrainerNode(Node):
    """Its traps are "before step N" and "before evaluation N". Make every node before any starts."""

    def __init__(self, run, name, overrides):
        super().__init__(run, name)
        self.trainer = make_trainer([*overrides, f"output_dir={self.folder / 'outputs'}"])
        run.nodes[name] = self

    def press_ctrl_c(self):
        self.replica._leave.signal = signal.SIGINT

    def _work(self):
        self.trainer.run()


class _Trapped(Mortal):
    def __init__(self, state, settings):
        super().__init__(state, settings, cluster=this_node.get()._cluster)

    def steps(self):
        node = this_node.get()
        node.replica = self
        for step in super().steps():
            node.reach(f"before {'evaluation' if step.is_evaluation else 'step'} {step.number}")
            yield step
            if not step.is_evaluation and self.steps_done == step.number:
                node.commits.append(Commit(step.number, self.nodes))


def trainer_run(folder, monkeypatch, nodes=2):
    """A run that trains only while it has so many nodes. Use it in a `with`."""
    monkeypatch.setattr(rdzv, "Replica", _Trapped)
    return closing(ThreadRun(folder, monkeypatch, nnodes=(nodes, nodes)))


def through_faults(folder, overrides, *, kill_at=3, stop_at=7, second=()):
    """Two nodes train. One is killed and an empty one is healed; both stop; two empty ones resume from the Mac.

    `second` has more overrides for one node of each pair. Gives the run: its result is in `run.mac.run_folder`.
    """
    with pytest.MonkeyPatch.context() as monkeypatch, trainer_run(folder, monkeypatch) as run:
        own = {"a": (), "b": second, "c": second, "d": (), "e": second}
        a, b, c, d, e = (TrainerNode(run, name, [*overrides, *more]) for name, more in own.items())
        b.at(f"before step {kill_at}", b.die)
        for node in (a, c):
            node.at(f"before step {stop_at}", node.press_ctrl_c)
        a.start(), b.start().wait("killed")
        b.etcd.expire_leases()
        c.start().wait("left"), a.wait("left")
        d.start(), e.start().wait(), d.wait()
        assert kill_at == 1 or c.count(f"Caught up with the others at step {kill_at - 1}|Resuming from"), run.logs
        assert d.count(resumed := f"Resuming from step {a.commits[-1].step},") + e.count(resumed), run.logs
        return run
