"""Tries torch: two workers, here as threads, sum a tensor of this machine's device over Gloo.

The installer and the doctor run this in a process of its own, as a broken torch can hang or crash.
"""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import rdzv
from rdzv.addresses import LOOPBACK


def main() -> None:
    try:
        import torch
    except OSError as error:
        fix = "\nIt needs Microsoft's C++ runtime: winget install Microsoft.VCRedist.2015+.x64"
        raise rdzv.RdzvError(f"torch does not load: {error}{fix if sys.platform == 'win32' else ''}") from error
    from rdzv.group.gloo import GlooGroup, require_gloo

    require_gloo()
    device = rdzv.pick_device()

    def work(rank: int) -> float:
        tensor = torch.full([1], rank + 1.0, device=device)
        group = GlooGroup(torch.distributed.FileStore(path, 2), rank, ["a", "b"], LOOPBACK, lambda _: None)
        group.start_sum(tensor)
        group.wait()
        return tensor.item()

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, ThreadPoolExecutor() as pool:
        path = str(Path(folder, "store"))
        sums = list(pool.map(work, range(2)))
    if sums != [3, 3]:
        raise rdzv.RdzvError(f"Gloo made {sums} of 1 + 2 on {device}.")
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()
    rdzv.say(f"torch {torch.__version__} works on the {name}, and Gloo starts.")


if __name__ == "__main__":
    rdzv.explain_errors()
    if find_spec("torch"):  # an Intel Mac has none, and only coordinates
        main()
