"""`Settings.continue_from`: the run whose weights and optimizer state this one starts from.

It is looked for only by workers that are about to do step 1, so it may go on or be deleted afterwards. Its checkpoint
is read where it lies, and nothing is written into its folder.
"""

from collections import ChainMap
from collections.abc import Collection
from functools import partial

from rdzv.base.console import say
from rdzv.base.errors import GenerationBroken, RdzvError, Unreachable
from rdzv.base.identity import Identity, compare, listing
from rdzv.base.paths import RunFolder
from rdzv.client.access import patiently
from rdzv.client.fetching import find_hub
from rdzv.client.hub import Hub
from rdzv.client.launch import Launch
from rdzv.client.weights import Choice
from rdzv.formats.checkpoint_dir import CheckpointDir
from rdzv.formats.manifest import Damaged, Manifest
from rdzv.formats.snapshot import Snapshot
from rdzv.group.base import Group
from rdzv.worker.checkpoints.manager import Found, read_bytes
from rdzv.worker.checkpoints.shards import Shards, StoredTensors, require_all_weights
from rdzv.worker.checkpoints.state import State
from rdzv.worker.checkpoints.unchanged import already_held


class EarlierRun:
    def __init__(self, folder: RunFolder, hub: Hub | None, identity: Identity, must_match: Collection[str]) -> None:
        self._folder = folder
        self._hub = hub
        self._identity = identity
        self._must_match = must_match

    def load_on_one(self, group: Group, state: State) -> int:
        """The worker that finds its furthest checkpoint loads that. Gives its rank, for the others to heal from."""
        found, problem = self._find(group)
        orders = group.gather(found.manifest.position.order if found else None)
        if not any(orders):
            raise RdzvError(problem)
        loader = max(range(group.size), key=lambda rank: orders[rank] or [])
        if found and group.rank == loader:
            self._load(found, state)
        return loader

    def load_on_each(self, group: Group, shards: Shards) -> None:
        """Each worker reads its part of the checkpoint that the first one finds."""
        found, problem = self._find(group, must_be_shared=True)
        offer = [found.manifest.to_text(), found.on_hub] if found else None
        if not (chosen := group.broadcast_value(offer if group.rank == 0 else None, source=0)):
            raise RdzvError(problem)
        self._load(Found(Manifest.from_text(chosen[0]), on_hub=chosen[1]), shards)

    def _find(self, group: Group, must_be_shared: bool = False) -> tuple[Found | None, str]:
        """Also gives what to say if no worker finds it."""
        run = self._folder.name
        is_here_of_use = not (must_be_shared and group.node_count > 1)
        here = Choice(run).on_disk(CheckpointDir(self._folder.checkpoints, say)) if is_here_of_use else None
        missing = f"Cannot continue from run {run}: it has no checkpoint"
        try:
            if not (here or self._hub or Launch.inherited()):
                self._hub = find_hub()
        except Unreachable as error:
            return None, f"{missing} in {self._folder.root}. {error}"
        on_hub = patiently(partial(self._hub.newest, run)) if self._hub else None
        found = [Found(each, on_hub=each is on_hub) for each in (here, on_hub) if each]
        places = f"in {self._folder.root} or on the coordinator" if is_here_of_use else "on the coordinator"
        furthest = max(found, key=lambda each: each.manifest.position.order, default=None)
        return furthest, f"{missing} {places}. `rdzv runs` lists the runs."

    def _load(self, found: Found, state: State) -> None:
        run, manifest = self._folder.name, found.manifest
        own, theirs = (
            {key: each.fixed[key] for key in self._must_match if key in each.fixed}
            for each in (self._identity, manifest.identity)
        )
        if differences := compare(own, theirs):
            raise RdzvError(
                f"Cannot continue from run {run}, whose optimizer state is of another kind:{listing(differences)}"
                "Give this run those settings, or take only the weights, with trainer.init_from."
            )
        place = "on the coordinator" if found.on_hub else f"in {self._folder.checkpoints}"
        say(f"Continuing from step {manifest.position.step} of run {run}, with its checkpoint {place}.")
        read = partial(read_bytes, self._folder, self._hub if found.on_hub else None, manifest)
        try:
            if isinstance(state, Shards):
                require_all_weights(manifest)
            held = {} if isinstance(state, Shards) else already_held(manifest, state.capture())
            stored = StoredTensors(manifest, read, state)
            state.continue_from(Snapshot(ChainMap(held, stored), stored.tree))  # type: ignore[arg-type]
        except Damaged as damage:  # that run may still be training, and have replaced the checkpoint
            raise GenerationBroken(f"the checkpoint of run {run} is gone ({damage})") from damage
        except RdzvError as error:
            raise RdzvError(f"Cannot continue from run {run}. {error}") from error
