"""Showing a group's times, in TensorBoard and on the console."""

from collections.abc import Callable, Sequence

from rdzv.base.console import say
from rdzv.group.base import Group
from rdzv.sync.modes import Mode
from rdzv.sync.quantizing import BLOCK, quantized_bytes
from rdzv.sync.speed import advice
from rdzv.sync.speed.balance import Pace
from rdzv.sync.speed.links import measure_links, measure_round_trip
from rdzv.sync.speed.profile import Profile, Spent
from rdzv.sync.streaming import EARLY_ROUND_STEPS

SETTLING_STEPS, SETTLING_SECONDS = 4, 15  # whichever ends first; shares follow the speeds by then
POINT_SECONDS = 2
VERDICT_SECONDS, VERDICT_STEPS = 8, 3
REPORT_AGAIN_FACTOR = 1.25  # when the speed-up has changed by this much


class Reporter:
    """It reads no clock, only the times that the workers have exchanged. So all report the same at the same step."""

    def __init__(
        self, names: Sequence[str], nodes: Sequence[str], mode: Mode, log: Callable[[str, float], None]
    ) -> None:
        self._names = _numbered(names)
        self._nodes = nodes
        self._mode = mode
        self._log = log
        self._settling = _Window()
        self._point = _Window()
        self._verdict = _Window()
        self._was_warming_up = False
        self._reported_speedup: float | None = None
        self._to_report: Profile | None = None  # after this step
        self.speedup: float | None = None

    def add(self, step: int, spent: Sequence[Spent], paces: Sequence[Pace]) -> None:
        if len(self._settling.steps) < SETTLING_STEPS and self._settling.seconds < SETTLING_SECONDS:
            self._settling.add(spent)
            return
        if not sum(each.pieces for each in spent):
            return
        is_warming_up = self._mode.is_warming_up(step)
        if self._was_warming_up and not is_warming_up:
            self._verdict, self._reported_speedup, self._to_report = _Window(), None, None
        self._was_warming_up = is_warming_up

        self._point.add(spent)
        if self._point.seconds >= POINT_SECONDS:
            self._plot(Profile(self._names, self._nodes, paces, self._point.steps))
            self._point = _Window()
        if is_warming_up or not self._mode.trains_copies or spent[0].merge:
            self._verdict.add(spent)
        if self._verdict.seconds >= VERDICT_SECONDS and len(self._verdict.steps) >= VERDICT_STEPS:
            profile = Profile(self._names, self._nodes, paces, self._verdict.steps)
            if len(profile.alone) > 1 and self._has_changed(profile.speedup):
                self._to_report, self._reported_speedup = profile, profile.speedup
            self._verdict = _Window()

    def report(self, group: Group, why_all_train: Callable[[], str] = str) -> None:
        """All workers call this between steps, because a forecast has to time the links."""
        profile, self._to_report = self._to_report, None
        if profile is None:
            return
        settings = self._mode.settings
        if self._was_warming_up:
            gain = advice.gains_of_modes(profile, "exact", self._costs(group))[settings.mode]
            after = f"After step {settings.warmup_steps}, expect {gain * profile.speedup:.2f}."
            say(f"The exact warm-up runs at {profile.speedup:.2f} times the speed of the fastest node alone. {after}")
        elif advice.is_good(profile):
            say(advice.verdict(profile))
        else:
            links = measure_links(group) if group.node_count > 2 and group.is_direct else {}
            relay = "" if group.is_direct else "\nA direct group would be faster than the relay: see `rdzv doctor`."
            changes = advice.advice(profile, settings.mode, self._costs(group), links, why_all_train())
            say(f"{advice.verdict(profile)}\n{changes}{relay}")

    def _has_changed(self, speedup: float) -> bool:
        if not self._reported_speedup:
            return True
        return not 1 / REPORT_AGAIN_FACTOR < speedup / self._reported_speedup < REPORT_AGAIN_FACTOR

    def _plot(self, profile: Profile) -> None:
        self.speedup = profile.speedup
        self._log("cluster/speedup", self.speedup)
        for rank, name in enumerate(self._names):
            for kind, seconds in profile.times_of(rank).items():
                self._log(f"{kind}_seconds/{name}", seconds)

    def _costs(self, group: Group) -> advice.Costs:
        round_trip, settings = measure_round_trip(group), self._mode.settings
        return advice.Costs(
            compressed_fraction=self._mode.compression_costs.sent_fraction,
            compressing_seconds=self._mode.compression_costs.seconds,
            merge_every=settings.every,
            warmup_steps=settings.warmup_steps,
            round_trip=round_trip,
            streamed_fraction=quantized_bytes(BLOCK, settings.bits) / (4 * BLOCK * EARLY_ROUND_STEPS),
        )


def _numbered(names: Sequence[str]) -> list[str]:
    """Workers of the same name become `pc`, `pc #2` and so on."""
    numbered = []
    for rank, name in enumerate(names):
        earlier = names[:rank].count(name)
        numbered.append(f"{name} #{earlier + 1}" if earlier else name)
    return numbered


class _Window:
    def __init__(self) -> None:
        self.steps: list[Sequence[Spent]] = []
        self.seconds = 0.0

    def add(self, spent: Sequence[Spent]) -> None:
        self.steps.append(spent)
        self.seconds += spent[0].seconds
