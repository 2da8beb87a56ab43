"""The strategy for each value of `parallel`."""

from train.config import Config
from train.parallel.data_parallel import DataParallel
from train.parallel.strategy import Strategy
from train.targets import require


def strategy_type(config: Config) -> type[Strategy]:
    """Refuses settings that cannot work together, before any data is loaded."""
    mode = config.parallel.mode
    if mode == "data":
        return DataParallel
    only_data = f"it works with parallel=data only, and not with parallel={mode}"
    require(config.sync.mode == "exact", "sync", config.sync.mode, only_data)
    require(not config.trainer.compile, "trainer.compile", "true", only_data)
    require(config.trainer.micro_batch != "auto", "trainer.micro_batch", "auto", only_data)
    require(not config.trainer.skip_bad_samples, "trainer.skip_bad_samples", config.trainer.skip_bad_samples, only_data)

    # Only now, since torch's FSDP, DTensor and pipelining take seconds to import.
    from train.parallel.fsdp import Fsdp
    from train.parallel.pipeline import Pipeline
    from train.parallel.tensor import TensorParallel

    sharded: dict[str, type[Strategy]] = {"fsdp": Fsdp, "pipeline": Pipeline, "tensor": TensorParallel}
    return sharded[mode]
