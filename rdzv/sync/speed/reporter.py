"""Showing a group's times, in TensorBoard and on the console."""

from collections.abc import Callable, Sequence

from rdzv.base.console import say
from rdzv.group.base import Group
from rdzv.sync.modes import Mode
from rdzv.sync.speed import advice
from rdzv.sync.speed.balance import Pace
from rdzv.sync.speed.links import measure_links, measure_round_trip
from rdzv.sync.speed.profile import Profile, Spent

SETTLING_STEPS, SETTLING_SECONDS = 4, 15  # whichever ends first; shares follow the speeds by then
POINT_SECONDS = 2
VERDICT_SECONDS, VERDICT_STEPS = 8, 3
NEWSWORTHY = 1.25  # a change of the speed-up by this factor is told again


class Reporter:
    """Time is what the workers have told each other, so all of them report the same at the same step."""

    def __init__(
        self, names: Sequence[str], nodes: Sequence[str], mode: Mode, log: Callable[[str, float], None]
    ) -> None:
        self._names = [name + f" #{names[:at].count(name) + 1}" * (name in names[:at]) for at, name in enumerate(names)]
        self._nodes = nodes
        self._mode = mode
        self._log = log
        self._settling = _Window()
        self._point = _Window()
        self._verdict = _Window()
        self._was_warming_up = False
        self._told: float | None = None
        self._news: Profile | None = None  # to be told after this step
        self.speedup: float | None = None

    def add(self, step: int, spent: Sequence[Spent], paces: Sequence[Pace]) -> None:
        if len(self._settling.steps) < SETTLING_STEPS and self._settling.seconds < SETTLING_SECONDS:
            self._settling.add(spent)
            return
        if not sum(each.pieces for each in spent):
            return
        is_warming_up = self._mode.is_warming_up(step)
        if self._was_warming_up and not is_warming_up:
            self._verdict, self._told, self._news = _Window(), None, None
        self._was_warming_up = is_warming_up

        self._point.add(spent)
        if self._point.seconds >= POINT_SECONDS:
            self._plot(Profile(self._names, self._nodes, paces, self._point.steps))
            self._point = _Window()
        if is_warming_up or not self._mode.trains_copies or spent[0].merge:
            self._verdict.add(spent)
        if self._verdict.seconds >= VERDICT_SECONDS and len(self._verdict.steps) >= VERDICT_STEPS:
            profile = Profile(self._names, self._nodes, paces, self._verdict.steps)
            if len(profile.alone) > 1 and not (
                self._told and 1 / NEWSWORTHY < profile.speedup / self._told < NEWSWORTHY
            ):
                self._news, self._told = profile, profile.speedup
            self._verdict = _Window()

    def tell(self, group: Group) -> None:
        """Between steps, as a forecast has to try the links."""
        profile, self._news, settings = self._news, None, self._mode.settings
        if profile and self._was_warming_up:
            gain = advice.gains_of_modes(profile, "exact", self._costs(group))[settings.mode]
            after = f"After step {settings.warmup_steps}, expect {gain * profile.speedup:.2f}."
            say(f"The exact warm-up runs at {profile.speedup:.2f} times the speed of the fastest node alone. {after}")
        elif profile and advice.is_good(profile):
            say(advice.verdict(profile))
        elif profile:
            links = measure_links(group) if group.node_count > 2 and group.is_direct else {}
            relay = "" if group.is_direct else "\nA direct group would be faster than the relay: see `rdzv doctor`."
            say(f"{advice.verdict(profile)}\n{advice.advice(profile, settings.mode, self._costs(group), links)}{relay}")

    def _plot(self, profile: Profile) -> None:
        self.speedup = profile.speedup
        self._log("cluster/speedup", self.speedup)
        for rank, name in enumerate(self._names):
            for kind, seconds in profile.times_of(rank).items():
                self._log(f"{kind}_seconds/{name}", seconds)

    def _costs(self, group: Group) -> advice.Costs:
        round_trip, settings = measure_round_trip(group), self._mode.settings
        return advice.Costs(*self._mode.compression_costs, settings.every, settings.warmup_steps, round_trip)


class _Window:
    def __init__(self) -> None:
        self.steps: list[Sequence[Spent]] = []
        self.seconds = 0.0

    def add(self, spent: Sequence[Spent]) -> None:
        self.steps.append(spent)
        self.seconds += spent[0].compute + spent[0].packing + spent[0].exchange + spent[0].merge
