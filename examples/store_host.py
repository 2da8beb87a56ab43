"""The Mac's half of the way without etcd. It hosts a store, and is never in the group. Ctrl-C stops it.

python examples/store_host.py

In a notebook, the cell is just `store = rdzv.host_store()`.
"""

import sys
import time
from contextlib import suppress

import rdzv

rdzv.explain_errors()
store = rdzv.host_store(*map(int, sys.argv[1:]))  # on port 12355, or the one given
with suppress(KeyboardInterrupt):
    while True:
        time.sleep(1)
