"""The loop for trees. A step is one round, and each is followed by an evaluation."""

import base64
import os
import secrets
import shutil
import socket
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import cache
from importlib.metadata import packages_distributions, version
from pathlib import Path
from statistics import median
from typing import Any

import psutil
import torch
from torch import nn

import rdzv
from train.boosting.config import TreesConfig
from train.boosting.grower import GrowRequest, Scores
from train.boosting.remote import Grower, Stalled
from train.boosting.stored import Stored, read_stored
from train.boosting.table import Columns, DataConfig, DoubtfulTotals, Table, read_table
from train.hydra_app.sweep import present_job
from train.reporting.reporter import Reporter

MACHINE_KEYS = {"device", "device_type", "num_threads", "nthread", "n_jobs"}
MOST_STALLS = 2  # in a row, among the same workers; a lost node causes one too
FEWEST_ROWS = 10  # of each part, for each worker


def train_trees(config: TreesConfig) -> None:
    with _table_folder() as folder:
        table, doubt = _read_despite_doubt(config.data, Path(folder))
        if table.columns.classes and "objective" in config.parameters:
            raise rdzv.RdzvError("trees.objective: for classes it is fixed, as the metrics need each one's chance.")
        forest = Forest(Stored(config.library, table.columns.model_dump_json(), b""))
        team = rdzv.Team(forest, _settings(config, table), torch.device("cpu"), keeps_best=False)
        with team, Reporter(team, config, config.trainer.steps, logs_speed=False) as reporter:
            if doubt and not team.steps_done:
                raise doubt
            target = f"{len(classes)} classes" if (classes := table.columns.classes) else "a number"
            reporter.run_started(
                f"{config.trainer.steps} rounds of {config.library} on {table.rows:,} rows and "
                f"{len(table.columns.features)} features. {table.columns.target} is taken as {target}."
            )
            trainer = TreeTrainer(config, table, forest.stored, reporter)
            team.work(trainer.train)
            if team.validation and not trainer.has_trained and (stored := _finished_trees(team.run, config)):
                _table_for(stored, table)  # the result may be that of another reading
            reporter.run_ended()


class Forest(nn.Module):
    """The trees as a Team's state. They are fetched from the grower only for a checkpoint."""

    def __init__(self, stored: Stored) -> None:
        super().__init__()
        self.stored = stored
        self.get_booster: Callable[[], bytes] = lambda: self.stored.booster

    def state_dict(self, *_: Any, **__: Any) -> Any:
        arrays = self.stored._replace(booster=self.get_booster()).to_arrays()
        return {name: torch.from_numpy(each) for name, each in arrays.items()}

    def load_state_dict(self, state_dict: Mapping[str, Any], *_: Any, **__: Any) -> None:
        self.stored = Stored.from_arrays(state_dict)


class TreeTrainer:
    def __init__(self, config: TreesConfig, table: Table, empty: Stored, reporter: Reporter) -> None:
        self._config = config
        self._table = table
        self._empty = empty
        self._reporter = reporter
        self.has_trained = False
        self._stalls = 0
        self._id = secrets.token_hex(8)
        self._workers: set[str] = set()
        self._order = GrowRequest(
            library=config.library,
            parameters=config.parameters,
            seed=config.seed,
            validation=config.data.validation,
            rounds=config.trainer.steps,
            **_inputs(table),
        )

    def train(self, team: rdzv.Team) -> None:
        """For as long as the workers stay the same."""
        if (workers := set(team.gather(self._id))) != self._workers:
            self._workers, self._stalls = workers, 0
        order = self._order.model_copy(update={"address": team.address, "rank": team.rank, "size": team.size})
        if team.size > 1 and (obstacle := self._obstacle(team)):
            rdzv.say(f"The first worker grows the trees alone, and the others stand by: {obstacle}.")
            order = self._order
        try:
            if order.size > 1 and self._config.trainer.compare:
                self._compare(team, order)
            elif self._config.trainer.compare:
                rdzv.say("trainer.compare has nothing to compare while one worker grows the trees.")
            self._grow(team, order if order.size > 1 or team.rank == 0 else None)
        except Stalled as error:
            self._stalls += 1
            if order.size == 1 and self._stalls >= MOST_STALLS:
                raise rdzv.RdzvError(f"{order.library} keeps stopping: {error}") from error
            team.regroup(f"{order.library} has stopped ({str(error).strip().splitlines()[0][:200]})")

    def _obstacle(self, team: rdzv.Team) -> str:
        held_out = self._config.data.validation
        if max(team.gather(self._stalls)) >= MOST_STALLS:
            return f"{self._config.library} keeps failing on several workers"
        if team.address is None:
            return f"{self._config.library} needs direct connections, and cannot use the relay. See `rdzv doctor`"
        if self._table.rows * min(held_out or 1, 1 - held_out) < FEWEST_ROWS * team.size:
            return "the table is too small to share out"
        return ""

    def _grow(self, team: rdzv.Team, order: GrowRequest | None) -> None:
        forest, grower = Forest(self._empty), None
        scores: Scores = {}
        self._reporter.loop_started()
        steps = team.steps({"model": forest})
        table, self.has_trained = _table_for(forest.stored, self._table), True
        order = order and order.model_copy(update=_inputs(table))
        with ExitStack() as running:
            for step in steps:
                started = time.perf_counter()
                if order and not grower:
                    rest = {"rounds": order.rounds - team.steps_done, "scores_first": step.is_evaluation}
                    booster = base64.b64encode(forest.stored.booster).decode()
                    grower = running.enter_context(Grower(team, order.model_copy(update=rest | {"booster": booster})))
                    # All have the same trees, so only the first worker's part of a checkpoint holds them.
                    forest.get_booster = grower.booster if team.rank == 0 else lambda: b""
                if grower and not (step.is_evaluation and scores):
                    scores = grower.next_scores()
                if grower:
                    metrics, rows = scores["val" if step.is_evaluation else "train"]
                    step.measure(metrics, rows)
                if step.commit() and not step.is_evaluation:
                    self._stalls = 0
                    self._reporter.step_done(step, table.rows, time.perf_counter() - started)

    def _compare(self, team: rdzv.Team, order: GrowRequest) -> None:
        rdzv.say(f"Timing {self._config.trainer.compare} rounds on each node alone, and on all together.")
        is_first_on_node = os.environ.get("LOCAL_RANK", "0") == "0"
        own = [self._seconds_a_round(team, self._order), socket.gethostname()] if is_first_on_node else None
        alone, name = min(filter(None, team.gather(own)))
        together = max(team.gather(self._seconds_a_round(team, order)))
        verdict = "The cluster wins" if together < alone else f"{name} alone wins, so run one worker there"
        rdzv.say(
            f"{verdict}: a round takes {together * 1e3:.1f} ms on {team.size} workers, and {alone * 1e3:.1f} ms on "
            f"{name} alone. The cluster is {alone / together:.2f} times as fast."
        )

    def _seconds_a_round(self, team: rdzv.Team, order: GrowRequest) -> float:
        rounds, times = self._config.trainer.compare + 1, []  # the first one also reads the data
        with Grower(team, order.model_copy(update={"rounds": rounds})) as grower:
            for _ in range(rounds):
                started = time.perf_counter()
                grower.next_scores()
                times.append(time.perf_counter() - started)
            if order.size > 1:
                team.gather(None)  # or a peer's last round would fail when this grower ends
        return median(times[1:])


