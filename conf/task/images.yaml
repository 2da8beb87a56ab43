# @package _global_
# Fine-tunes a pretrained classifier on folders of pictures. docs/fine-tuning.md has the guide.
task:
  _target_: train.tasks.images.Images
  model: facebook/dinov2-small  # a name on Hugging Face, NAME@REVISION, or a folder
  path: ???  # a folder with a folder of pictures for each class; or one with train/ and val/, each like that
  validation_fraction: 0.15  # of each class, held out when there is no val/; 0: no validation
  crop: 0.5  # train on a random part of each picture, with at least this share of its area; 1: on all of it
  flip: true  # mirror half of the training pictures; turn it off for letters, arrows and the like
  freeze_backbone: false  # true: train only the new head
  backbone_lr_factor: 0.005  # the pretrained layers learn at this share of optimizer.lr, which is the head's rate
  update_batch_norm: false  # true: BatchNorm uses each micro-batch's statistics, not the pretrained ones
  lr: ${optimizer.lr}  # change optimizer.lr, not this
  # A new key renames every run, unless it is also listed under `_added_`. See conf/config.yaml.

schedule:
  warmup_steps: 5

trainer:
  epochs: 5
  global_batch: 32
  micro_batch: 8
