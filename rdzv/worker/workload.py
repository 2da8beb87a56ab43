"""What standby knows of one replica: how fast it computes, what it would send, and how far it has come."""

from collections import deque
from statistics import fmean
from typing import NamedTuple

from rdzv.formats.manifest import MODEL
from rdzv.sync import modes
from rdzv.sync.settings import ModeName, Sync
from rdzv.sync.speed.balance import Pace
from rdzv.sync.speed.reporter import SETTLING_SECONDS, SETTLING_STEPS
from rdzv.sync.traffic import Traffic
from rdzv.worker.checkpoints.state import State
from rdzv.worker.progress import RunProgress
from rdzv.worker.settings import Settings

SHORTEST_WINDOW_SECONDS, LONGEST_WINDOW_SECONDS = 2, 10
FEWEST_STEPS, MOST_STEPS = 3, 1000  # in that window
ADVISED_MODES: tuple[ModeName, ...] = ("half", "stream")


class Timing(NamedTuple):
    batch_seconds: float = 0  # of all micro-batches of a step; 0: not timed yet
    pieces: int = 1
    update_seconds: float = 0
    step_seconds: float | None = None  # in the present group, once that has lasted


class Workload:
    """The training thread tells it, and any thread may read it."""

    def __init__(self, state: State, mode: modes.Mode, progress: RunProgress, settings: Settings) -> None:
        self._state = state
        self._mode = mode
        self._progress = progress
        self._settings = settings
        self._recent: deque[Timing] = deque(maxlen=MOST_STEPS)
        self._settling: list[float] = []
        self._latest = Timing()
        self._last_dry_seconds = 0.0
        self.state_bytes = 0  # that a heal would send
        self.checkpoint_step = 0  # of the newest checkpoint that this worker could load
        self.shares_the_batch = True  # else each worker adds samples of its own, and leaving one out changes the result

    @property
    def step(self) -> int:
        return max(self._progress.position.step, self.checkpoint_step)

    @property
    def steps(self) -> int:
        return self._settings.steps

    @property
    def timing(self) -> Timing:
        """Over the last few seconds, without the slowest step, which a save may have held up."""
        window: list[Timing] = []
        seconds = 0.0
        for each in reversed(self._recent.copy()):
            if seconds > LONGEST_WINDOW_SECONDS and len(window) >= FEWEST_STEPS:
                break
            window.append(each)
            seconds += each.step_seconds or 0
        if len(window) < FEWEST_STEPS or (seconds < SHORTEST_WINDOW_SECONDS and len(window) < MOST_STEPS):
            return self._latest._replace(step_seconds=None)
        window.remove(max(window, key=lambda each: each.step_seconds or 0))
        batch, pieces, update, step = zip(*window, strict=True)
        return Timing(fmean(batch), max(pieces), fmean(update), fmean(step))

    def traffic(self, step: int) -> Traffic:
        return self._mode.traffic(step)

    def traffic_of_other_modes(self) -> dict[str, Traffic]:
        """Another mode starts another run, so this is for the middle of one."""
        others = [name for name in ADVISED_MODES if name != self._settings.sync.mode]
        return {name: modes.traffic_of(self._state.names, Sync(mode=name), self.steps // 2) for name in others}

    def stepped(self, pace: Pace, pieces: int, seconds: float) -> None:
        if not (pieces or self._latest.batch_seconds):
            self.shares_the_batch = False  # or it has no micro-batches that could be timed
        is_from_first_step = pace.wants_trial and not pace.per_step  # which starts loaders and compiles
        if is_from_first_step or not (pace.per_piece and pieces):
            return
        timing = Timing(pace.per_piece * pieces, pieces, pace.per_step, seconds)
        if len(self._settling) >= SETTLING_STEPS or sum(self._settling) >= SETTLING_SECONDS:
            self._recent.append(timing)
            return
        self._settling.append(seconds)
        self._latest = timing
        if len(self._settling) == 1:
            self._weigh_state()

    def ran_dry(self, batch_seconds: float, pieces: int) -> None:
        """The slower of the last two counts, or one lucky timing would let a spare replace its equal."""
        self.shares_the_batch = pieces > 0
        slower, self._last_dry_seconds = max(batch_seconds, self._last_dry_seconds), batch_seconds
        self._latest = self._latest._replace(batch_seconds=slower, pieces=max(1, pieces))
        self._weigh_state()

    def left_group(self) -> None:
        self._latest = self.timing
        self._recent.clear()
        self._settling.clear()

    def _weigh_state(self) -> None:
        others = (each for path, each in self._state.capture().tensors.items() if not path.startswith(f"{MODEL}/"))
        self.state_bytes = sum(each.numel() * each.itemsize for each in (*self._state.trainable(), *others))
