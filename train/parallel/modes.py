"""The strategy for each value of `parallel`."""

from train.config import Config
from train.parallel.data_parallel import DataParallel
from train.parallel.strategy import Strategy
from train.targets import require


def strategy_type(config: Config) -> type[Strategy]:
    """Refuses settings that cannot work together, before any data is loaded."""
    mode, earlier_run = config.parallel.mode, config.trainer.continue_from
    if earlier_run:
        key = "trainer.continue_from"
        require(
            not config.trainer.init_from, key, earlier_run, "it brings its own weights. Leave trainer.init_from out"
        )
        is_run = not earlier_run.endswith(".safetensors")
        require(is_run, key, earlier_run, "a file has no optimizer state. Name the run, or use trainer.init_from")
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
