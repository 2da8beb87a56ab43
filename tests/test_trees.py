"""train/trees.py and train/predict.py, with each library."""

import csv
import ctypes
import re
import shlex
import shutil
import signal
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import rdzv
from rdzv.base.paths import RunFolder
from rdzv.base.timeouts import timeouts
from rdzv.health import verdict
from rdzv.tools.export import export
from tests.harness.lab import ROOT, TREES
from tests.harness.processes import until
from tests.workload.checker import curves, newest
from tests.workload.job import commits, full_speed
from tests.workload.prose import start_with_controls
from tests.workload.run import saved_step
from tests.workload.tables import as_csv, sales, summary, write_fashion, write_homes, write_monthly_sales
from train import predict, trees
from train.boosting.grower import GrowRequest, shard
from train.boosting.libraries import use_library
from train.boosting.loop import TreeTrainer
from train.boosting.remote import Grower, Stalled
from train.hydra_app import run_with_hydra

each_library = pytest.mark.parametrize("library", ["lightgbm", "xgboost"])


@pytest.fixture
def trees_here(train_here, monkeypatch, capsys):
    """As `train_here`, with homes.csv in the folder."""
    write_homes(Path("homes.csv"))

    def train(*overrides):
        monkeypatch.setattr(sys, "argv", ["trees.py", *map(str, overrides)])
        capsys.readouterr()
        run_with_hydra(trees.main, "trees")
        return capsys.readouterr().err

    return train


def start(machine, *overrides, **options):
    return start_with_controls(machine, TREES, *overrides, pace=0.3, **options)


@pytest.mark.slow
@each_library
def test_two_nodes_lose_only_the_rounds_since_a_checkpoint_and_score_as_one_machine(lan, trees_here, library):
    lan.serve()
    data = f"data.path={write_fashion(lan.folder / 'fashion.parquet', labels=(0, 6))}", "data.target=garment"
    settings = [f"trees={library}", *data, "trainer.steps=60", "checkpoint.every_seconds=1", "run=it"]
    a, b = map(lan.machine, "ab")
    first, second = (start(pc, *settings, "trainer.compare=2", nnodes=2) for pc in (a, b))
    until(lambda: saved_step(lan.mac) > 2, lambda: f"a checkpoint:\n{first.output}")
    assert re.search(r"wins.*: a round takes \S+ ms on 2 workers, and \S+ ms on [ab] alone", first.output)
    saved = saved_step(lan.mac)
    second.kill()
    second = start(b, *settings, "trainer.compare=2", nnodes=2)
    full_speed(a, b)
    for node in (first, second):
        assert "Traceback" not in node.wait()
    assert int(re.search(r"Resuming from step (\d+)", first.output)[1]) >= saved
    assert "alone, and the others stand by" not in first.output
    assert {each.workers for each in commits(a)} == {2}
    until(lambda: not first.family() + second.family(), "the growers to end")

    trees_here(*settings, "+trees.n_jobs=1")
    together, alone = (curves(run)["val/loss"] for run in (lan.mac.run_folder(), Path("outputs/runs/it")))
    assert [step for step, _ in together] == list(range(1, 61))
    assert together[-1][1] == pytest.approx(alone[-1][1], rel=0.02)
    scores = [newest(run)[0].position.validation["accuracy"] for run in (lan.mac.run_folder(), Path("outputs/runs/it"))]
    assert scores[0] > 0.995 * scores[1] > 0.8


@pytest.mark.slow
def test_behind_a_firewall_one_node_grows_the_trees_and_the_other_takes_over(lan, trees_here):
    lan.serve()
    a, b = map(lan.machine, "ab")
    b.port.drop_inbound("reject with tcp reset")
    settings = [f"data.path={Path('homes.csv').absolute()}", "data.target=price", "trainer.steps=1000"]
    first, second = (start(pc, *settings, flags=[f"--node_rank={rank}"]) for rank, pc in enumerate((a, b)))
    second.expect("grows the trees alone, and the others stand by: lightgbm needs direct connections")
    until(lambda: commits(b), "a round")
    first.ctrl_c()
    assert "The others go on" in first.wait("any")
    until(lambda: commits(b)[-1].workers == 1, "a round without the first node")
    second.ctrl_c()
    second.wait("any")
    assert saved_step(lan.mac) == commits(b)[-1].step
    steps = [each.step for each in commits(b)]
    assert steps == list(range(steps[0], steps[-1] + 1))


