"""What is slow only the first time is done before joining, so that the other nodes need not wait for it."""

from train.hardware.memory import halve_micro_batch
from train.parallel.strategy import Strategy
from train.preparation.fitting import fit_loaders
from train.preparation.run_setup import RunSetup
from train.preparation.trial import Trial


def warm_up(setup: RunSetup, strategy: Strategy) -> None:
    """Get the loaders going and, on a GPU or when compiling, run one pass of each kind."""
    fit_loaders(setup, strategy)
    for loader in setup.loaders:
        loader.start()
    if strategy.is_sharded or (setup.hardware.device.type == "cpu" and not setup.hardware.compiles):
        return
    trial = Trial(strategy.whole_model, setup)
    for loader, dataset in zip(setup.loaders, setup.datasets, strict=True):
        is_training = loader is setup.loader
        samples = setup.config.trainer.global_batch if is_training else len(dataset)
        while not trial.fits(loader.any_batch(), is_training) and halve_micro_batch(loader, samples):
            pass
