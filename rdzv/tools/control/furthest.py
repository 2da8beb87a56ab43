"""How far a run has got, which may be further than its newest checkpoint."""

from contextlib import suppress

from rdzv.base.errors import RdzvError
from rdzv.base.paths import SERVE_ACCESS, RunFolder
from rdzv.client.access import Access
from rdzv.client.hub import Hub
from rdzv.formats.event_file import EventFile


def furthest_step(folder: RunFolder) -> int:
    """By its curves, and by this folder's hub, which hears of steps even while its disk takes no curves."""
    steps = [0]
    with suppress(OSError):
        steps.append(EventFile(folder.tensorboard).last_step())
    with suppress(OSError, ValueError, RdzvError):  # no coordinator is running in this folder
        access = Access.model_validate_json((folder.root / SERVE_ACCESS).read_bytes())
        steps += [run.reached for run in Hub(access, access.endpoints[0]).runs() if run.name == folder.name]
    return max(steps)
