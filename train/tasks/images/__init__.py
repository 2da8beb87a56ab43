"""`task=images`: fine-tuning a pretrained classifier on a folder of pictures for each class."""

from train.tasks.images.task import Images

__all__ = ["Images"]
