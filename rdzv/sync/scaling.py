"""Loss scaling for fp16. Each worker has its own scale and undoes it before the sum, so GPUs may be mixed."""

FIRST_SCALE = 2.0**10
SMALLEST_SCALE = 2.0**-24
STEPS_BEFORE_GROWTH = 1000


class LossScale:
    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._good_steps = 0
        self.value = FIRST_SCALE if enabled else 1.0

    @property
    def can_shrink(self) -> bool:
        return self._enabled and self.value > SMALLEST_SCALE

    def overflowed(self) -> None:
        """The step is then run again, not skipped, so an overflow costs no samples."""
        if self.can_shrink:
            self.value, self._good_steps = self.value / 2, 0

    def succeeded(self) -> None:
        self._good_steps += 1
        if self._enabled and self._good_steps % STEPS_BEFORE_GROWTH == 0:
            self.value *= 2