@pytest.mark.slow
@each_library
def test_a_run_is_extended_exported_and_predicts(trees_here, library, monkeypatch):
    settings = f"trees={library}", "data.path=homes.csv", "data.target=price", "+trees.n_jobs=1", "run=it"
    trees_here(*settings, "trainer.steps=30")
    assert "Resuming from step 30," in trees_here(*settings, "trainer.steps=80")
    losses = curves(Path("outputs/runs/it"))["val/loss"]
    assert [step for step, _ in losses] == list(range(1, 81))
    assert losses[30][1] < losses[29][1] < losses[0][1] / 50

    export(RunFolder(Path("outputs"), "it"), Path("trees.safetensors"))
    Path("new.csv").write_text("large,area,town\nno,50,Zürich\nyes,100,São Paulo\nno,40,Oslo\n", encoding="utf-8")
    monkeypatch.setattr(sys, "argv", ["predict.py", "trees.safetensors", "new.csv", "out.csv"])
    predict.main()
    header, *values = Path("out.csv").read_text(encoding="utf-8-sig").split()
    assert (header, list(map(float, values))) == ("price", pytest.approx([100, 100, 70], abs=4))
    with pytest.raises(rdzv.RdzvError, match="Choose another name"):
        predict.main()

    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/trees.md").read_text(encoding="utf-8"), re.DOTALL)
    line = next(line for line in code.splitlines() if f"{library}.Booster" in line)
    exec(f"import {library}\n{code.partition('booster = ')[0]}{line}", found := {})
    assert found["booster"].__module__.startswith(library)


@pytest.mark.slow
@each_library
def test_trees_of_format_1_still_open(trees_here, library):
    shutil.copytree(ROOT / "tests/formats/trees-1" / library, "outputs/runs/it/checkpoints")
    before = newest(run := Path("outputs/runs/it"))[0].position.validation["loss"]
    output = trees_here(f"trees={library}", "data.path=homes.csv", "data.target=price", "trainer.steps=6", "run=it")
    assert "Resuming from step 5," in output
    assert newest(run)[0].position.validation["loss"] < 0.9 * before


@pytest.fixture
def predict_here(monkeypatch):
    def run(trees, table):
        Path("new.csv").write_text(table, encoding="utf-8")
        Path("out.csv").unlink(missing_ok=True)
        monkeypatch.setattr(sys, "argv", ["predict.py", trees, "new.csv", "out.csv"])
        predict.main()
        with open("out.csv", encoding="utf-8-sig") as file:
            return [float(value) if value else None for (value,) in list(csv.reader(file))[1:]]

    return run


@pytest.mark.slow
def test_a_released_run_keeps_its_totals_and_its_months_as_categories(trees_here, predict_here):
    write_monthly_sales(Path("monthly.csv"))
    shutil.copytree(ROOT / "tests/formats/trees-1/monthly", run := Path("outputs/runs/lightgbm-1755dd01/checkpoints"))
    new = "month,city,area,rooms\n2022-01,Oslo,50,1\n2022-06,Oslo,50,1\n"
    assert predict_here(run.parent.name, new) == pytest.approx([311902.98462, 346403.88673])

    settings = ["data.path=monthly.csv", "data.target=price", "+trees.n_jobs=1", "+trees.objective=l1"]
    assert "An earlier rdzv began this run" in trees_here(*settings, "trainer.steps=5")
    assert "Resuming from step 5," in trees_here(*settings, "trainer.steps=6")
    assert newest(run.parent)[0].position.validation["loss"] == pytest.approx(7314063133.3)  # as in the release

    trees_here(*settings, "trainer.steps=5", "run=new")
    assert "An earlier rdzv" not in trees_here(*settings, "trainer.steps=60", "run=new")
    assert newest(Path("outputs/runs/new"))[0].position.validation["absolute_error"] < 25_000
    january, june = predict_here("new", new)
    assert june - january == pytest.approx(250_000, rel=0.15)

    rows = [[*row, "2022-01"] for row in sales(20)]
    table = as_csv([[*summary("Total", rows), ""], *rows], "city,area,rooms,price,month")
    assert [value is None for value in predict_here("new", table)] == [True] + [False] * 20


