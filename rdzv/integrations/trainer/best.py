"""The weights for `load_best_model_at_end`. They are part of the state, as the PC that saved them may be gone."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from rdzv.integrations.trainer.adapters import is_peft
from rdzv.integrations.trainer.evaluation import replaced


class BestWeights:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._step: int | None = None
        self._weights: dict[str, torch.Tensor] = {}

    def __bool__(self) -> bool:
        return self._step is not None

    @contextmanager
    def noting_saves(self) -> Iterator[None]:
        """As in Trainer, only a step that is saved can be the best."""
        trainer, handler = self._trainer, self._trainer.callback_handler
        on_save = handler.on_save

        def note_and_call(*given: Any, **named: Any) -> Any:
            if trainer.args.load_best_model_at_end and trainer.state.best_global_step == trainer.state.global_step:
                self.load_state_dict({"step": trainer.state.global_step, "weights": self._copy_weights()})
            return on_save(*given, **named)

        with replaced(handler, "on_save", note_and_call):
            yield

    def put_in_place(self) -> None:
        """A PC that joined later gets the folder too, which `best_model_checkpoint` names."""
        trainer = self._trainer
        trainer.model.load_state_dict(self._weights, strict=False)
        if trainer.args.should_save and not os.path.isdir(folder := trainer.state.best_model_checkpoint):
            with replaced(trainer.args, "push_to_hub", False):
                trainer.save_model(folder)

    def state_dict(self) -> dict[str, Any]:
        return {"step": self._step, "weights": self._weights}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._step, self._weights = state["step"], {key: each.cpu() for key, each in state["weights"].items()}
        if self._step is not None:
            name = f"{PREFIX_CHECKPOINT_DIR}-{int(self._step)}"
            self._trainer.state.best_model_checkpoint = os.path.join(self._trainer.args.output_dir, name)

    def _copy_weights(self) -> dict[str, torch.Tensor]:
        self._weights, model = {}, self._trainer.model  # freed first
        weights = model.state_dict()
        if is_peft(model):
            trained = {name for name, each in model.named_parameters() if each.requires_grad}
            weights = {key: weights[key] for key in weights.keys() & {*trained, *dict(model.named_buffers())}}
        return {key: weights[key].to("cpu", copy=True) for key in sorted(weights) if torch.is_tensor(weights[key])}
