"""Passes whose result does not count. Each leaves the model as it was."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from train.hardware.memory import is_out_of_memory
from train.optimizers.updater import gradient_norm
from train.preparation.run_setup import RunSetup


class Trial:
    def __init__(self, model: nn.Module, setup: RunSetup) -> None:
        self._model = model
        self._task = setup.task
        self._hardware = setup.hardware

    def fits(self, batch: Any, is_training: bool) -> bool:
        """In the device's memory."""
        try:
            with self._undone(), torch.set_grad_enabled(is_training):
                with self._hardware.autocast():
                    loss, _ = self._task.loss(self._model.train(is_training), batch)
                if is_training and loss.requires_grad:
                    loss.backward()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            return False
        return True

    def refuses(self, batch: Any) -> bool:
        """Whether the task's loss fails on it in training, for another reason than memory."""
        try:
            with self._undone(), torch.no_grad(), self._hardware.uncompiled(), self._hardware.autocast():
                self._task.loss(self._model.train(), batch)
        except Exception as error:
            return not is_out_of_memory(error)
        return False

    def is_finite(self, batch: Any) -> bool:
        """In training, the loss and its gradient. In an evaluation, an infinite loss passes too."""
        # In fp16, a good sample may overflow on this machine alone.
        precision = nullcontext() if self._hardware.precision == "fp16" else self._hardware.autocast()
        try:
            with self._undone(), self._hardware.uncompiled(), torch.set_grad_enabled(self._model.training):
                with precision:
                    loss, _ = self._task.loss(self._model, batch)
                if not self._model.training:
                    return not loss.isnan()
                if loss.requires_grad:
                    loss.backward()
                return bool(loss.isfinite() and gradient_norm(self._model.parameters()).isfinite())
        except Exception:  # that shows nothing about NaN, which is what the user has to hear of
            return True

    @contextmanager
    def _undone(self) -> Iterator[None]:
        model = self._model
        buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
        model.zero_grad()
        try:
            yield
        finally:
            model.zero_grad()
            with torch.no_grad():
                for name, before in buffers.items():
                    if (now := model.get_buffer(name)).shape == before.shape:  # else it is a cache that has grown
                        now.copy_(before)
