"""Keys that were added to a YAML file after runs had begun with it. conf/config.yaml says how to list one."""

from typing import Any

import rdzv

ADDED = "_added_"


def pop_added_keys(section: dict[str, Any], prefix: str = "") -> set[str]:
    """Removes each `_added_`, at any depth. Gives the dotted keys that have the value listed for them."""
    listed = section.pop(ADDED, {})
    if not isinstance(listed, dict):
        raise rdzv.RdzvError(f"{prefix}{ADDED} must give each key its earlier value, as in {ADDED}: {{depth: 2}}")
    if unknown := [key for key in listed if key not in section]:
        raise rdzv.RdzvError(f"{prefix}{ADDED} lists {unknown[0]}, but there is no setting {prefix}{unknown[0]}.")
    unchanged = set()
    for key, value in section.items():
        if isinstance(value, dict):
            unchanged |= pop_added_keys(value, f"{prefix}{key}.")
        if key in listed and value == listed[key]:
            unchanged.add(f"{prefix}{key}")
    return unchanged
