"""A chat with a run's model, for train/generate.py."""

from safetensors.torch import load_file

import rdzv
from train.hardware.devices import Hardware, best_precision
from train.preparation.trained import Trained
from train.tasks.chat.answering import answer
from train.tasks.chat.conversations import Message
from train.tasks.chat.model import load_template
from train.tasks.chat.precision import compute_in
from train.tasks.chat.stored import load_trained, read_tuning
from train.tasks.chat.template import TemplateRefusal
from train.tasks.pretrained import Pretrained, require_installed


class Talk:
    """It remembers the earlier turns."""

    def __init__(self, trained: Trained, base: Pretrained, system: str | None) -> None:
        require_installed("peft")
        device = rdzv.pick_device()
        self._hardware = Hardware(device, best_precision(device), loader_workers=0)
        self._template = load_template(base)
        self._model = load_trained(base, read_tuning(trained.metadata), load_file(trained.path), device)
        compute_in(self._hardware.precision, self._model)
        self._messages: list[Message] = [{"role": "system", "content": system}] if system else []

    def reply(self, text: str, most_tokens: int, temperature: float) -> str:
        self._messages.append({"role": "user", "content": text.encode(errors="replace").decode()})
        try:
            prompt = self._template.prompt(self._messages)
        except TemplateRefusal as refusal:
            raise rdzv.RdzvError(f"The model's chat template refuses this chat: {refusal}.") from refusal
        tokens = self._template.tokenizer(prompt, add_special_tokens=False).input_ids
        with self._hardware.autocast():
            (written,) = answer(self._model, self._template, [tokens], most_tokens, temperature)
        self._messages.append({"role": "assistant", "content": written})
        return written
