"""Loss against wall time: real training of the text task over a 100 Mbit/s link, drawn to docs/loss.png."""

import tempfile
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from bench.quality import MODES, overrides_of
from tests.harness.lab import MAIN, ROOT, Lab

SMOOTHED_STEPS = 50


def _train(names: str, mode: str) -> tuple[list[float], list[float]]:
    """Each step's seconds since the first, and its loss."""
    with tempfile.TemporaryDirectory() as folder:
        lab = Lab(Path(folder), on_lan=True)
        try:
            lab.serve()
            for name in names:
                lab.machine(name).port.limit("100mbit")
            overrides = [*overrides_of("text"), f"sync={mode}"]
            for node in [lab.machine(name).torchrun(MAIN, *overrides, nnodes=len(names)) for name in names]:
                node.wait(seconds=900)
            events = EventAccumulator(str(lab.mac.run_folder() / "tensorboard")).Reload().Scalars("train/loss")
        finally:
            lab.close()
    return [each.wall_time - events[0].wall_time for each in events], [each.value for each in events]


def run() -> None:
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    systems = {"one node": ("a", "exact")} | {f"two, {mode}": ("ab", mode) for mode in MODES}
    for label, (names, mode) in systems.items():
        seconds, losses = _train(names, mode)
        smoothed = np.convolve(losses, np.ones(SMOOTHED_STEPS) / SMOOTHED_STEPS, mode="valid")
        style = "k--" if len(names) == 1 else "-"
        axes.plot(seconds[SMOOTHED_STEPS - 1 :], smoothed, style, label=f"{label}: {seconds[-1]:.0f} s")
        print(f"{label}: {len(losses)} steps in {seconds[-1]:.0f} s", flush=True)
    axes.set(xlabel="seconds", ylabel=f"training loss, mean of {SMOOTHED_STEPS} steps", xlim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(ROOT / "docs/loss.png", dpi=110)
