"""What keeps a node from joining and leaving again and again: it remembers by how much the forecast was wrong."""

from math import inf

from rdzv.base.timeouts import timeouts
from rdzv.sync.speed.forecast import Forecast
from rdzv.sync.traffic import Traffic

MUCH_FASTER = 3  # a link that has gained so much is another link; Wi-Fi wanders by less


class Excess:
    """The seconds that a step took, in the last group that this node trained in, beyond what the model gives it."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._group: set[str] = set()
        self._measured = 0.0
        self._traffic = Traffic()
        self._link = inf  # bytes a second
        self._left_at: float | None = None
        self._times_left = 0

    def while_training(self, forecast: Forecast) -> None:
        self._left_at = None
        if forecast.measured_seconds:
            self._group = {node.id for node in forecast.training}
            self._measured, self._traffic = forecast.measured_seconds, forecast.traffic
            self.seconds = max(0, self._measured - forecast.modelled_seconds(forecast.training))

    def while_spare(self, forecast: Forecast, now: float) -> None:
        if not self._group:
            return
        if self._left_at is None:
            self._left_at, self._times_left = now, self._times_left + 1
        nodes = [node for node in forecast.nodes if node.id in self._group]
        is_forgotten = now - self._left_at > timeouts.standby_memory * 2 ** (self._times_left - 1)
        link = forecast.link_among(nodes).bytes_per_second if len(nodes) == len(self._group) else None
        if is_forgotten or forecast.traffic != self._traffic:
            self.seconds, self._group = 0.0, set()
        # The model counts as it is once all have been timed anew, apart. Whatever changes after that is real.
        elif link and now - self._left_at < timeouts.standby_settling:
            self.seconds, self._link = max(0, self._measured - forecast.modelled_seconds(nodes)), link
        elif link and link > MUCH_FASTER * self._link:
            self.seconds, self._group = 0.0, set()
