"""Fine-tuning a pretrained language model on conversations. docs/fine-tuning.md has the guide."""

from train.tasks.chat.task import Chat

__all__ = ["Chat"]
