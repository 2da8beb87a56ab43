"""An optimizer's state by parameter name, and loading it exactly. torch numbers the parameters, and casts."""

import inspect
from collections.abc import Mapping
from itertools import islice
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from rdzv.base.errors import RdzvError

KERNEL_CHOICES = ("fused", "foreach", "capturable")  # an optimizer's options that belong to the machine
OF_NO_PARAMETER = "rdzv.other_state"  # such as a step count that an optimizer keeps in `self.state["k"]`
# What schedule-free and rate-free optimizers keep in a group, among its options, although it is state.
LEARNT_BY_A_GROUP = {"k", "step", "weight_sum", "lr_max", "d", "d_max", "d_numerator", "numerator_weighted"}
SPARSE_GRADIENTS = "sparse_gradients"  # the option by which a group asks for them

Names = Mapping[nn.Parameter, str]


def capture_optimizer(optimizer: Optimizer, names: Names) -> dict[str, Any]:
    """Names also hold when the model is laid out another way."""
    content = optimizer.state_dict()
    if not _is_standard(content):
        return content
    ordered, states = _names_in(optimizer, names), content["state"]
    other = {key: state for key, state in states.items() if not isinstance(key, int)}
    # A step count for a parameter that another worker holds would be stale, and might win when the parts are joined.
    elsewhere = {name for parameter, name in names.items() if parameter.is_meta}
    held = [number for number in sorted(states.keys() - other.keys()) if ordered[number] not in elsewhere]
    return content | {
        "state": {ordered[number]: states[number] for number in held},
        "param_groups": [
            {key: value for key, value in group.items() if key not in KERNEL_CHOICES}
            | {"params": [ordered[number] for number in group["params"]]}
            for group in content["param_groups"]
        ],
        **({OF_NO_PARAMETER: other} if other else {}),
    }


def load_optimizer(optimizer: Optimizer, saved: dict[str, Any], names: Names) -> None:
    if not _is_standard(saved):
        optimizer.load_state_dict(saved)
        return
    parameters = {name: parameter for parameter, name in names.items()}
    for group in saved["param_groups"][len(optimizer.param_groups) :]:  # those that the run has added since its start
        if set(group["params"]) <= parameters.keys() - set(_names_in(optimizer, names)):
            optimizer.add_param_group({"params": [parameters[name] for name in group["params"]]})
    optimizer.load_state_dict(_by_number(saved, optimizer, _names_in(optimizer, names)))
    for name, state in saved["state"].items():
        loaded = optimizer.state.get(parameters[name])
        for key in state.keys() & loaded.keys() - {"step"} if isinstance(loaded, dict) else ():
            loaded[key] = _laid_out_like(parameters[name], _uncast(loaded[key], state[key]))  # type: ignore[index]


def continue_optimizer(optimizer: Optimizer, saved: dict[str, Any], names: Names) -> None:
    """Load the state of those parameters that both have. The groups and their options stay the optimizer's own."""
    own = capture_optimizer(optimizer, names)
    if not (_is_standard(own) and _is_standard(saved)):
        raise RdzvError("This optimizer's state_dict does not tell its state from its options. Take only the weights.")
    types = {name: parameter.dtype for parameter, name in names.items()}
    learnt = LEARNT_BY_A_GROUP - inspect.signature(type(optimizer)).parameters.keys()  # Adafactor's d is an option
    earlier_groups = {name: group for group in saved["param_groups"] for name in group["params"]}
    for group in own["param_groups"]:
        for name in group["params"]:
            if state := saved["state"].get(name):
                own["state"][name] = {key: _in_precision(value, types[name]) for key, value in state.items()}
            earlier = earlier_groups.get(name, {})
            group |= {key: earlier[key] for key in sorted(learnt) if key in earlier}
    load_optimizer(optimizer, own | {OF_NO_PARAMETER: saved.get(OF_NO_PARAMETER, {})}, names)


def sparse_parameters(optimizer: Optimizer) -> list[nn.Parameter]:
    """SGD and Adagrad take sparse gradients too, but a dense one gives them the same result."""
    all_are = isinstance(optimizer, torch.optim.SparseAdam)
    groups = [group for group in optimizer.param_groups if group.get(SPARSE_GRADIENTS, all_are)]
    return [parameter for group in groups for parameter in group["params"]]


def _in_precision(value: Any, dtype: torch.dtype) -> Any:
    """For a run in fp64 that continues one in fp32, or the other way round."""
    is_other = torch.is_tensor(value) and value.dim() and {value.dtype, dtype} == {torch.float32, torch.float64}
    return value.to(dtype) if is_other else value


def _is_standard(content: Mapping[str, Any]) -> bool:
    """A wrapper, such as Lookahead, may nest the state of the optimizer that it wraps."""
    return {"state", "param_groups"} <= content.keys()


def _names_in(optimizer: Optimizer, names: Names) -> list[str]:
    try:
        return [names[parameter] for group in optimizer.param_groups for parameter in group["params"]]
    except KeyError:
        raise RdzvError(
            "The optimizer has a parameter that is in no module of the Replica's state. Add its module."
        ) from None


def _by_number(saved: Mapping[str, Any], optimizer: Optimizer, ordered: list[str]) -> dict[str, Any]:
    groups, own_groups = saved["param_groups"], optimizer.param_groups
    # A group that was made from a set of parameters has another order in each process.
    places = iter(range(len(ordered)))
    numbered = [list(islice(places, len(group["params"]))) for group in own_groups]
    if [sorted(group["params"]) for group in groups] != [sorted(ordered[n] for n in each) for each in numbered]:
        raise RdzvError(
            "The optimizer's parameters, or their groups, differ from those in the checkpoint. "
            "Undo that change, or start a new run under another name."
        )
    numbers = {name: number for number, name in enumerate(ordered)}
    return {key: value for key, value in saved.items() if key != OF_NO_PARAMETER} | {
        "state": {numbers[name]: state for name, state in saved["state"].items()} | saved.get(OF_NO_PARAMETER, {}),
        "param_groups": [
            group | {key: own_group[key] for key in KERNEL_CHOICES if key in own_group} | {"params": own_numbers}
            for group, own_group, own_numbers in zip(groups, own_groups, numbered, strict=True)
        ],
    }


def _uncast(loaded: Any, saved: Any) -> Any:
    """Loading gives each tensor its parameter's type, and garbles strings. Only its choice of device is kept."""
    match loaded, saved:
        case torch.Tensor(), torch.Tensor() if loaded.dtype != saved.dtype:
            return saved.to(loaded.device)
        case dict(), dict() if loaded.keys() == saved.keys():
            return {key: _uncast(loaded[key], value) for key, value in saved.items()}
        case list() | tuple(), list() | tuple() if len(loaded) == len(saved):
            return type(saved)(map(_uncast, loaded, saved))
        case str(), str():
            return saved
    return loaded


def _laid_out_like(parameter: nn.Parameter, value: Any) -> Any:
    """Tensors are stored contiguous, but a fused kernel walks a channels-last parameter and its state side by side."""
    is_alike = torch.is_tensor(value) and value.layout == torch.strided and value.shape == parameter.shape
    if is_alike and value.stride() != parameter.stride():
        return torch.empty_like(parameter, dtype=value.dtype, device=value.device).copy_(value)
    return value
