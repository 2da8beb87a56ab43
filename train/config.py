"""The settings as types, checked once. conf/config.yaml says what each one means, and how to add one."""

from typing import Annotated, Any, Literal, Self

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    PrivateAttr,
    ValidationError,
)

import rdzv
from train.identity.added_keys import pop_added_keys

Count = Annotated[int, Field(gt=0)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Precision = Literal["auto", "bf16", "fp16", "fp32", "fp64"]
Name = Annotated[str, BeforeValidator(lambda value: str(value) if isinstance(value, int) else value)]
Target = dict[str, Any]  # `_target_` and its arguments

# For a YAML file: ${if:CONDITION,THEN,ELSE}
OmegaConf.register_new_resolver("if", lambda condition, then, otherwise: then if condition else otherwise, replace=True)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)


def _count_or_auto(value: Any) -> Any:
    if value != "auto" and not (type(value) is int and value > 0):
        raise ValueError("it must be a whole number above 0, or auto")
    return value


def _off_if_false(value: Any) -> Any:
    """YAML reads a bare `off` as false."""
    return "off" if value is False else value


def _of_validation(metric: str) -> str:
    if metric.startswith("train/"):
        raise ValueError("only a validation metric, such as val/loss, can be monitored")
    return f"val/{metric.removeprefix('val/')}"


class TrainerConfig(Section):
    steps: Count | None
    epochs: Positive
    global_batch: Count
    micro_batch: Annotated[int | Literal["auto"], PlainValidator(_count_or_auto)]
    clip_norm: Positive | None
    eval_every: Count | None
    device: str
    precision: Precision
    monitor: Annotated[str, AfterValidator(_of_validation)] = "val/loss"
    monitor_mode: Literal["min", "max"] = "min"
    patience: Count | None = None
    ema: Annotated[float, Field(gt=0, lt=1)] | None = None
    skip_bad_samples: Annotated[int, Field(ge=0)] = 0
    init_from: Name | None = None
    continue_from: Name | None = None
    standby: Annotated[Literal["auto", "off"], BeforeValidator(_off_if_false)] = "auto"
    tf32: bool = True
    compile: bool = False
    loader_workers: Annotated[int, Field(ge=0)] | None


class CheckpointConfig(Section):
    every_seconds: Annotated[float, Field(ge=0)]
    keep: Count


class SyncConfig(Section):
    """`rdzv.Sync` checks the values, and has the defaults of what a mode's YAML leaves out."""

    mode: str
    bucket_mb: float | None = None
    warmup_steps: int | None = None
    rank: int | None = None
    every: int | None = None
    outer_lr: float | None = None
    outer_momentum: float | None = None
    early_steps: int | None = None
    delay: int | None = None
    bits: int | None = None


class ParallelConfig(Section):
    mode: Literal["data", "fsdp", "pipeline", "tensor"]
    memory_gb: Positive | None = None


class RunConfig(Section):
    """What every entry point has."""

    model_config = ConfigDict(extra="allow")  # users add keys of their own, to refer to from a task

    seed: int
    run: Name | None
    output_dir: Name

    _unchanged_added_keys: set[str] = PrivateAttr(default_factory=set)

    @classmethod
    def check(cls, composed: DictConfig) -> Self:
        try:
            values: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
            unchanged_added_keys = pop_added_keys(values)
            for key in values.keys() - cls.model_fields.keys():
                if f"${{{key}" not in OmegaConf.to_yaml(composed):
                    raise rdzv.RdzvError(f"{key} has no effect, as no setting refers to it. --help lists the settings.")
            chosen = HydraConfig.get().runtime.choices.get("task") if HydraConfig.initialized() else None
            named = {"task_name": str(chosen or "task").rpartition("/")[2]} if "task" in values else {}
            config = cls.model_validate(_with_local_copies(values) | named)
        except MissingMandatoryValue as error:
            raise rdzv.RdzvError(f"{error.full_key} must be given: add {error.full_key}=... to the command.") from error
        except OmegaConfBaseException as error:
            raise rdzv.RdzvError(f"{error.full_key}: {str(error).splitlines()[0]}") from error
        except ValidationError as error:
            problems = [
                f"{'.'.join(map(str, each['loc']))}={each['input']}: {each['msg'].removeprefix('Value error, ')}."
                for each in error.errors()
            ]
            raise rdzv.RdzvError("\n".join(problems)) from error
        config._unchanged_added_keys = unchanged_added_keys
        return config

    def without_added_keys(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Leaves out each dotted key that has its value under `_added_`, so that earlier runs keep their names."""
        left_out = tuple(f"{key}." for key in self._unchanged_added_keys)
        return {key: value for key, value in settings.items() if not f"{key}.".startswith(left_out)}


class Config(RunConfig):
    task_name: str
    task: Target
    optimizer: Target
    schedule: Target
    sync: SyncConfig
    parallel: ParallelConfig
    trainer: TrainerConfig
    checkpoint: CheckpointConfig


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """The leaves of nested dicts, under dotted keys."""
    leaves = {}
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            leaves.update(flatten(value, f"{prefix}{key}."))
        else:
            leaves[f"{prefix}{key}"] = value
    return leaves


def _with_local_copies(value: Any) -> Any:
    """`shared:NAME` stands for something on the coordinator, and `shared:NAME/PART` for a part of it."""
    if isinstance(value, dict):
        return {key: _with_local_copies(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_local_copies, value))
    if isinstance(value, str) and value.startswith("shared:"):
        name, _, part = value.removeprefix("shared:").partition("/")
        return str(rdzv.fetch_shared(name) / part)
    return value
