"""Fitting the loaders to the model: how many samples fit at once, and whether a single one will do."""

from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_map_only

import rdzv
from train.hardware.memory import memory_limit
from train.parallel.strategy import Strategy
from train.preparation.run_setup import RunSetup
from train.preparation.trial import Trial
from train.targets import require

COPIES_BESIDE_GRADIENTS = 4  # of the trained weights: Adam's two moments, the sum's buffers, and one to spare


def fit_loaders(setup: RunSetup, strategy: Strategy) -> None:
    trial, trainer = Trial(strategy.whole_model, setup), setup.config.trainer

    def refuses(samples: int) -> bool:
        batch = setup.loader.any_batch(samples)
        return trial.refuses(tree_map_only(Tensor, Tensor.cpu, batch) if strategy.is_sharded else batch)

    if _may_refuse_a_lone_sample(setup, strategy):
        setup.loader.pairs_lone_samples = refuses(1) and not refuses(2)
    if not strategy.is_sharded:
        for loader in setup.loaders:
            loader.is_finite = trial.is_finite
    if trainer.micro_batch == "auto":
        size = _largest_micro_batch(setup, strategy, trial)
        rdzv.say(f"trainer.micro_batch=auto: micro-batches of up to {size} samples fit here.")
        for loader in setup.loaders:
            loader.micro_batch = size
    elif setup.loader.pairs_lone_samples:
        size = min(trainer.micro_batch, trainer.global_batch)
        require(size > 1, "trainer.micro_batch", size, "this model refuses a single sample, as BatchNorm does")


def _may_refuse_a_lone_sample(setup: RunSetup, strategy: Strategy) -> bool:
    """Finding out takes a forward pass. For a sharded model, that is on the CPU."""
    if any(isinstance(module, _BatchNorm) for module in strategy.whole_model.modules()):
        return True
    ends_with_one = setup.epoch_samples is None or setup.epoch_samples % setup.config.trainer.global_batch == 1
    return ends_with_one and not strategy.is_sharded


def _largest_micro_batch(setup: RunSetup, strategy: Strategy, trial: Trial) -> int:
    """Doubles the size until it fails, and then bisects. What an update will need is set aside meanwhile."""
    hardware, most = setup.hardware, setup.config.trainer.global_batch
    trained = sum(each.nbytes for each in strategy.whole_model.parameters() if each.requires_grad)
    fitting = 2 if setup.loader.pairs_lone_samples else 1  # if that fails too, the first step says so
    failing = most + 1
    with hardware.uncompiled(), memory_limit(hardware.device, COPIES_BESIDE_GRADIENTS * trained):
        while failing - fitting > 1:
            size = min(2 * fitting, most) if failing > most else (fitting + failing) // 2
            if trial.fits(setup.loader.any_batch(size), is_training=True):
                fitting = size
            else:
                failing = size
    return fitting
