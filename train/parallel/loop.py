"""The loop for `parallel=fsdp`, `pipeline` and `tensor`. `rdzv.Team` has it divide the model anew at each regroup."""

import time
from dataclasses import replace
from functools import partial

import torch
from omegaconf import OmegaConf
from torch.distributed.tensor.experimental import implicit_replication

import rdzv
from train.config import Config
from train.optimizers import Updater
from train.parallel.blueprint import Blueprint
from train.parallel.engine import DoesNotFit, Engine
from train.parallel.fsdp import Fsdp
from train.parallel.pipeline import Pipeline
from train.parallel.tensor import TensorParallel
from train.preparation import Preparation
from train.progress import Progress, describe
from train.targets import require

ENGINES: dict[str, type[Engine]] = {"fsdp": Fsdp, "pipeline": Pipeline, "tensor": TensorParallel}


class ShardedTrainer(Preparation):
    def __init__(self, config: Config) -> None:
        only_data = f"it works with parallel=data only, and not with parallel={config.parallel.mode}"
        require(config.sync.mode == "exact", "sync", config.sync.mode, only_data)
        require(not config.trainer.compile, "trainer.compile", "true", only_data)
        super().__init__(config)
        self.blueprint = Blueprint(config, self.task)
        self.engine = ENGINES[config.parallel.mode](self, self.blueprint)
        settings = self.settings_for(self.blueprint.first_weights)
        self.settings = replace(settings, adjustable={**settings.adjustable, **self.engine.must_match()})

    def run(self) -> None:
        for loader in self.loaders:
            loader.start()
        whole = self.blueprint.model
        with rdzv.Team(whole, self.settings, self.hardware.device) as team, Progress(self.steps) as progress:
            size = sum(parameter.numel() for parameter in whole.parameters())
            rdzv.say(f"Run {team.run}: {self.steps} steps, {size:,} parameters, on {self.hardware}.")
            team.work(partial(self.train, progress))
            if team.validation:
                rdzv.say(f"Result: {describe(team.validation)}")

    def train(self, progress: Progress, team: rdzv.Team) -> None:
        """For as long as the workers stay the same."""
        try:
            model, compute = self.engine.divide(team)
        except DoesNotFit as reason:
            team.wait_for_more(str(reason))
            return
        updater = Updater(self.config, model, self.task.parameter_groups(model), self.steps, clips=False)
        config_is_logged = False

        for step in team.steps({"model": model, "optimizer": updater.optimizer}, same_samples=self.engine.same_samples):
            started = time.perf_counter()
            model.train(not step.is_evaluation)
            with torch.set_grad_enabled(not step.is_evaluation):
                compute(step, self.validation_loader if step.is_evaluation else self.loader)
            if not step.commit():
                continue
            if step.is_evaluation:
                rdzv.say(f"step {step.number}/{self.steps}  {describe(step.metrics)}")
                continue

            if clip_norm := self.config.trainer.clip_norm:
                team.clip_gradients(clip_norm)
            rdzv.reseed(self.config.seed, "update", step.number, device=self.hardware.device)
            with implicit_replication():  # the optimizer takes divided and whole parameters together
                team.log("train/lr", updater.update(step.number))
            progress.advance(step, self.order.samples_in(step.number), time.perf_counter() - started, team)
            team.log("train/samples_per_second", progress.samples_per_second)
            if not config_is_logged:
                team.log("config", OmegaConf.to_yaml(self.config.model_dump()))
                config_is_logged = True
