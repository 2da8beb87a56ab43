"""Tries torch: two workers, here as threads, sum a tensor of this machine's device over Gloo.

The installer and the doctor run this in a process of its own, as a broken torch can hang or crash.
"""

import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from rdzv.base.addresses import LOOPBACK
from rdzv.base.console import say
from rdzv.base.errors import RdzvError
from rdzv.base.failures import explain_errors
from rdzv.base.threads import in_background

NO_TORCH_FOR_INTEL_MACS = "torch has no build for an Intel Mac's Python, so this machine can only coordinate."


def main() -> None:
    try:
        import torch
    except OSError as error:
        fix = "\nIt needs Microsoft's C++ runtime: winget install Microsoft.VCRedist.2015+.x64"
        raise RdzvError(f"torch does not load: {error}{fix if sys.platform == 'win32' else ''}") from error
    from rdzv.base.devices import pick_device
    from rdzv.group.gloo import GlooGroup, require_gloo

    require_gloo()
    device = pick_device()

    def work(rank: int, device: torch.device) -> float:
        tensor = torch.full([1], rank + 1.0, device=device)
        group = GlooGroup(torch.distributed.FileStore(path, 2), rank, ["a", "b"], LOOPBACK, lambda _: None)
        group.start_sum(tensor)
        group.wait()
        return tensor.item()

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = str(Path(folder, "store"))
        # Only one is on the device, since MPS aborts the process if two threads use it at once.
        other = in_background(lambda: work(1, torch.device("cpu")), "rdzv-trial")
        sums = [work(0, device), other.result()]
    if sums != [3, 3]:
        raise RdzvError(f"Gloo made {sums} of 1 + 2 on {device}.")
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()
    say(f"torch {torch.__version__} works on the {name}, and Gloo starts.")


if __name__ == "__main__":
    explain_errors()
    if find_spec("torch"):
        main()
    else:
        say(NO_TORCH_FOR_INTEL_MACS)
