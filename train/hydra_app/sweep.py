"""Which job of a Hydra `--multirun` this is."""

import re
import sys

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode

import rdzv

# Overrides that are the same on every machine, and so can tell one sweep from another.
_SHAPES_THE_RESULT = re.compile(r"\W*(task=|trees=|experiment=|seed=|optimizer\b|schedule\b|sync\b)")


def present_job() -> rdzv.SweepJob | None:
    if not HydraConfig.initialized() or (hydra := HydraConfig.get()).mode != RunMode.MULTIRUN:
        return None
    parse = OverridesParser.create().parse_override
    typed = [argument for argument in sys.argv[1:] if "=" in argument and not argument.startswith("-")]
    configured = [f"{key}={value}" for key, value in (hydra.sweeper.get("params") or {}).items()]
    swept = {
        each.key_or_group: str(each.input_line) for each in map(parse, configured + typed) if each.is_sweep_override()
    }
    label = ",".join(each.lstrip("+") for each in hydra.overrides.task if parse(each).key_or_group in swept)
    common = [each for each in typed if parse(each).key_or_group not in swept and _SHAPES_THE_RESULT.match(each)]
    return rdzv.SweepJob(" ".join([*swept.values(), *sorted(common)]), hydra.job.num, label) if swept else None
