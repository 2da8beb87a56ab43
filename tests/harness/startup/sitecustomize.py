"""The tests start hundreds of Pythons, and each spends a quarter of its start and exit in collecting no garbage."""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
