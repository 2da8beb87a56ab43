"""What `parallel=fsdp`, `pipeline` and `tensor` share. `rdzv.Team` has the model sharded anew at each regroup."""

from abc import abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.experimental import implicit_replication

import rdzv
from train.identity.settings import run_settings
from train.optimizers.building import build_optimizer, take_step
from train.optimizers.muon import Muon
from train.optimizers.sparse import sparse_embeddings, takes_sparse_gradients
from train.optimizers.updater import Updater
from train.parallel.capacity import Capacity, gigabytes, measure_capacity
from train.parallel.offloaded import OffloadedModel
from train.parallel.strategy import LocalModel, RunPipeline, Strategy
from train.preparation.run_setup import AnyLoader, RunSetup


class DoesNotFit(Exception):
    """The model cannot be sharded among these workers. All of them raise it together."""


class ShardedStrategy(Strategy):
    is_sharded = True
    same_samples = False  # whether every worker computes every loss

    def __init__(self, setup: RunSetup) -> None:
        super().__init__(setup)
        self.task.use_hardware(replace(self.hardware, device=torch.device("cpu")))  # only a shard goes to the device
        self.offloaded = OffloadedModel(setup.config, self.task)
        self.whole_model = self.offloaded.model
        self.capacity = measure_capacity(self.hardware, setup.config.parallel.memory_gb)

        # On the meta device, it shows what cannot work before this worker joins, and takes no memory.
        meta_model = self.offloaded.copy(lambda each: each.to("meta"))
        self._meta_updater = Updater(setup, meta_model)
        if takes_sparse_gradients(self._meta_updater.optimizer):
            raise self.refusal("this optimizer needs sparse gradients, which only parallel=data keeps.")
        for embedding in sparse_embeddings(self.whole_model):
            embedding.sparse = False
        for parameter, on_meta in zip(self.whole_model.parameters(), meta_model.parameters(), strict=True):
            parameter.requires_grad_(on_meta.requires_grad)  # what will thaw needs room too

        probe = nn.Parameter(torch.ones(2, 3))  # shows what the optimizer keeps for a parameter
        probe.grad = torch.ones(2, 3)
        optimizer = build_optimizer(setup.config.optimizer, [probe], nn.ParameterList([probe]))
        take_step(optimizer)
        states = [each for each in optimizer.state[probe].values() if torch.is_tensor(each) and each.dim()]
        self._full_states = sum(each.shape == probe.shape for each in states)
        self._has_other_states = self._full_states < len(states)

    @abstractmethod
    def shard(self, team: rdzv.Team) -> tuple[nn.Module, RunPipeline | None]:
        """This worker's part of the model, with the first weights."""

    def must_match(self) -> dict[str, str]:
        """What all nodes must agree on, besides the run's settings."""
        return {}

    def make_worker(self) -> rdzv.Team:
        settings = run_settings(
            self.setup, self.offloaded.first_weights, self._meta_updater.schedule.fixed_settings, self.must_match()
        )
        self.team = rdzv.Team(self.whole_model, settings, self.hardware.device)
        return self.team

    def work(self, train: Callable[[LocalModel], None]) -> None:
        def shard_and_train(team: rdzv.Team) -> None:
            try:
                model, run_pipeline = self.shard(team)
            except DoesNotFit as reason:
                team.wait_for_more(str(reason))
                return
            updater = ShardedUpdater(self.setup, model, team)
            state = {"model": model, **updater.state, **self.setup.state}
            train(LocalModel(model, updater, partial(team.steps, state, same_samples=self.same_samples), run_pipeline))

        self.team.work(shard_and_train)

    def backward(self, step: rdzv.Step, loss: Tensor, weight: float, metrics: dict[str, Tensor], *, last: bool) -> None:
        """Unlike `step.backward`, this runs the pass even at weight 0, because the other workers wait for it."""
        step.measure({**metrics, "loss": loss}, weight)
        (loss * (weight * step.loss_scale)).backward()

    def repeating_if_out_of_memory(self, step: rdzv.Step, loader: AnyLoader) -> AbstractContextManager[None]:
        """The other workers are inside the same pass, and cannot leave it."""
        return nullcontext()

    def refusal(self, why: str) -> rdzv.RdzvError:
        mode = self.setup.config.parallel.mode
        return rdzv.RdzvError(f"parallel={mode} cannot be used: {why} docs/large-models.md says what each mode needs.")

    def training_bytes(self, parameters: Iterable[nn.Parameter]) -> int:
        """The memory for these weights, their gradients and the optimizer's state."""
        held = (each.to_local() if isinstance(each, DTensor) else each for each in parameters)
        return sum(each.nbytes * (2 + self._full_states if each.requires_grad else 1) for each in held)

    def capacities(self, team: rdzv.Team) -> list[Capacity]:
        return [Capacity._make(each) for each in team.gather(self.capacity)]


class DTensorStrategy(ShardedStrategy):
    """One that gives each worker an equal shard of a tensor."""

    def __init__(self, setup: RunSetup) -> None:
        super().__init__(setup)
        if self.hardware.device.type == "mps":
            raise self.refusal("torch cannot shard tensors on MPS. Use parallel=pipeline, or trainer.device=cpu.")
        if isinstance(self._meta_updater.optimizer, Muon):
            raise self.refusal("Muon needs each matrix whole. Use parallel=pipeline.")
        if self._has_other_states:
            raise self.refusal("this optimizer's state cannot be sharded as its parameters are. Use parallel=pipeline.")

    def require_room(self, team: rdzv.Team, own_bytes: float) -> None:
        for need, worker in zip(team.gather(own_bytes), self.capacities(team), strict=True):
            if need > worker.memory:
                raise DoesNotFit(
                    f"The model does not fit: as one of {team.size}, {worker.name} needs {gigabytes(need)}, "
                    f"and has {gigabytes(worker.memory)}."
                )


class ShardedUpdater(Updater):
    def __init__(self, setup: RunSetup, model: nn.Module, team: rdzv.Team) -> None:
        super().__init__(setup, model)
        self._team = team

    def update(self, step: int) -> dict[str, float]:
        with implicit_replication():  # the optimizer takes sharded and whole parameters together
            return super().update(step)

    def clip(self, max_norm: float | None) -> Callable[[], float]:
        norm = self._team.gradient_norm
        if max_norm is not None:
            self._team.clip_gradients(max_norm)
        return lambda: norm
