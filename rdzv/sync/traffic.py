"""What a mode asks of the links, from which a step's time can be forecast before any is taken."""

from typing import NamedTuple


class Traffic(NamedTuple):
    """For one step. What travels only now and then is spread over the steps between."""

    summed_bytes: float = 0  # in an all-reduce that the step waits for
    overlaps_backward: bool = False  # whether that starts during the last backward pass
    round_trips: float = 1  # that the step waits for
    background_bytes: float = 0  # from each worker to each other one, while training goes on