@pytest.mark.slow
def test_a_doubtful_total_stops_a_new_run_but_not_one_that_has_begun(trees_here):
    Path("stale.csv").write_text(as_csv([*sales(), summary("Total", sales()[:200])]), encoding="utf-8")
    settings = ["data.path=stale.csv", "data.target=price", "+trees.n_jobs=1", "trainer.steps=1"]
    with pytest.raises(rdzv.RdzvError, match="Cannot tell whether these are totals or data: row 301"):
        trees_here(*settings)
    assert "Run lightgbm-11b28dce:" in trees_here(*settings, "data.totals=keep")  # as the release names it
    assert "Resuming from step 1" in trees_here(*settings, "trainer.steps=2")


@pytest.mark.slow
def test_each_reading_of_a_table_has_its_own_run(trees_here):
    write_monthly_sales(Path("monthly.csv"))
    settings = ["data.path=monthly.csv", "data.target=price", "+trees.n_jobs=1", "trainer.steps=1"]
    readings = [[], ["data.totals=keep"], ["data.date_format=%Y-%m"], ["data.date_format={month:%Y-%m}"]]
    for count, reading in enumerate(readings, 1):
        trees_here(*settings, *reading)
        assert len(list(Path("outputs/runs").iterdir())) == count


@pytest.mark.slow
def test_a_finished_run_does_not_give_the_result_of_another_reading(trees_here):
    rows = [[*row, f"2022-0{i % 6 + 1}"] for i, row in enumerate(sales())]
    Path("monthly.csv").write_text(as_csv(rows, "city,area,rooms,price,month"), encoding="utf-8")
    settings = ["data.path=monthly.csv", "data.target=price", "+trees.n_jobs=1", "trainer.steps=1"]
    trees_here(*settings)
    with pytest.raises(rdzv.RdzvError, match=r"began with another reading.*run=NAME"):
        trees_here(*settings, "data.categorical=[month]")  # the first release gave both the same name


@pytest.mark.slow
@each_library
@pytest.mark.parametrize(("target", "expected"), [("large", ["no", "yes"]), ("town", ["Zürich", "São Paulo"])])
def test_classes_are_predicted_by_name(trees_here, library, monkeypatch, target, expected):
    command = re.search(r"^python train/trees.py (.*)", (ROOT / "docs/trees.md").read_text(encoding="utf-8"), re.M)[1]
    trees_here(
        *shlex.split(command), f"trees={library}", f"data.target={target}", "trainer.steps=40", "+trees.n_jobs=1"
    )
    (run,) = Path("outputs/runs").iterdir()
    assert curves(run)["val/accuracy"][-1][1] > 0.85
    Path("new.csv").write_text("town,area,price,large\nZürich,50,100,no\nSão Paulo,100,100,yes\n", encoding="utf-8")
    monkeypatch.setattr(sys, "argv", ["predict.py", run.name, "new.csv", "out.csv"])
    predict.main()
    with open("out.csv", encoding="utf-8-sig") as file:
        assert [row[target] for row in csv.DictReader(file)] == expected


