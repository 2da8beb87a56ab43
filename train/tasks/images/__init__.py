"""`task=images`: fine-tuning a pretrained classifier on a folder of pictures for each class."""
