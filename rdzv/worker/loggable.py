"""Telling from a value's type and shape what TensorBoard is to show."""

import math
import sys
from numbers import Real
from typing import Any, SupportsFloat

import numpy as np
import torch

from rdzv.formats.audio import encode_audio
from rdzv.formats.histograms import encode_histogram
from rdzv.formats.images import encode_figure, encode_image
from rdzv.formats.metrics import Value

LONGEST_TEXT = 200_000


def as_value(value: Any) -> Value:
    if type(value) in (float, int):  # as at every step; the check for a protocol below is slow
        return float(value)
    if isinstance(value, str):
        return value[:LONGEST_TEXT].encode(errors="replace").decode()
    if isinstance(value, SupportsFloat) and math.prod(getattr(value, "shape", ())) == 1:
        return float(value.item() if hasattr(value, "item") else value)
    if _is_a(value, "PIL.Image", "Image"):
        return encode_image(value)
    if _is_a(figure := getattr(value, "figure", value), "matplotlib.figure", "Figure"):  # seaborn gives its axes
        return encode_figure(figure)
    if isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], Real) and _as_array(value[0]).ndim:
        return encode_audio(_as_array(value[0]), float(value[1]))
    array = _as_array(value)
    if array.dtype.kind not in "biuf":
        raise ValueError(
            f"It is a {type(value).__name__} that holds no real numbers. Give a number, a text, an image, a figure, "
            "numbers in one dimension for a histogram, or (samples, rate) for audio"
        )
    return encode_histogram(array) if array.ndim == 1 else encode_image(array)


def _is_a(value: object, module: str, name: str) -> bool:
    """Without importing the library: if it is not loaded, nothing is of its types."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _as_array(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        is_narrow = value.is_floating_point() and value.itemsize < 4  # numpy has no bfloat16
        return (value.float() if is_narrow else value).numpy(force=True)
    if isinstance(value, list | tuple):
        return np.asarray([_as_array(each) if isinstance(each, torch.Tensor) else each for each in value])
    return np.asarray(value)
