"""The tests start hundreds of Pythons, so what each does to no purpose at its start and exit is left out."""

import atexit
import gc
import os
import sys

import lean_torch

gc.set_threshold(1_000_000)  # there is no garbage to collect
atexit.register(gc.freeze)
if "RDZV_TEST_WHOLE_TORCH" not in os.environ:
    lean_torch.install()
if sys.platform == "win32" and "WINEPREFIX" in os.environ:
    import wine_imports

    wine_imports.install()
