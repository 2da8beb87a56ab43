"""The sync modes: what each does in a step and between steps, and what it adds to a replica's state."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property

from torch import nn

from rdzv.formats.snapshot import Stateful
from rdzv.group.base import Group
from rdzv.sync import powersgd
from rdzv.sync.base import Exchange
from rdzv.sync.buckets import Buckets, WireType, full_width, half_width
from rdzv.sync.buffers import BufferBackup
from rdzv.sync.diloco import Rounds
from rdzv.sync.fragments import count_numbers
from rdzv.sync.quantizing import quantized_bytes
from rdzv.sync.settings import Sync
from rdzv.sync.sparse import WithSparse
from rdzv.sync.streaming import StreamedRounds, delay_of, round_steps
from rdzv.sync.summing import Summing
from rdzv.sync.traffic import Traffic

Parameters = Mapping[nn.Parameter, str]


class Mode:
    """The base class is the mode `exact`: every gradient is summed in full at every step."""

    state: Stateful | None = None
    trains_copies = False  # whether each worker has its own optimizer state and, between merges, its own weights
    merges_in_background = False
    wire_type = staticmethod(full_width)

    def __init__(self, parameters: Parameters, settings: Sync) -> None:
        self.settings = settings
        self._parameters = parameters
        self._buckets: tuple[Group, list[int], Buckets] | None = None

    def exchange_keeping_sparse(
        self,
        group: Group,
        parameters: Sequence[nn.Parameter],
        sparse: Collection[nn.Parameter],
        factor: float,
        step: int,
    ) -> Exchange:
        """The gradients of `sparse` stay sparse. Any other sparse gradient is made dense."""
        if not sparse:
            return self.exchange(group, parameters, factor, step)
        dense = self.exchange(group, [each for each in parameters if each not in sparse], factor, step)
        is_local = group.size == 1 or (self.trains_copies and not self.is_warming_up(step))
        names = {each: self._parameters[each] for each in parameters if each in sparse}
        return WithSparse(dense, names, None if is_local else group)

    def exchange(self, group: Group, parameters: Sequence[nn.Parameter], factor: float, step: int) -> Exchange:
        if group.size == 1:
            return Exchange(parameters, factor)
        layout = [id(each) for each in parameters]
        if self._buckets is None or self._buckets[:2] != (group, layout):
            self._buckets = None  # free the old buffers before the new ones are allocated
            self._buckets = group, layout, Buckets(group, parameters, self.wire_type, self.settings.bucket_mb * 1e6)
        return Summing(parameters, factor, self._buckets[2])

    def traffic(self, step: int) -> Traffic:
        return traffic_of(self._parameters, self.settings, step)

    @cached_property
    def compression_costs(self) -> powersgd.Costs:
        return powersgd.costs([each for each in self._parameters if each.requires_grad], self.settings.rank)

    def is_warming_up(self, step: int) -> bool:
        return False

    def delay(self, step: int) -> int:
        """How many steps later this step's reports are read."""
        return 0

    def track_buffers(self, buffers: BufferBackup) -> None:
        """For a mode with a delay, whose steps cannot keep the workers' buffers the same."""

    def committed(self, group: Group, own_weight: float, step: int) -> None:
        """Called when a step has been committed."""

    def merge_in_background(self, group: Group, step: int) -> None:
        """Called between steps, when the weights have been updated."""

    def merge_is_due(self, step: int) -> bool:
        return False

    def merge(self, group: Group, step: int) -> None:
        """Make the workers' weights the same, if this mode lets them differ."""

    @property
    def merged_at(self) -> int:
        return 0

    def is_merged(self, step: int) -> bool:
        return not self.trains_copies or self.merged_at == step


class Half(Mode):
    wire_type = staticmethod(half_width)


class _WarmedUp(Mode):
    def is_warming_up(self, step: int) -> bool:
        return step <= self.settings.warmup_steps


class PowerSGD(_WarmedUp):
    def __init__(self, parameters: Parameters, settings: Sync) -> None:
        super().__init__(parameters, settings)
        self.state = self._memory = powersgd.Memory(parameters, settings.rank)

    def exchange(self, group: Group, parameters: Sequence[nn.Parameter], factor: float, step: int) -> Exchange:
        if self.is_warming_up(step) or group.size == 1:
            return super().exchange(group, parameters, factor, step)
        self._buckets = None
        return powersgd.PowerSGD(parameters, factor, group, self._memory, step)


class DiLoCo(_WarmedUp):
    trains_copies = True
    _rounds_type: type[Rounds] = Rounds

    def __init__(self, parameters: Parameters, settings: Sync) -> None:
        super().__init__(parameters, settings)
        self.state = self._rounds = self._rounds_type(parameters, settings)

    def exchange(self, group: Group, parameters: Sequence[nn.Parameter], factor: float, step: int) -> Exchange:
        if self.is_warming_up(step):
            return super().exchange(group, parameters, factor, step)
        self._buckets = None
        return Exchange(parameters, factor)

    def committed(self, group: Group, own_weight: float, step: int) -> None:
        if not self.is_warming_up(step):
            self._rounds.before_local_step(group, own_weight)

    def merge_is_due(self, step: int) -> bool:
        return self._rounds.is_due(step)

    def merge(self, group: Group, step: int) -> None:
        self._rounds.merge(group, step)

    @property
    def merged_at(self) -> int:
        return self._rounds.merged_at


class Stream(DiLoCo):
    merges_in_background = True
    _rounds_type = StreamedRounds
    _rounds: StreamedRounds

    def delay(self, step: int) -> int:
        return 0 if self.is_warming_up(step) else delay_of(self.settings, step)

    def track_buffers(self, buffers: BufferBackup) -> None:
        self._rounds.buffers = buffers

    def merge_in_background(self, group: Group, step: int) -> None:
        self._rounds.take_turn(group, step)

    def merge_is_due(self, step: int) -> bool:
        return False


_MODES = {"exact": Mode, "half": Half, "powersgd": PowerSGD, "diloco": DiLoCo, "stream": Stream}


def choose(parameters: Parameters, settings: Sync) -> Mode:
    return _MODES[settings.mode](parameters, settings)


def traffic_of(parameters: Iterable[nn.Parameter], settings: Sync, step: int) -> Traffic:
    """What any mode would send. It reads only shapes and types, so it is cheap, and safe from any thread."""
    trainable, mode = [each for each in parameters if each.requires_grad], settings.mode

    def bytes_as(wire_type: WireType) -> int:
        return sum(each.numel() * wire_type(each.dtype).itemsize for each in trainable)

    if mode in ("exact", "half") or step <= settings.warmup_steps:
        return Traffic(bytes_as(_MODES[mode].wire_type), overlaps_backward=True)
    if mode == "powersgd":
        return Traffic(bytes_as(full_width) * powersgd.sent_fraction(trainable, settings.rank), round_trips=2)
    if mode == "diloco":
        return Traffic(bytes_as(half_width) / settings.every)
    fragment = sum(map(count_numbers, trainable)) // round_steps(settings, step)
    return Traffic(round_trips=0, background_bytes=quantized_bytes(fragment, settings.bits))
