"""Finding the samples that make a step's loss NaN."""

from collections.abc import Callable, Iterator

from rdzv.data.pieces import Piece

CONTROL_SAMPLES = 8  # if most of a batch's first samples give NaN, the model is at fault


class NanSearch:
    """Each sample is tried beside the same good one, so its verdict does not depend on its micro-batch or worker.

    Alone, a good sample could fail: BatchNorm refuses it, and the mean over a masked label is 0 / 0.
    """

    def __init__(self, batch: Piece, gives_nan: Callable[[Piece], bool], fits_two: bool) -> None:
        self._gives_nan = gives_nan
        self._fits_two = fits_two
        controls = batch.part(0, CONTROL_SAMPLES)
        self._good = next((each for each in controls.singles() if not gives_nan(self._pair(each, each))), None)
        self.has_diverged = len(list(self._culprits(controls))) > max(1, len(controls) // 2)

    def among(self, pieces: list[Piece]) -> list[int]:
        """The indices of the samples at fault."""
        if self.has_diverged:
            return []
        return [
            index for piece in pieces if len(piece) == 1 or self._gives_nan(piece) for index in self._culprits(piece)
        ]

    def _culprits(self, piece: Piece) -> Iterator[int]:
        return (each.indices[0] for each in piece.singles() if self._gives_nan(self._pair(each, self._good or each)))

    def _pair(self, sample: Piece, other: Piece) -> Piece:
        return sample.with_sample(other.indices[0], other.first) if self._fits_two else sample
