"""Train gradient-boosted trees on a table, on this machine or under torchrun on several.

python train/trees.py data.path=sales.csv data.target=price
torchrun --rdzv_backend=etcd --rdzv_endpoint=MAC_IP:2379 --nnodes=1:8 train/trees.py trees=xgboost data.path=sales.csv data.target=price
"""  # noqa: E501

from omegaconf import DictConfig

import rdzv
from train.boosting.libraries import require_installed
from train.hydra_app import run_with_hydra


def main(composed: DictConfig) -> None:
    require_installed(str(composed.trees.library))  # before anything imports it
    from train.boosting.config import TreesConfig
    from train.boosting.loop import train_trees

    train_trees(TreesConfig.check(composed))


if __name__ == "__main__":
    rdzv.explain_errors()
    run_with_hydra(main, config_name="trees")
