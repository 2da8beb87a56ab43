"""What the loop asks of a task. docs/tasks.md has the guide."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

import rdzv
from train.hardware.devices import Hardware

NOT_MOVED = (
    "Only the model and the batch are moved to the device and its precision. Make a task's own tensors and modules a "
    "part of the model. A batch of your own class must be a dataclass, or have a method `to`."
)


class Task(Protocol):
    """A task needs no base class, and knows nothing about ranks."""

    def build_model(self) -> nn.Module: ...

    def build_data(self) -> tuple[Dataset[Any], Dataset[Any] | None]:
        """Training and validation. Each is a map-style dataset, or an iterable one."""

    def loss(self, model: Any, batch: Any) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss and any other metrics, each a mean over the batch."""


class Hooks:
    """The methods that a task may also have, and what happens when it has not.

    The first two go to the loader processes. They are static, so that they do not take the task along.
    """

    @staticmethod
    def collate(samples: list[Any]) -> Any:
        """Make a micro-batch of samples."""
        return default_collate(samples)

    @staticmethod
    def batch_weight(batch: Any) -> float | None:
        """What the loss is a mean over, such as tokens. None: the samples."""
        return None

    def sample_lengths(self, dataset: Any) -> Sequence[int] | None:
        """With these, samples of similar length share a micro-batch. Each step still trains on the same samples."""
        return None

    def use_hardware(self, hardware: Hardware) -> None:
        """Called before `build_model`, for a model that is too large to be built first and moved afterwards."""

    def parameter_groups(self, model: Any) -> Iterable[Any]:
        """What the optimizer is given."""
        return model.parameters()  # type: ignore[no-any-return]

    def data_fingerprint(self) -> str | None:
        """Equal on machines that have the same data. None: judge by some of the samples."""
        return None

    def fixed_settings(self) -> Mapping[str, str]:
        """What else shapes the result, such as the hash of a pretrained model. Nodes that differ in it are refused."""
        return {}

    def local_settings(self) -> Iterable[str]:
        """The task's keys that do not shape the result. They may differ between nodes, and change on a resume."""
        return ()

    def reloaded_weights(self, model: Any) -> Iterable[str]:
        """Keys of the state_dict that `build_model` loads again. Checkpoints leave them out while unchanged."""
        return ()

    def weights_metadata(self) -> Mapping[str, str]:
        """Texts to store with the weights, such as class names."""
        return {}

    def report(self, model: Any) -> Mapping[str, Any]:
        """Numbers, texts or images for TensorBoard, after each evaluation."""
        return {}

    def summarize(self, per_sample: Mapping[str, Tensor]) -> Mapping[str, Any]:
        """As `report`, from the whole validation set's rows of the metrics that `loss` gave as `rdzv.PerSample`."""
        return {}

    def validation_metrics(self) -> Mapping[str, Any]:
        """Metrics of torchmetrics, by name. Under the same name, `loss` gives a tuple of arguments for `update`."""
        return {}

    def pipeline_layers(self, model: Any) -> Iterable[nn.Module]:
        """For `parallel=pipeline`: modules that, one after the other, do what the model does."""
        return list(model) if type(model).forward is nn.Sequential.forward else []

    def tensor_plan(self, model: Any) -> Mapping[str, Any]:
        """For `parallel=tensor`: the plan for torch's `parallelize_module`."""
        return {}


class CheckedTask(Hooks):
    """A user's task with every hook filled in, and a clear message when it returns the wrong thing."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self._name = type(task).__name__
        for method in ("build_model", "build_data", "loss"):
            self._expect(callable(getattr(task, method, None)), f"needs a method {method}")
        for hook in vars(Hooks):
            if not hook.startswith("_") and callable(getattr(task, hook, None)):
                setattr(self, hook, getattr(task, hook))
        self.report = partial(_with_gradients_if_needed, self.report)  # type: ignore[method-assign]

    def build_model(self) -> nn.Module:
        model = self.task.build_model()
        self._expect(isinstance(model, nn.Module), "must return an nn.Module from build_model")
        self._expect(any(each.requires_grad for each in model.parameters()), "built a model with nothing to train")
        is_lazy = any(isinstance(each, nn.UninitializedParameter) for each in model.parameters())
        self._expect(not is_lazy, "built a model with lazy layers; run one batch through it in build_model")
        return model

    def build_data(self) -> tuple[Any, Any]:
        data: Any = self.task.build_data()
        is_pair = isinstance(data, tuple | list) and len(data) == 2
        self._expect(is_pair, "must return (training, validation) from build_data; validation may be None")
        for dataset in (data[0], *([] if data[1] is None else [data[1]])):
            is_usable = is_stream(dataset) or (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__"))
            self._expect(is_usable, "must return datasets from build_data, with __len__ and __getitem__, or __iter__")
            self._expect(not isinstance(dataset, DataLoader), "must return datasets from build_data, not DataLoaders")
            self._expect(is_stream(dataset) or len(dataset) > 0, "returned an empty dataset from build_data")
        return data[0], data[1]

    def loss(self, model: Any, batch: Any) -> tuple[Tensor, dict[str, Tensor]]:
        is_training = model.training
        try:
            result = _with_gradients_if_needed(self.task.loss, model, batch)
        except RuntimeError as error:
            if re.search("same device|same dtype|scalar type|Input type", str(error)):
                error.add_note(NOT_MOVED)
            raise
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        fits = is_pair and torch.is_tensor(result[0]) and isinstance(result[1], Mapping)
        self._expect(fits, "must return (loss, metrics) from loss; with no metrics, return loss, {}")
        loss, metrics = result
        if is_training:  # the arguments of `validation_metrics` count in evaluations only
            return loss, {name: value for name, value in metrics.items() if not isinstance(value, tuple | list)}
        return loss, metrics

    def _expect(self, condition: bool, problem: str) -> None:
        if not condition:
            raise rdzv.RdzvError(f"The task {self._name} {problem}.")


def is_stream(dataset: Any) -> bool:
    """Hugging Face's streaming datasets have a `__getitem__`, for columns."""
    is_indexable = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    return isinstance(dataset, IterableDataset) or (isinstance(dataset, Iterable) and not is_indexable)


def _with_gradients_if_needed(function: Callable[..., Any], *arguments: Any) -> Any:
    """An evaluation runs without gradients, but some tasks differentiate their model, as for forces or saliency."""
    try:
        return function(*arguments)
    except RuntimeError as error:
        if torch.is_grad_enabled() or not re.search("require[s ].?grad|used in the graph", str(error)):
            raise
    with torch.enable_grad():
        return function(*arguments)
