"""Randomness that belongs to the run: drawn from the seed and a place in the run, never from a rank."""

import hashlib
import random

import numpy as np
import torch


def derive(*place: int | str) -> int:
    """Stored runs depend on this function, and on the labels that its callers pass."""
    return int.from_bytes(hashlib.blake2b(repr(place).encode(), digest_size=4).digest())


def reseed(*place: int | str, device: torch.device | None = None) -> None:
    """Seed `torch`, `random` and `numpy.random` from `place`, such as `(seed, "update", step)`. Also seed `device`."""
    seed = derive(*place)
    seed_host(seed)
    if device is not None and device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def seed_host(seed: int) -> None:
    # torch.manual_seed visits every kind of device, which is too slow to do for each sample.
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
