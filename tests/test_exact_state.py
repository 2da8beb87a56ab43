"""Whatever state a model or an optimizer has comes back as it was, and a failed step leaves no trace in a buffer."""

from collections import deque

import numpy as np
import pytest
import torch
from torch import nn

import rdzv
from rdzv.base.failures import explain
from rdzv.sync.buffers import BufferBackup
from rdzv.worker.checkpoints.state import State
from train.preparation.weights import load_weights


class Plain(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)


class Packed(Plain):
    """Like a 4-bit layer, it saves keys that it does not load."""

    def __init__(self):
        super().__init__()
        self.scale, self.bits = torch.tensor(1.0), 4

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination |= {f"{prefix}weight.scale": self.scale, f"{prefix}weight.bits": torch.tensor(self.bits)}

    def forward(self, x):
        return super().forward(x) * self.scale.mul_(0.9).clone()


class SavesLess(Plain):
    def __init__(self):
        super().__init__()
        self.bias.requires_grad_(False).zero_()

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        destination[f"{prefix}weight"] = self.weight.detach()


class LateBuffers(Plain):
    def __init__(self):
        super().__init__()
        self.register_buffer("grows", torch.zeros(0))
        self.register_buffer("first", None)
        self.register_buffer("widens", torch.tensor(0))

    def forward(self, x):
        self.grows, self.widens = torch.cat([self.grows, x[0]]), self.widens + 0.5
        if self.first is None:
            self.first = x.mean()
            self.register_buffer("unforeseen", x.std())
        return super().forward(x) * self.grows.mean() * self.widens + self.first + self.unforeseen


class Extra(Plain):
    def __init__(self):
        super().__init__()
        self.extra = {"recent": deque(maxlen=2), "seen": set(), "counts": np.zeros(2), "type": torch.float16}

    def forward(self, x):
        extra = self.extra
        extra["recent"].append(x.mean())
        extra["seen"].add(str(x[0, 0].item()))
        extra["counts"] += 1
        extra |= {"type": torch.bfloat16, "raw": b"\0\xff", 1: x[0], "1": x[1], "wave": x[2].to(torch.complex128)}
        return super().forward(x) * sum(extra["recent"]) * len(extra["seen"]) * extra["counts"][0]

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


class Halved(Plain):
    def __init__(self):
        super().__init__()
        self.bfloat16()

    def forward(self, x):
        return super().forward(x.bfloat16())


