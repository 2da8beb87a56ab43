"""A histogram in a report: the edges of its buckets, and their counts."""

from typing import Annotated, Any, Literal

import numpy as np
from pydantic import AfterValidator, FiniteFloat

BUCKETS = 60
_LARGEST = float(np.finfo(np.float32).max)  # TensorBoard reads the edges as 32-bit floats


def _require_buckets(histogram: "EncodedHistogram") -> "EncodedHistogram":
    edges, counts = histogram.get("histogram", ([], []))
    if not counts or len(edges) != len(counts) + 1:
        raise ValueError("not a histogram")
    return histogram


EncodedHistogram = Annotated[
    dict[Literal["histogram"], tuple[list[FiniteFloat], list[FiniteFloat]]], AfterValidator(_require_buckets)
]


def encode_histogram(values: Any) -> EncodedHistogram:
    """`values`: an array of numbers. NaN and infinite ones are left out."""
    finite = values[np.isfinite(values)].astype(np.float64).clip(-_LARGEST, _LARGEST)
    if not finite.size:
        raise ValueError("It has no finite number to make a histogram of")
    # Edges are given, since numpy refuses to find its own between values that are almost equal.
    counts, edges = np.histogram(finite, np.linspace(finite.min(), finite.max(), BUCKETS + 1))
    return {"histogram": (edges.tolist(), counts.astype(float).tolist())}
