"""A small job for transformers' Trainer, in fp64 and with masked labels. Nothing draws random numbers in a step."""

import torch
import transformers
from torch import nn
from torch.nn.utils.rnn import pad_sequence

WORDS = 11
ARGUMENTS = {
    "per_device_train_batch_size": 3,
    "gradient_accumulation_steps": 4,
    "num_train_epochs": 3,  # of four steps, the last with two micro-batches, the second of which has one sample
    "learning_rate": 0.05,
    "warmup_steps": 2,
    "weight_decay": 0.01,
    "max_grad_norm": 0.5,
    "data_seed": 1,
    "logging_steps": 1,
    "save_strategy": "no",
    "disable_tqdm": True,
    "dataloader_pin_memory": False,
    "use_cpu": True,
}


class Forgetful(list):
    """In place of a process's finished runs, so that each call of `train` counts as a script's first."""

    def append(self, _):
        pass


class Bigrams(nn.Module):
    """transformers' own models compute their loss in fp32."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(WORDS, 6, dtype=torch.float64), nn.Linear(6, WORDS).double()
        generator = torch.Generator().manual_seed(0)
        for each in self.parameters():
            nn.init.normal_(each, std=0.3, generator=generator)

    def forward(self, input_ids, labels, **kwargs):
        logits = self.head(self.embedding(input_ids).tanh())
        total = nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
        return {"loss": total / kwargs.get("num_items_in_batch", labels.ne(-100).sum()), "logits": logits}


def sentences(count, seed, shift=1):
    generator, found = torch.Generator().manual_seed(seed), []
    for number in range(count):
        words = torch.randint(WORDS, [3 + number % 7], generator=generator)
        labels = (words + shift) % WORDS
        labels[: number % 3] = -100
        found.append({"input_ids": words, "labels": labels})
    return found


def collate(samples):
    return {
        key: pad_sequence([each[key] for each in samples], batch_first=True, padding_value=padding)
        for key, padding in (("input_ids", 0), ("labels", -100))
    }


def accuracy(results):
    return {"accuracy": (results.predictions.argmax(-1) == results.label_ids)[results.label_ids != -100].mean()}


class Witness(transformers.TrainerCallback):
    """Notes every event, and lets a test act on any."""

    def __init__(self, **actions):
        self.events, self._actions = [], actions

    def __getattribute__(self, name):
        if not name.startswith("on_") or name == "on_prediction_step":
            return super().__getattribute__(name)

        def hear(args, state, control, **_):
            self.events.append((name, state.global_step))
            if action := self._actions.get(name):
                action(state.global_step, control)

        return hear


def at(step, flag):
    """An action for a `Witness`."""
    return lambda done, control: setattr(control, flag, True) if done == step else None


def build(folder, *callbacks, kind=transformers.Trainer, data=None, validation=None, model=None, **changes):
    args = transformers.TrainingArguments(output_dir=str(folder / "out"), **ARGUMENTS | changes)
    data, validation = data or sentences(40, seed=1), validation or sentences(9, seed=2)
    trainer = kind(
        model or Bigrams(), args, collate, data, validation, compute_metrics=accuracy, callbacks=[*callbacks]
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def history(trainer):
    """Without the times."""
    timed = ("runtime", "per_second", "preparation_time")
    return [{key: each[key] for key in each if not key.endswith(timed)} for each in trainer.state.log_history]


def assert_same_weights(first, second, atol=1e-9):
    torch.testing.assert_close(first.model.state_dict(), second.model.state_dict(), rtol=0, atol=atol)
