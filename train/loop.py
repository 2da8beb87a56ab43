"""The training loop.

It is written as if for one process. The strategy, which `parallel` chooses, says which micro-batches and which part
of the model are this worker's. rdzv sums the gradients, and hands out a step again if a fault interrupted it.
"""

import time

import torch
from torch import nn

import rdzv
from train.config import Config
from train.evaluation.summary import Record, Summary
from train.parallel.modes import strategy_type
from train.parallel.strategy import LocalModel, MicroBatches
from train.preparation.run_setup import RunSetup
from train.preparation.training_mode import TrainingMode
from train.preparation.warm_up import warm_up
from train.reporting.reporter import Reporter
from train.reporting.untrained import UntrainedWatch


class Trainer:
    def __init__(self, config: Config) -> None:
        make_strategy = strategy_type(config)
        self.config = config
        self.setup = RunSetup(config)
        self.task = self.setup.task
        self.hardware = self.setup.hardware
        self.strategy = make_strategy(self.setup)
        self.summary = Summary(self.task, self.hardware.device)
        self.untrained = UntrainedWatch(self.setup)
        self.training_mode = TrainingMode()

    def run(self) -> None:
        steps = self.setup.steps
        size = sum(parameter.numel() for parameter in self.strategy.whole_model.parameters())
        worker = self.strategy.make_worker()  # first, so that it sees the model as it was built
        warm_up(self.setup, self.strategy)
        with worker, Reporter(worker, self.config, steps) as reporter:
            self.reporter = reporter
            reporter.run_started(f"{steps} steps, {size:,} parameters, on {self.hardware}.")
            self.strategy.work(self.train)
            reporter.run_ended()

    def train(self, local: LocalModel) -> None:
        """Called once. With a sharded model, it is called again after each regroup."""
        self.reporter.loop_started()
        for step in local.steps():
            if step.is_evaluation:
                with local.updater.evaluation_weights():
                    self.evaluate(local, step)
            else:
                local.updater.prepare(step.number)
                self.learn(local, step)

    def learn(self, local: LocalModel, step: rdzv.Step) -> None:
        started, model, loader = time.perf_counter(), local.model, self.setup.loader
        self.training_mode.ensure(model)
        if local.run_pipeline:
            local.run_pipeline(step, loader, step.measure)
        else:
            with self.strategy.repeating_if_out_of_memory(step, loader):
                for batch, weight, is_last in self.strategy.micro_batches(model, step, loader):
                    with self.hardware.autocast():
                        loss, metrics = self.task.loss(model, batch)
                    self.strategy.backward(step, loss, weight, metrics, last=is_last)
        if not step.commit():
            return

        self.untrained.check(step, model)
        if local.updater.may_draw:
            rdzv.reseed(self.config.seed, "update", step.number, device=self.hardware.device)
        self.reporter.log_all(local.updater.update(step.number))
        self.reporter.step_done(step, loader.samples_in(step), time.perf_counter() - started)

    @torch.no_grad()
    def evaluate(self, local: LocalModel, step: rdzv.Step) -> None:
        model, loader = local.model, self.setup.validation_loader
        assert loader  # a run without validation data has no evaluations
        model.eval()
        with self.summary.recording(step.measure) as record:
            if local.run_pipeline:
                local.run_pipeline(step, loader, record)
            else:
                with self.strategy.repeating_if_out_of_memory(step, loader):
                    self.measure(model, self.strategy.micro_batches(model, step, loader), record)
        if not step.commit(self.summary.compute):
            return

        local.updater.evaluated(step.metrics)
        self.reporter.evaluation_done(step)
        self.reporter.log_all(self.summary.reports)
        if not self.strategy.is_sharded:
            rdzv.reseed(self.config.seed, "report", device=self.hardware.device)
            with self.hardware.uncompiled():  # generating text, for one, brings a new shape at every call
                self.reporter.log_report(self.task.report, model)

    @torch.no_grad()
    def measure(self, model: nn.Module, micro_batches: MicroBatches, record: Record) -> None:
        """Gives `record` the metrics and the weight of each micro-batch. train/evaluate.py calls this too."""
        for batch, weight, _ in micro_batches:
            with self.hardware.autocast():
                loss, metrics = self.task.loss(model, batch)
            record({**metrics, "loss": loss}, weight)