MISTAKES = [
    ("", "data.target must be given"),
    ("data.target=price data.validaton=0.1", "Did you mean data.validation"),
    ("data.target=price trees=catboost", "Choose from: lightgbm, xgboost"),
    ("data.target=price +trees.n_estimators=10", "trainer.steps counts the rounds"),
    ("data.target=town trees=xgboost +trees.objective=multi:softmax", "for classes it is fixed"),
]
FOUND_BY_THE_LIBRARY = [
    ("data.target=price +trees.num_leafs=3", "Unknown parameter: num_leafs"),
    ("data.target=price trees.learning_rate=-1", "lightgbm cannot start: .*learning_rate"),
    ("data.target=price +trees.boosting=rf +trees.feature_fraction=0.5", "cannot go on from a checkpoint"),
    ("data.target=price trees=xgboost +trees.depht=3", "depht.* not used"),
]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [*MISTAKES, *(pytest.param(*each, marks=pytest.mark.slow) for each in FOUND_BY_THE_LIBRARY)],
)
def test_mistakes_are_explained(trees_here, overrides, message):
    with pytest.raises(rdzv.RdzvError, match=message):
        trees_here("data.path=homes.csv", *overrides.split())


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(signal, "SIGSTOP"), reason="freezes the library with a POSIX signal")
def test_a_library_that_hangs_is_started_again(trees_here, monkeypatch):
    next_scores, frozen = Grower.next_scores, []

    def freezing_once(grower):
        if grower._next_order == "round" and not frozen:
            frozen.append(grower._process.send_signal(signal.SIGSTOP))
            with monkeypatch.context() as for_this_round:
                for_this_round.setattr(timeouts, "hang_in_library", 0.2)
                for_this_round.setattr(verdict, "SLACK", 0)
                return next_scores(grower)
        return next_scores(grower)

    monkeypatch.setattr(Grower, "next_scores", freezing_once)
    output = trees_here("data.path=homes.csv", "data.target=price", "trainer.steps=3")
    assert re.search(
        "(?s)Regrouping after step 1: lightgbm has stopped .it has been at one round.*starts over.*has finished", output
    )


@pytest.mark.parametrize(("peers", "sizes"), [("bbb", [2, 2, 1]), ("bcd", [2, 2, 2])])
def test_only_stalls_among_the_same_workers_make_one_go_on_alone(trees_here, monkeypatch, peers, sizes):
    grown = []

    def stall(trainer, team, order):
        grown.append(order.size)
        raise Stalled("a peer has gone")

    def work(team, job):
        for peer in peers:
            gather = lambda own, peer=peer: [own, peer if isinstance(own, str) else own]  # noqa: E731
            job(SimpleNamespace(address="127.0.0.1", rank=0, size=2, gather=gather, regroup=str))

    monkeypatch.setattr(TreeTrainer, "_grow", stall)
    monkeypatch.setattr(rdzv.Team, "work", work)
    with pytest.raises(rdzv.RdzvError, match="keeps stopping") if sizes[-1] == 1 else nullcontext():
        trees_here("data.path=homes.csv", "data.target=price")
    assert grown == sizes


def test_a_missing_library_is_named_with_the_command_that_installs_it(trees_here, monkeypatch):
    monkeypatch.setitem(sys.modules, "xgboost", None)
    with pytest.raises(rdzv.RdzvError, match=r'This needs xgboost.*pip install --editable "\.\[xgboost\]"'):
        trees_here("trees=xgboost")


@each_library
def test_a_mac_without_libomp_is_told_how_to_get_it(monkeypatch, library):
    def refuse(path):
        raise OSError(f"dlopen({path}, 0x0006): Library not loaded: @rpath/libomp.dylib\n  Referenced from: {path}")

    for name in [name for name in sys.modules if name.startswith((library, f"train.boosting.with_{library}"))]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setattr(ctypes.cdll, "LoadLibrary", refuse)
    with pytest.raises(rdzv.RdzvError, match=f"{library} needs it. Run: brew install libomp"):
        use_library(library)


@pytest.mark.parametrize("size", [2, 3])
def test_workers_share_out_the_rows_that_one_would_have(tmp_path, size):
    np.save(rows := tmp_path / "rows.npy", np.arange(101))
    common = {"library": "", "parameters": {}, "seed": 3, "validation": 0.2, "features": [], "classes": 0, "rounds": 1}
    order = GrowRequest(**common, features_file=rows, targets_file=rows)
    shards = [shard(order.model_copy(update={"rank": rank, "size": size})) for rank in range(size)]
    whole = {name: part.targets.tolist() for name, part in shard(order).items()}
    assert (sorted(whole["train"] + whole["val"]), len(whole["val"])) == (list(range(101)), 20)
    for name, targets in whole.items():
        assert sorted(target for each in shards for target in each[name].targets) == targets
