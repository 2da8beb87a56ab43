"""`rdzv.elastic` on several nodes: threads for what must be exact, and torchrun for the examples."""

import re
import sys
import threading
from contextlib import closing

import pytest
import torch

import rdzv
from rdzv.base.timeouts import timeouts
from rdzv.sync.speed.balance import Balance, Share
from rdzv.worker.cluster.elastic import ElasticCluster
from tests.harness.lab import ROOT
from tests.in_process.links import this_node
from tests.in_process.node import Commit, Killed, Node
from tests.in_process.run import ThreadRun
from tests.test_standby import Measurements
from tests.workload.chats import ONE_PROCESS, smollm
from tests.workload.checker import curves, newest
from tests.workload.run import saved_step

pytestmark = ONE_PROCESS
pytest_plugins = ["tests.harness.serving"]

BUILDING = threading.Lock()


class ScriptNode(Node):
    """Its traps are "step N", in the forward pass, and "after step N"."""

    def __init__(self, run, name, *callbacks, options=None, **changes):
        super().__init__(run, name)
        self._callbacks, self._changes, self._options = callbacks, changes, {"standby": "off"} | (options or {})
        run.nodes[name] = self

    def _work(self):
        from tests.workload import hf

        def step_done(step, _):
            self.commits.append(Commit(step, 0))
            self.reach(f"after step {step}")

        self.witness = hf.Witness(on_step_end=step_done)
        with BUILDING:
            trainer = self.trainer = hf.build(self.folder, self.witness, *self._callbacks, **self._changes)
        trainer.model.register_forward_pre_hook(lambda *_: self.reach(f"step {trainer.state.global_step + 1}"))
        rdzv.elastic(trainer, directory=self.folder / "outputs", **self._options).train()

    def heard(self, event):
        return [step for name, step in self.witness.events if name == event]


@pytest.fixture
def hf():
    from tests.workload import hf

    return hf


@pytest.fixture
def run(tmp_path, monkeypatch, hf):
    """It trains only while it has two nodes, which get equal shares, so that each has its traps to reach."""
    from accelerate import state

    from rdzv.integrations.trainer.replica import TrainerReplica

    def leave(replica, kind, *rest):
        return replica._opened.close() if kind is Killed else rdzv.Replica.__exit__(replica, kind, *rest)

    def equal_share(balance, is_evaluation):
        return Share(balance._rank, Share()._paces * len(balance.latest))

    for kind in (state.PartialState, state.AcceleratorState, state.GradientState):
        monkeypatch.setattr(kind, "_shared_state", state.ThreadLocalSharedDict(thread_local=True))
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    monkeypatch.setattr(TrainerReplica, "__exit__", leave)
    monkeypatch.setattr(Balance, "share", equal_share)
    monkeypatch.setattr("rdzv.worker.worker._launchers_cluster", lambda: this_node.get()._cluster)
    monkeypatch.setattr("rdzv.integrations.trainer.replica.finished_runs", hf.Forgetful())
    with closing(ThreadRun(tmp_path, monkeypatch, nnodes=(2, 2))) as run:
        yield run


def in_turn(run, *nodes):
    """Start them, ranked in this order."""
    for count, node in enumerate(nodes, 1):
        node.start().until(lambda: sum("/members/" in key for key in list(run.etcd.entries)) >= count, "etcd")  # noqa: B023
    return nodes


def alone(hf, folder, *callbacks, **changes):
    (trainer := hf.build(folder / "alone", *callbacks, **changes)).train()
    return trainer


def test_the_first_node_is_killed_and_an_empty_one_joins(run, hf, tmp_path):
    changes = {"eval_strategy": "epoch"}
    expected = alone(hf, tmp_path, witness := hf.Witness(), **changes)
    a, b, c = (ScriptNode(run, name, **changes) for name in "abc")
    a.at("step 6", a.die)
    in_turn(run, a, b)[0].wait("killed")
    a.etcd.expire_leases()
    c.start().wait(), b.wait()
    for node in (b, c):
        hf.assert_same_weights(node.trainer, expected)
        assert hf.history(node.trainer) == [pytest.approx(each, rel=1e-6) for each in hf.history(expected)]
    assert b.witness.events == witness.events, "though step 6 came twice"
    assert c.heard("on_step_end") == list(range(6, 13)) and c.count("Caught up with the others at step 5")
    torch.testing.assert_close(newest(run.mac.run_folder)[1], dict(expected.model.state_dict()), rtol=0, atol=1e-9)
    found = curves(run.mac.run_folder)
    logged = [(each["step"], pytest.approx(each["loss"], rel=1e-6)) for each in hf.history(expected) if "loss" in each]
    assert found["train/loss"] == logged
    assert [step for step, _ in found["val/accuracy"]] == [4, 8, 12]


def test_early_stopping_and_the_best_weights_outlive_every_node_that_had_them(run, hf, tmp_path):
    from transformers import EarlyStoppingCallback

    changes = {"validation": hf.sentences(9, seed=2, shift=2), "load_best_model_at_end": True, "save_total_limit": 1}
    changes |= {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 2, "save_steps": 2}
    expected = alone(hf, tmp_path, EarlyStoppingCallback(3), **changes)
    assert (expected.state.best_global_step, expected.state.global_step) == (2, 8)
    a, b, c, d = (ScriptNode(run, name, EarlyStoppingCallback(3), **changes) for name in "abcd")
    a.at("after step 4", a.die), b.at("step 7", b.die)
    in_turn(run, a, b)
    for lost, new in ((a, c), (b, d)):
        lost.wait("killed")
        lost.etcd.expire_leases()
        new.start()
    for node in (c, d):
        node.wait()
        hf.assert_same_weights(node.trainer, expected)
        assert node.trainer.state.global_step == 8
    assert newest(run.mac.run_folder)[0].has_stopped_early