def _read_despite_doubt(data: DataConfig, folder: Path) -> tuple[Table, DoubtfulTotals | None]:
    """A doubt about totals stops a new run. One that has begun on every row, as the first release's did, goes on."""
    try:
        return read_table(data, folder), None
    except DoubtfulTotals as doubt:
        with suppress(rdzv.RdzvError):
            return read_table(data.model_copy(update={"totals": "keep"}), folder), doubt
        raise


def _inputs(table: Table) -> dict[str, Any]:
    kinds = {"features": list(table.columns.features.values()), "classes": len(table.columns.classes or ())}
    return kinds | {"features_file": table.features, "targets_file": table.targets}


def _table_for(stored: Stored, table: Table) -> Table:
    """Trees must go on with the reading of the table that they began with."""
    fingerprint = Columns.model_validate_json(stored.columns).fingerprint  # the first release stored none
    if fingerprint not in (None, table.fingerprint):
        raise rdzv.RdzvError(
            "This run began with another reading of the table: the file or a data.* setting has changed. "
            "Start a new run: add run=NAME."
        )
    if fingerprint or not table.earlier:
        return table
    rdzv.say(
        "An earlier rdzv began this run, so it keeps the table as that read it: with any totals rows, and with months "
        "as categories. To train on the table as it is read now, start a new run: add run=NAME."
    )
    return table.earlier


def _finished_trees(run: str, config: TreesConfig) -> Stored | None:
    with suppress(rdzv.RdzvError):  # a node may have neither a checkpoint nor a coordinator
        return read_stored(run, os.path.expanduser(config.output_dir))
    return None


def _table_folder() -> tempfile.TemporaryDirectory[str]:
    """It is named for this process, so that a later one can remove what a killed one left."""
    for left in Path(tempfile.gettempdir()).glob("rdzv-table-*-*"):
        if (pid := left.name.split("-")[2]).isdecimal() and not psutil.pid_exists(int(pid)):
            shutil.rmtree(left, ignore_errors=True)
    return tempfile.TemporaryDirectory(prefix=f"rdzv-table-{os.getpid()}-", ignore_cleanup_errors=True)


def _settings(config: TreesConfig, table: Table) -> rdzv.Settings:
    shaping = {f"trees.{key}": value for key, value in config.trees.items() if key not in MACHINE_KEYS}
    named = table.earlier or table  # so that the same command still finds a run of the first release
    agreed = {"the table as it is read": table.fingerprint} if table.earlier else {}
    data = {"data": f"{named.rows} rows ({named.fingerprint})", "data.validation": config.data.validation}
    installed = _installed_version(config.library)
    return rdzv.Settings(
        steps=config.trainer.steps,
        name=config.library,
        run=config.run,
        fixed=config.without_added_keys(shaping | data | table.settings | {"seed": config.seed}),
        adjustable={f"the version of {config.library}": installed, "trainer.compare": config.trainer.compare} | agreed,
        code=[config],
        evaluate_every=1 if config.data.validation else None,
        sweep=present_job(),
        directory=os.path.expanduser(config.output_dir),
        checkpoint_every_seconds=config.checkpoint.every_seconds,
        checkpoint_keep=config.checkpoint.keep,
    )


@cache
def _installed_version(library: str) -> str:
    """Its package may have another name, as `xgboost-cpu` has. Finding that reads every package's metadata."""
    return version(packages_distributions()[library][0])
