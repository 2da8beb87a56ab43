"""One update of the weights: the schedule, the clipping, the optimizer's step and the moving average."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn

import rdzv
from train.optimizers.building import build_optimizer, can_fuse, take_step
from train.optimizers.evaluation_weights import choose_evaluation_weights
from train.optimizers.groups import Thawing, parameter_groups, require_known_options
from train.optimizers.scheduling import Schedule
from train.preparation.run_setup import RunSetup

NEVER_DRAW = {
    "torch.optim.Adam",
    "torch.optim.AdamW",
    "torch.optim.SGD",
    "train.schedules.Constant",
    "train.schedules.Cosine",
}


class Updater:
    def __init__(self, setup: RunSetup, model: nn.Module) -> None:
        config = setup.config
        kernel = {"fused": True} if can_fuse(config.optimizer, model) else {}
        groups = parameter_groups(setup.task.parameter_groups(model), model, config.optimizer)
        self.optimizer = build_optimizer(config.optimizer | kernel, groups, model)
        require_known_options(self.optimizer, config.optimizer)
        self._thawing = Thawing(self.optimizer)
        if self._thawing.last_step > setup.steps:
            rdzv.say(f"Warning: thaw_at={self._thawing.last_step} lies beyond the run's {setup.steps} steps.")
        self.schedule = Schedule(setup, self.optimizer)
        self._evaluation_weights = choose_evaluation_weights(config, model, self.optimizer)
        self._rate_tags = _rate_tags(self.optimizer)
        self._clip_norm = config.trainer.clip_norm
        self.may_draw = not {config.optimizer["_target_"], config.schedule["_target_"]} <= NEVER_DRAW
        """Whether an update may use random numbers, as some optimizers do."""

    @property
    def state(self) -> dict[str, rdzv.Stateful]:
        state: dict[str, rdzv.Stateful] = {"optimizer": self.optimizer}
        if self.schedule.scheduler:
            state["schedule"] = self.schedule
        if self._evaluation_weights:
            state["rdzv.evaluation_weights"] = self._evaluation_weights
        return state

    def prepare(self, step: int) -> None:
        """Before the passes of `step`. It comes again if the step does."""
        self._thawing.prepare(step)

    def evaluation_weights(self) -> AbstractContextManager[None]:
        return self._evaluation_weights.in_model() if self._evaluation_weights else nullcontext()

    def evaluated(self, metrics: Mapping[str, float]) -> None:
        """After an evaluation's commit."""
        self.schedule.evaluated(metrics)

    def update(self, step: int) -> dict[str, float]:
        """Apply the gradients of `step`. Returns what to log."""
        read_norm = self.clip(self._clip_norm)
        averaging = self._evaluation_weights.updating() if self._evaluation_weights else nullcontext()
        with self.schedule.rates_of(step) as rates, averaging:
            take_step(self.optimizer)
        return {"train/lr": rates[0], **dict(zip(self._rate_tags, rates, strict=False)), "train/grad_norm": read_norm()}

    def clip(self, max_norm: float | None) -> Callable[[], float]:
        """The function gives the gradients' norm from before."""
        parameters = [each for group in self.optimizer.param_groups for each in group["params"]]
        norm = gradient_norm(parameters)
        read_norm = _start_reading(norm)
        if max_norm is not None and not _is_known_to_be_below(norm, max_norm):
            torch.nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
        return read_norm


def gradient_norm(parameters: Iterable[Tensor]) -> Tensor:
    gradients = [gradient for each in parameters if (gradient := each.grad) is not None]
    gradients = [each.coalesce().values() if each.is_sparse else each for each in gradients]
    if len({(each.dtype, each.device) for each in gradients}) != 1:
        return nn.utils.get_total_norm(gradients)
    norm: Tensor = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))  # the same, with less sorting
    return norm


def _is_known_to_be_below(norm: Tensor, max_norm: float) -> bool:
    """Clipping would then multiply by 1. The margin covers its rounding. A GPU is not asked, as that would wait."""
    return norm.is_cpu and norm.item() + 1e-6 < 0.98 * max_norm


def _start_reading(number: Tensor) -> Callable[[], float]:
    """A plain read would wait for all that is queued until then, and so leave the GPU with nothing to do."""
    if not number.is_cuda:
        return number.item
    on_host, copied = number.to("cpu", non_blocking=True), torch.cuda.Event()
    copied.record(torch.cuda.current_stream(number.device))

    def read() -> float:
        copied.synchronize()
        return on_host.item()

    return read


def _rate_tags(optimizer: torch.optim.Optimizer) -> list[str]:
    """None for a single group, whose rate is `train/lr`."""
    names = [str(group.get("name", number)) for number, group in enumerate(optimizer.param_groups)]
    uses = Counter(names)
    tags = [f"train/lr/{name}" if uses[name] == 1 else f"train/lr/{name}/{number}" for number, name in enumerate(names)]
    return tags if len(tags) > 1 else []
