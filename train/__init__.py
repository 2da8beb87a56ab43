"""The training side of the template. It knows models, and reaches other machines only through `rdzv`.

To train something of your own, read task.py and copy a task from tasks/.
To change what a step does, edit loop.py. To add a setting, edit config.py and conf/config.yaml.
"""

from train.identity.hash_seed import restart_with_one_hash_seed

restart_with_one_hash_seed()  # here, so that it comes before torch's slow import
