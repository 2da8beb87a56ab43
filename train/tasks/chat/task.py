"""`task=chat`. conf/task/chat.yaml says what each setting means."""

from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

import rdzv
from train.hardware.devices import Hardware
from train.targets import require, require_count
from train.tasks.chat.answering import context_length, sample_answers
from train.tasks.chat.attention import lacks_flash_attention, repeat_grouped_heads
from train.tasks.chat.conversations import read_conversations
from train.tasks.chat.loss import AnswerLoss
from train.tasks.chat.model import Tuning, add_lora, load_config, load_model, load_template
from train.tasks.chat.precision import compute_in
from train.tasks.chat.samples import Batch, Samples, collate, hold_out, tokenize
from train.tasks.pretrained import find_pretrained, require_installed


class Chat:
    def __init__(
        self,
        model: str,
        path: str,
        validation_path: str | None,
        max_length: int,
        lora_rank: int | None,
        lora_alpha: int,
        quantize: Literal["4bit"] | None,
        gradient_checkpointing: bool,
        sample_tokens: int,
    ) -> None:
        require_count("task.max_length", max_length, least=2)
        require_count("task.lora_alpha", lora_alpha)
        require_count("task.sample_tokens", sample_tokens, least=0)
        is_rank = lora_rank is None or (type(lora_rank) is int and lora_rank > 0)
        require(is_rank, "task.lora_rank", lora_rank, "it must be 1 or more, or null to train every weight")
        require(quantize in (None, "4bit"), "task.quantize", quantize, "choose 4bit or null")
        require(bool(lora_rank or not quantize), "task.quantize", quantize, "it needs LoRA, so give a task.lora_rank")
        is_switch = isinstance(gradient_checkpointing, bool)
        require(is_switch, "task.gradient_checkpointing", gradient_checkpointing, "choose true or false")
        require_installed("transformers", "peft", "duckdb")

        # Before the model, so that a mistake in the data shows without a download.
        rows = read_conversations(Path(str(path)).expanduser())
        if validation_path is None:
            training, validation = hold_out(rows)
        else:
            training, validation = rows, read_conversations(Path(str(validation_path)).expanduser())

        self.base = find_pretrained(model)
        max_length = min(max_length, context_length(load_config(self.base)))
        self.template = load_template(self.base)
        if self.template.is_plain and any(row.messages for row in rows):
            rdzv.say(f"{model} has no chat template, so it learns a plain one: `User: ...` and `Assistant: ...`.")
        self.training = tokenize(training, self.template, max_length, "Training")
        require(len(self.training) > 0, "task.max_length", max_length, "every answer starts after that, so raise it")
        self.validation = tokenize(validation, self.template, max_length, "Validation")

        self.tuning = Tuning(lora_rank=lora_rank, lora_alpha=lora_alpha, quantize=quantize)
        self.gradient_checkpointing = gradient_checkpointing
        self.sample_tokens = sample_tokens
        self.hardware = Hardware(torch.device("cpu"), "fp32", loader_workers=0)

    def use_hardware(self, hardware: Hardware) -> None:
        self.hardware = hardware
        if lacks_flash_attention(hardware):
            repeat_grouped_heads()

    def build_model(self) -> nn.Module:
        dtype = None if self.tuning.lora_rank else torch.float32
        model = load_model(self.base, self.tuning, self.hardware.device, dtype)
        if self.gradient_checkpointing and model.supports_gradient_checkpointing:
            model.activation_checkpointing_enable({"use_reentrant": False})
            model.disable_input_require_grads()  # only the reentrant kind needs them
        if self.tuning.lora_rank:
            model = add_lora(model, self.tuning)
        compute_in(self.hardware.precision, model)
        with self.hardware.autocast():
            self.answer_loss = AnswerLoss(model)
        return model  # type: ignore[no-any-return]

    def build_data(self) -> tuple[Samples, Samples | None]:
        return self.training, self.validation or None

    def loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        loss, accuracy = self.answer_loss(model, batch)
        return loss, {"token_accuracy": accuracy}

    collate = staticmethod(collate)

    @staticmethod
    def batch_weight(batch: Batch) -> int:
        return len(batch.targets)

    def sample_lengths(self, dataset: Samples) -> list[int]:
        return dataset.lengths

    def parameter_groups(self, model: nn.Module) -> list[nn.Parameter]:
        return [each for each in model.parameters() if each.requires_grad]

    def data_fingerprint(self) -> str:
        return f"{self.training.fingerprint()}, {self.validation.fingerprint()}"

    def fixed_settings(self) -> dict[str, str]:
        return self.base.fixed_settings()

    def local_settings(self) -> list[str]:
        return ["gradient_checkpointing", "sample_tokens"]

    def reloaded_weights(self, model: nn.Module) -> list[str]:
        if not self.tuning.lora_rank:
            return []
        trained = {name for name, each in model.named_parameters() if each.requires_grad}
        return [name for name in model.state_dict() if name not in trained]

    def weights_metadata(self) -> dict[str, str]:
        return {"task": "chat", "tuning": self.tuning.model_dump_json(), **self.base.metadata()}

    def report(self, model: Any) -> dict[str, str]:
        if not self.sample_tokens:
            return {}
        with self.hardware.autocast():
            return {"samples": sample_answers(model, self.template, self.validation, self.sample_tokens)}
