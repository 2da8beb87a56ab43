"""The training loop.

It is written as if for one process. `rdzv.Replica` says which micro-batches are this worker's, sums the
gradients, and hands out a step again if a fault interrupted it.
"""

import time

import torch
from omegaconf import OmegaConf

import rdzv
from train.config import Config
from train.optimizers import Updater
from train.preparation import Preparation
from train.progress import Progress, describe
from train.warm_up import warm_up
from train.weights import load_weights, read_weights


class Trainer(Preparation):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        torch.manual_seed(config.seed)  # the first weights are those that a plain script would get
        self.model = self.hardware.place(self.task.build_model())
        first_weights = None
        if source := config.trainer.init_from:
            weights, first_weights = read_weights(source, config.output_dir)
            load_weights(self.model, weights, source)
        self.updater = Updater(config, self.model, self.task.parameter_groups(self.model), self.steps)
        self.settings = self.settings_for(first_weights)

    def run(self) -> None:
        state: dict[str, rdzv.Stateful] = {"model": self.model, "optimizer": self.updater.optimizer}
        self.config_is_logged = False
        warm_up(self.model, self.task, self.loaders, self.hardware)
        with rdzv.Replica(state, self.settings) as replica, Progress(self.steps) as progress:
            size = sum(parameter.numel() for parameter in self.model.parameters())
            rdzv.say(f"Run {replica.run}: {self.steps} steps, {size:,} parameters, on {self.hardware}.")
            for step in replica.steps():
                if step.is_evaluation:
                    self.evaluate(replica, step)
                else:
                    self.learn(replica, step, progress)
            if replica.validation:
                rdzv.say(f"Result: {describe(replica.validation)}")

    def learn(self, replica: rdzv.Replica, step: rdzv.Step, progress: Progress) -> None:
        started = time.perf_counter()
        self.model.train()
        for batch, weight, is_last in self.loader.micro_batches(step):  # this worker's share
            with self.hardware.autocast():
                loss, metrics = self.task.loss(self.model, batch)
            step.backward(loss, weight, metrics, last=is_last)
        if not step.commit():
            return

        rdzv.reseed(self.config.seed, "update", step.number, device=self.hardware.device)  # some optimizers draw
        replica.log("train/lr", self.updater.update(step.number))
        progress.advance(step, self.order.samples_in(step.number), time.perf_counter() - started, replica)
        replica.log("train/samples_per_second", progress.samples_per_second)
        if not self.config_is_logged:
            replica.log("config", OmegaConf.to_yaml(self.config.model_dump()))
            self.config_is_logged = True

    @torch.no_grad()
    def evaluate(self, replica: rdzv.Replica, step: rdzv.Step) -> None:
        self.model.eval()
        for batch, weight, _ in self.validation_loader.micro_batches(step):
            with self.hardware.autocast():
                loss, metrics = self.task.loss(self.model, batch)
            step.measure({**metrics, "loss": loss}, weight)
        if not step.commit():
            return

        rdzv.say(f"step {step.number}/{self.steps}  {describe(step.metrics)}")
        rdzv.reseed(self.config.seed, "report", device=self.hardware.device)
        with self.hardware.uncompiled():  # generating text, for one, brings a new shape at every call
            for tag, value in self.task.report(self.model).items():
                replica.log(tag, value)