@pytest.mark.parametrize("sync", ["exact", "stream"])
def test_what_a_callback_decides_on_one_node_holds_on_all(run, hf, sync):
    wishes = {"should_evaluate": 2, "should_save": 6, "should_training_stop": 10}
    deciders = [hf.Witness(on_step_end=hf.at(step, flag)) for flag, step in wishes.items()]
    options = {"options": {"sync": sync}, "max_steps": 20}
    nodes = in_turn(run, ScriptNode(run, "a", **options), ScriptNode(run, "b", *deciders, **options))
    late = 2 if sync == "stream" else 0
    for node in nodes:
        node.wait()
        assert (node.heard("on_evaluate"), node.heard("on_save")) == ([2 + late], [6 + late])
        assert node.heard("on_step_end") == list(range(1, 11 + late))
    hf.assert_same_weights(*(node.trainer for node in nodes), atol=0)


def test_a_late_node_passes_over_a_run_that_the_others_have_finished_and_joins_their_next(run, hf, monkeypatch):
    class PerNode:
        def __iter__(self):
            return iter(vars(this_node.get()).setdefault("runs", []))

        def append(self, name):
            this_node.get().runs.append(name)

    class Twice(ScriptNode):
        def _work(self):
            super()._work()
            self._cluster = ElasticCluster(self._cluster._launch, self.etcd, self._cluster.hub)
            self.reach("the second call")
            self.trainer.train()

    monkeypatch.setattr("rdzv.integrations.trainer.replica.finished_runs", PerNode())
    run.nnodes = (1, 8)
    a, b = Twice(run, "a", max_steps=3), Twice(run, "b", max_steps=3)
    a.at("the second call", lambda: a.at("after step 1", lambda: b.start().expect("Run it,2: ")))
    a.start().wait(), b.wait()
    assert b.count("Run it has (already )?finished") == b.count("Run it,2 has finished") == 1
    hf.assert_same_weights(a.trainer, b.trainer, atol=0)


def test_a_slow_callback_is_no_hang(run, hf, monkeypatch):
    monkeypatch.setattr(timeouts, "hang", 0.5)
    monkeypatch.setattr("rdzv.health.verdict.SLACK", 0)
    monkeypatch.setattr("rdzv.worker.cluster.connector.Waiting", lambda **_: rdzv.base.console.Waiting(0.5))
    a, b = ScriptNode(run, "a"), ScriptNode(run, "b")
    b.at("after step 5", lambda: a.expect("alive but slow"))
    for node in in_turn(run, a, b):
        node.wait()
    assert "Regrouping after step 5" not in run.logs


def test_a_spare_sees_no_step_and_ends_with_the_final_weights(run, hf, tmp_path, monkeypatch):
    Measurements(monkeypatch).link = 1
    run.nnodes = (1, 8)
    a, b = (ScriptNode(run, name, options={"standby": "auto"}) for name in "ab")
    is_timed = a.at("after step 5", lambda: b.expect("b is on standby"))
    a.start().until(is_timed.is_set, "step 5")
    b.start().wait(), a.wait()
    assert [name for name, _ in b.witness.events] == ["on_init_end", "on_train_begin", "on_log", "on_train_end"]
    hf.assert_same_weights(b.trainer, alone(hf, tmp_path))


def test_trls_example_loses_its_first_pc_and_peft_loads_the_adapter_from_the_mac(lab, serve_here, tmp_path):
    import peft
    from safetensors.torch import load_file

    from rdzv.base.paths import RunFolder
    from rdzv.tools.export import export

    smollm()
    serve_here()
    flags = "--max_steps=4", "--per_device_train_batch_size=1", "--logging_steps=1", "--disable_tqdm=true"
    script = ROOT / "examples/trl_sft.py", *flags, "--activation_checkpointing=false"
    # The first node's minimum holds while it lives. So both start together, and the second may go on alone.
    first = lab.machine("a").torchrun(*script, nnodes=2, env={"HF_HUB_OFFLINE": 1})
    first.expect("Waiting for more nodes")
    second = lab.machine("b").torchrun(*script, env={"HF_HUB_OFFLINE": 1})
    second.expect("'loss': ")
    first.kill()
    output = second.wait()
    assert re.search(r"(?s)with 2 workers.*Regrouping after step [1-3].*with 1 worker.*finished, at step 4", output)
    export(RunFolder(lab.mac.folder / "outputs", lab.mac.run_folder().name), tmp_path / "adapter")
    loaded = peft.get_peft_model_state_dict(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"))
    saved = load_file(lab.machine("b").folder / "outputs/smollm/adapter_model.safetensors")
    torch.testing.assert_close(loaded, saved, rtol=0, atol=0)
    assert all(each.any() for each in saved.values())


@pytest.mark.slow
def test_the_mac_shows_a_trainers_run_and_stops_it(lab):
    lab.serve()
    script = ROOT / "examples/hf_trainer.py", "--max_steps=1000000", "--eval_steps=5", "--save_strategy=no"
    node = lab.machine("pc").torchrun(*script)
    node.expect("'eval_accuracy'")
    name, state = lab.mac.rdzv("status").wait().split(": ", 1)
    assert state.startswith("training")
    lab.mac.rdzv("stop", name).wait()
    output = node.wait()
    assert f"Run {name} is saved at step {saved_step(lab.mac)}." in output and "Stopped from the coordinator" in output
