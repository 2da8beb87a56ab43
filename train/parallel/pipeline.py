"""`parallel=pipeline`: each worker has some of the layers, and only what passes between two layers travels."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby, islice
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.utils._pytree import tree_leaves, tree_map_only

import rdzv
from train.evaluation.summary import Record
from train.parallel.capacity import gigabytes
from train.parallel.layers import Call, call_in, loss_of, trace
from train.parallel.sharded import DoesNotFit, ShardedStrategy
from train.parallel.stages import Cost, partition
from train.parallel.strategy import RunPipeline
from train.preparation.run_setup import AnyLoader, RunSetup

MOST_IN_A_ROW = 64  # micro-batches; torch sets memory aside for what each will receive
SCHEDULES_KEPT = 6


class Pipeline(ShardedStrategy):
    def __init__(self, setup: RunSetup) -> None:
        super().__init__(setup)
        self.meta_model = self.offloaded.copy(lambda each: each.to("meta"))
        self.meta_layers = layers = list(self.task.pipeline_layers(self.meta_model))
        if not layers:
            raise self.refusal(
                "the task has no method pipeline_layers, which only a plain nn.Sequential can do without."
            )
        uses = Counter(id(parameter) for layer in layers for parameter in layer.parameters())
        for name, parameter in self.meta_model.named_parameters():
            if (count := uses[id(parameter)]) != 1:
                raise self.refusal(f"each parameter must be in one layer, and {name} is in {count}.")

        batch = setup.loader.any_batch()
        call = call_in(self.task, batch, is_training=True).on_meta()
        try:
            traces = trace(layers, call)
        except (RuntimeError, TypeError) as error:
            raise self.refusal(f"its layers do not run in a row on the meta device ({error}).") from error
        for number, each in enumerate(traces[:-1], 1):
            if not all(map(torch.is_tensor, Call.after(each.output).arguments)):
                raise self.refusal(f"layer {number} must give a tensor, or a tuple of tensors.")
        zeros = tree_map_only(Tensor, partial(torch.zeros_like, device=self.hardware.device), traces[-1].output)
        loss_of(self.task, zeros, batch, is_training=True)
        self._costs = [
            Cost(each.operations, self.training_bytes(layer.parameters()), each.kept_bytes)
            for layer, each in zip(layers, traces, strict=True)
        ]

    def shard(self, team: rdzv.Team) -> tuple[nn.Module, RunPipeline]:
        # Every worker must get the same stages, and another version of torch may count operations differently.
        workers, costs = self.capacities(team), [Cost._make(each) for each in team.gather(self._costs)[0]]
        if (stages := partition(costs, workers)) is None:
            have = ", ".join(f"{each.name} has {gigabytes(each.memory)}" for each in workers)
            need = gigabytes(sum(each.state_bytes for each in costs))
            raise DoesNotFit(f"The model does not fit: its {len(costs)} layers need {need} in all, and {have}.")
        shares = [f"{worker.name} has {len(stage)}" for worker, stage in zip(workers, stages, strict=True)]
        rdzv.say(f"Of the {len(costs)} layers, {', '.join(shares)}.")

        own, whole = stages[team.rank], list(self.task.pipeline_layers(self.whole_model))
        elsewhere = _tensors_in(whole) - _tensors_in(whole[own.start : own.stop])
        device = self.hardware.device
        model = self.offloaded.copy(lambda each: each.to("meta" if id(each) in elsewhere else device, copy=True))
        return model, _Stage(self, list(self.task.pipeline_layers(model)), own, team).run


def _tensors_in(layers: Sequence[nn.Module]) -> set[int]:
    return {id(each) for layer in layers for each in [*layer.parameters(), *layer.buffers()]}


class _MicroBatch(NamedTuple):
    batch: Any
    weight: float
    seed: int
    call: Call

    def shapes(self) -> tuple[Any, ...]:
        return tuple(each.shape for each in tree_leaves(tuple(self.call)) if torch.is_tensor(each))


class _Stage(nn.Module):
    """torch's schedule runs this once for each micro-batch, in order. Every worker has loaded the same ones."""

    def __init__(self, strategy: Pipeline, layers: list[nn.Module], own: range, team: rdzv.Team) -> None:
        super().__init__()
        self._strategy, self._own = strategy, own
        self._layers = nn.ModuleList(layers[own.start : own.stop])
        self._rank, self._size = team.rank, team.size
        self._is_last = team.rank == team.size - 1
        self._wire_type = torch.float64 if strategy.hardware.precision == "fp64" else torch.float32
        self._schedules: dict[Any, ScheduleGPipe | Schedule1F1B] = {}

    def run(self, step: rdzv.Step, loader: AnyLoader, record: Record) -> None:
        """A schedule takes micro-batches of one shape, so a short one goes through by itself."""
        self._step, self._record = step, record
        for module in (self, *self._strategy.meta_layers):
            module.train(not step.is_evaluation)
        for _, alike in groupby(self._load(step, loader), _MicroBatch.shapes):
            while pieces := list(islice(alike, MOST_IN_A_ROW)):
                # torch would split a batch itself, so it is given a placeholder with one number for each micro-batch.
                self._pieces, placeholder = iter(pieces), torch.zeros(len(pieces))
                inputs = [placeholder] if self._rank == 0 else []
                self._schedule_for(pieces).step(*inputs, target=placeholder, return_outputs=False)

    def forward(self, *received: Tensor) -> Any:
        piece, strategy = next(self._pieces), self._strategy
        output: Any = received[0].clone() if len(received) == 1 else tuple(each.clone() for each in received)
        call = piece.call if self._rank == 0 else Call.after(output)  # a layer may work in place
        with strategy.hardware.autocast():
            for number, layer in zip(self._own, self._layers, strict=True):
                rdzv.reseed(piece.seed, number, device=strategy.hardware.device)  # the same in any stage
                call = Call.after(output := layer(*call.arguments, **call.options))
            if self._is_last:
                loss, metrics = loss_of(strategy.task, output, piece.batch, self.training)
                self._record({**metrics, "loss": loss}, piece.weight)
                return (loss * (piece.weight * self._step.loss_scale)).to(self._wire_type).reshape(())
        return tuple(map(self._for_the_wire, call.arguments))

    def _load(self, step: rdzv.Step, loader: AnyLoader) -> Iterator[_MicroBatch]:
        for batch, weight, _ in loader.micro_batches(step, rdzv.Share()):
            if weight:
                seed = int(torch.randint(2**62, ()))
                yield _MicroBatch(batch, weight, seed, call_in(self._strategy.task, batch, self.training))

    def _for_the_wire(self, tensor: Tensor) -> Tensor:
        """In a type that does not depend on a GPU's precision."""
        return tensor.to(self._wire_type).requires_grad_(self.training) if tensor.is_floating_point() else tensor

    def _schedule_for(self, pieces: list[_MicroBatch]) -> ScheduleGPipe | Schedule1F1B:
        key = pieces[0].shapes(), len(pieces), self.training
        schedule = self._schedules.pop(key) if key in self._schedules else self._new_schedule(pieces)
        self._schedules[key] = schedule
        if len(self._schedules) > SCHEDULES_KEPT:
            del self._schedules[next(iter(self._schedules))]
        return schedule

    def _new_schedule(self, pieces: list[_MicroBatch]) -> ScheduleGPipe | Schedule1F1B:
        traces = trace(self._strategy.meta_layers, pieces[0].call.on_meta())

        def before(layer: int) -> tuple[Tensor, ...]:
            return tuple(self._for_the_wire(each.detach()) for each in Call.after(traces[layer - 1].output).arguments)

        takes = torch.zeros(1) if self._rank == 0 else before(self._own.start)
        gives = self._for_the_wire(torch.zeros(())) if self._is_last else before(self._own.stop)
        stage = _StageWithKnownShapes(self, self._rank, self._size, self._strategy.hardware.device, takes, gives)
        # 1F1B keeps fewer activations, but needs a backward pass, and a micro-batch for each stage.
        kind = Schedule1F1B if self.training and len(pieces) >= self._size else ScheduleGPipe
        return kind(stage, len(pieces), (lambda loss, _: loss) if self.training else None, scale_grads=False)


class _StageWithKnownShapes(PipelineStage):
    """A stage that is not told its shapes gets them from its neighbour, as a pickle."""

    def _recv_meta(self, src_stage: int) -> NoReturn:
        raise rdzv.RdzvError("A worker of the pipeline does not know its shapes. Install the same torch on each PC.")