class MasterWeights(torch.optim.Optimizer):
    """It keeps tensors of other types than its parameters', a string, and a count that is no parameter's."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.rounds = 0

    @torch.no_grad()
    def step(self):
        self.state["k"] = self.state.get("k", 0) + 1
        self.rounds += 1
        for parameter in self.param_groups[0]["params"]:
            first = {"master": [parameter.float()], "count": torch.tensor(1001), "kind": "plain"}
            state = self.state.setdefault(parameter, first)
            state["count"] += len(state["kind"])
            state["master"][0] -= parameter.grad.float() * self.state["k"] * self.rounds / state["count"]
            parameter.copy_(state["master"][0])

    def state_dict(self):
        return super().state_dict() | {"rounds": self.rounds}

    def load_state_dict(self, state):
        self.rounds = state["rounds"]
        super().load_state_dict(state)


def train(folder, steps, kind, make_optimizer=torch.optim.AdamW, after_step=lambda *_: None):
    torch.manual_seed(0)
    model = kind()
    optimizer = make_optimizer([each for each in model.parameters() if each.requires_grad])
    parts = {"model": model, "optimizer": optimizer}
    with rdzv.Replica(parts, rdzv.Settings(steps=steps, run="it", directory=folder)) as replica:
        for step in replica.steps():
            inputs = torch.randn(3, 4, generator=torch.Generator().manual_seed(step.number))
            step.backward(model(inputs).square().mean())
            if step.commit():
                optimizer.step()
                after_step(step.number, model, optimizer)
    return State(parts).capture()


def check_resume(tmp_path, *how):
    straight = train(tmp_path / "straight", 6, *how)
    train(tmp_path / "stopped", 3, *how)
    resumed = train(tmp_path / "stopped", 6, *how)
    assert resumed.tree == straight.tree
    torch.testing.assert_close(dict(resumed.tensors), dict(straight.tensors), rtol=0, atol=0)


@pytest.mark.parametrize("kind", [Packed, SavesLess, LateBuffers, Extra])
def test_a_model_with_unusual_state_resumes_exactly(tmp_path, kind):
    check_resume(tmp_path, kind)


@pytest.mark.parametrize("optimizer", [MasterWeights, torch.optim.NAdam, torch.optim.ASGD])
def test_an_optimizers_state_keeps_its_types(tmp_path, optimizer):
    check_resume(tmp_path, Halved, optimizer)


def test_a_parameter_that_was_thawed_and_given_a_group_stays_so(tmp_path):
    def frozen_bias():
        (model := Plain()).bias.requires_grad_(False)
        return model

    def thaw(step, model, optimizer):
        if step == 2:
            optimizer.add_param_group({"params": [model.bias.requires_grad_()], "lr": 0.5})

    check_resume(tmp_path, frozen_bias, torch.optim.AdamW, thaw)


def test_a_heal_undoes_a_freeze_that_the_source_has_not_made():
    source, behind = State({"model": Plain()}), State({"model": Plain()})
    behind.model.bias.requires_grad_(False)
    behind.restore(source.capture())
    assert behind.model.bias.requires_grad
    assert behind.capture().fingerprint() == source.capture().fingerprint()


def test_state_that_cannot_come_back_is_named():
    other = Packed()
    other.bits = 8
    for saved, message in [
        (other, r"saves weight\.bits but does not load it"),
        (SavesLess(), "it lacks bias"),
        (nn.Linear(4, 5), "size mismatch for weight"),
    ]:
        with pytest.raises(rdzv.RdzvError, match=message):
            State({"model": Packed()}).restore(State({"model": saved}).capture())


def test_exported_weights_load_into_a_model_that_saves_more_than_it_loads():
    trained, model = Packed(), Packed()
    load_weights(model, trained.state_dict(), "it")
    assert torch.equal(model.weight, trained.weight)
    trained.scale += 1
    with pytest.raises(rdzv.RdzvError, match=r"does not load weight\.scale"):
        load_weights(model, trained.state_dict(), "it")
    with pytest.raises(rdzv.RdzvError, match="lack bias"):
        load_weights(Plain(), {"weight": trained.weight}, "it")
    load_weights(Plain(), {"weight": trained.weight}, "it", reloaded=["bias"])


def with_a_large_buffer():
    model = Plain()
    model.register_buffer("table", torch.randn(1000, 5000))
    return model, BufferBackup(model, State({"model": model}).first_buffer_shapes)


def test_a_large_buffer_that_is_only_read_is_not_copied():
    model, backup = with_a_large_buffer()
    with torch.profiler.profile(profile_memory=True) as profile:
        for _ in range(2):
            backup.remember()
            model(model.table[:2, :4] @ model.table[torch.tensor([1, 2, 3, 5]), :4]).sum().backward()
            State({"model": model}).capture()
            assert not backup.maybe_changed()
            backup.roll_back()
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < model.table.nbytes / 10


@pytest.mark.parametrize(
    "write",
    [
        lambda model, _: model.table.add_(1),
        lambda model, _: model.table.data[5].zero_(),
        lambda model, _: model.table.numpy().fill(1),
        lambda model, _: setattr(model, "table", model.table.flip(0)),
        lambda model, _: setattr(model, "table", model.table.t()),
        lambda _, earlier_view: earlier_view.fill(1) if isinstance(earlier_view, np.ndarray) else earlier_view.fill_(1),
    ],
    ids=["in place", "data", "numpy", "replaced", "turned", "earlier view"],
)
@pytest.mark.parametrize("view", [lambda table: table[3], torch.Tensor.numpy], ids=["torch", "numpy"])
def test_any_write_to_a_large_buffer_is_undone(write, view):
    model, backup = with_a_large_buffer()
    before, earlier_view = model.table.clone(), view(model.table)
    backup.remember()
    write(model, earlier_view)
    assert not torch.equal(model.table, before)
    assert list(backup.maybe_changed()) == ["table"]
    backup.roll_back()
    assert torch.equal(model.table, before)


@pytest.mark.parametrize("first_size", [0, 10**6])
def test_a_buffer_that_was_not_huge_at_first_may_grow_in_place(first_size):
    model = Plain()
    model.register_buffer("grows", torch.zeros(first_size))
    backup = BufferBackup(model, State({"model": model}).first_buffer_shapes)
    for size in (5 * 10**6, 6 * 10**6):
        backup.remember()
        model.grows.resize_(size).fill_(size)
    backup.roll_back()
    assert torch.equal(model.grows, torch.full([5 * 10**6], 5e6))


def test_where_torch_cannot_grow_a_large_buffer_in_place_the_error_says_what_to_do(capsys):
    model, backup = with_a_large_buffer()
    backup.remember()
    try:
        model.table.resize_(2000, 5000).fill_(1)
    except RuntimeError as error:
        explain(type(error), error, None)
        assert "assign it a new tensor" in capsys.readouterr().err
    else:  # a torch without that fault
        backup.roll_back()
        assert model.table.shape == (1000, 5000)
