"""train/main.py, printing the time and the peak memory after each update."""

import runpy

from bench.loops.chat_meter import meter_updates

meter_updates()
runpy.run_module("train.main", run_name="__main__")
