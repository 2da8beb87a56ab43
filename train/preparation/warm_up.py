"""What is slow only the first time is done before joining, so that the other nodes need not wait for it."""

from torch import nn

from train.hardware.memory import halve_micro_batch
from train.preparation.run_setup import RunSetup
from train.preparation.trial import Trial


def warm_up(model: nn.Module, setup: RunSetup) -> None:
    """Run one pass of each kind."""
    if setup.hardware.device.type == "cpu" and not setup.hardware.compiles:
        return
    trial = Trial(model, setup)
    for loader, dataset in zip(setup.loaders, setup.datasets, strict=True):
        is_training = loader is setup.loader
        samples = setup.config.trainer.global_batch if is_training else len(dataset)
        while not trial.fits(loader.any_batch(), is_training) and halve_micro_batch(loader, samples):
            pass
