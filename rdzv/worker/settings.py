"""What a script tells its Replica."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from rdzv.base.errors import RdzvError
from rdzv.sync.settings import Sync


@dataclass(frozen=True)
class SweepJob:
    """One of several runs that every node goes through in the same order."""

    sweep: str
    """The same for all of its jobs, and on all nodes."""

    number: int
    label: str
    """What sets this job apart. It is added to the run's name."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    steps: int
    """The run's length. A resume may change it."""

    name: str = "run"
    """Without `--rdzv_id` or `run`, the run is called this plus a hash of `fixed`."""

    run: str | None = None
    """The run's name when torchrun has no `--rdzv_id`."""

    fixed: Mapping[str, object] = field(default_factory=dict)
    """What shapes the result. A node or a checkpoint that differs in any of it is refused.

    To add a key later and still resume earlier runs, leave it out while it has the value that they trained with.
    """

    adjustable: Mapping[str, object] = field(default_factory=dict)
    """What all nodes must agree on, but a resume may change."""

    code: Sequence[object] = ()
    """Objects from installed packages whose code all nodes must share. The script's own modules always count."""

    evaluate_every: int | None = None
    """Yield an evaluation after every so many steps, and after the last one."""

    monitor: str = "loss"
    """The metric of the evaluations that chooses the best checkpoint."""

    monitor_mode: Literal["min", "max"] = "min"

    patience: int | None = None
    """End the run after so many evaluations in a row without a better `monitor`."""

    micro_batch: int | Literal["auto"] | None = None
    """This worker's. If the workers differ in it, or one has "auto", a `Loader` shares out ranges of samples."""

    skip_bad_samples: int = 0
    """So many unreadable or NaN samples may be left out by the run's loaders."""

    loss_scaling: bool = False
    """Set this on a worker that computes in fp16."""

    sync: Sync = field(default_factory=Sync)
    """How the workers combine their work."""

    standby: Literal["auto", "off"] = "auto"
    """With "auto", a Replica's nodes that would slow the run down wait as spares. "off" on any node uses them all."""

    sweep: SweepJob | None = None

    reloaded_weights: Collection[str] = ()
    """Keys of the model's `state_dict` that the script loads by itself at every start, such as a pretrained base's.

    A checkpoint leaves each of them out for as long as it is what the script loaded.
    """

    weights_metadata: Mapping[str, str] = field(default_factory=dict)
    """Stored as the metadata of the weights' safetensors file: what it takes to use them, such as class names."""

    continue_from: str | None = None
    """Another run. Before step 1, the state's modules and optimizers load from its newest checkpoint.

    The optimizers keep their own rates and options. Put the name into `fixed` too.
    """

    same_to_continue: Collection[str] = ()
    """The keys of `fixed` that say what kind of state the optimizer has. That other run must not differ in them."""

    directory: str | Path = "outputs"
    checkpoint_every_seconds: float = 60
    checkpoint_keep: int = 3

    def __post_init__(self) -> None:
        for name in ("steps", "evaluate_every", "patience", "checkpoint_keep"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise RdzvError(f"Settings.{name} is {value}, but must be at least 1.")
        if self.monitor_mode not in ("min", "max"):
            raise RdzvError(f'Settings.monitor_mode is {self.monitor_mode!r}, but must be "min" or "max".')
        if self.standby not in ("auto", "off"):
            raise RdzvError(f'Settings.standby is {self.standby!r}, but must be "auto" or "off".')
        for key, value in self.weights_metadata.items():
            if not (isinstance(key, str) and isinstance(value, str)):
                raise RdzvError(f"weights_metadata holds only texts, but has {key!r}: {value!r}. Use json.dumps.")
