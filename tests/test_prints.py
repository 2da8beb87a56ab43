"""A worker's prints and its end, on their way to the coordinator."""

import io
import sys
from contextlib import closing
from types import SimpleNamespace

import pytest
from rich.console import Console

import rdzv
from rdzv.base import journal, prints
from rdzv.base.errors import Diverged
from rdzv.base.paths import RunFolder
from rdzv.base.timeouts import timeouts
from rdzv.formats.crash import Crash
from rdzv.formats.hub_messages import StoredRun
from rdzv.formats.metrics import Batch
from rdzv.tools.control.logs import Timeline
from rdzv.tools.control.status import describe
from rdzv.tools.control.tables import MOST_INACTIVE_RUNS, status_view
from rdzv.torchrun.node_log import NodeLog
from tests.harness.processes import until
from tests.in_process.hub import ThreadHub
from tests.in_process.trainers import case
from tests.workload.ordinary import Regression
from train.reporting.progress import Progress


@pytest.fixture
def printed(tmp_path, monkeypatch):
    """Gives the lines that have reached the journal since the last call."""
    monkeypatch.setenv(journal.JOURNAL_VARIABLE, str(tmp_path))
    reader = journal.JournalReader(tmp_path)
    return lambda: [entry.text for entry in reader.new_entries()]


@pytest.mark.parametrize(
    ("writes", "lines"),
    [
        (["a", " b", "\n", "\n", "c\r\nd\r", "\n"], ["a b", "c", "d"]),
        (["\r 1%", "\r50%", "\r", "\x1b[2K\x1b[32m100%\x1b[0m", "\n"], ["100%"]),
        (["\rinner 1", "\x1b[A", "outer\n"], ["outer"]),
        (["x" * 1500] * 3 + ["\n"], ["x" * prints.LONGEST_LINE + "..."]),
        (["caf\xe9 \U0001f600 \udc80\n"], ["caf\xe9 \U0001f600 \udc80"]),
    ],
    ids=["pieces", "a bar", "nested bars", "too long", "any letters"],
)
def test_the_terminal_gets_every_write_and_the_log_gets_whole_lines(printed, writes, lines):
    terminal = io.StringIO(newline="")
    prints.CopiedStream(terminal, prints.FloodLimit()).writelines(writes)
    assert (terminal.getvalue(), printed()) == ("".join(writes), lines)


def test_a_flood_is_counted_and_later_lines_arrive(printed, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(prints, "time", SimpleNamespace(monotonic=lambda: now[0]))
    stream = prints.CopiedStream(io.StringIO(), prints.FloodLimit())
    stream.writelines(["x" * 980 + "\n"] * 1000)
    now[0] += 60
    stream.write("calm\n")
    assert printed() == ["x" * 980] * 200 + ["[800 lines left out, as they came too fast]", "calm"]


def test_under_the_progress_bar_a_print_is_logged_once_and_whole_and_the_bar_is_not(printed, monkeypatch):
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "80"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(prints.atexit, "register", lambda _: None)
    terminal, line = io.StringIO(), "[red]word " * 20 + "end"
    for name in ("stdout", "stderr"):
        monkeypatch.setattr(sys, name, terminal)
    prints.copy_prints()
    bar = Progress(steps=5)
    bar.start()
    prints.copy_prints()  # as a worker does when it joins
    bar.advance(SimpleNamespace(number=1, metrics={"loss": 1}), 8, 1.0, SimpleNamespace(nodes=1))
    print(line)
    bar.stop()
    assert printed() == [line]
    assert terminal.getvalue().count("end") == 1
    assert "step 1/5" in terminal.getvalue()


@pytest.fixture
def mac(tmp_path, monkeypatch):
    monkeypatch.setenv(journal.JOURNAL_VARIABLE, "")  # so that what a NodeLog sets is undone
    monkeypatch.setattr(timeouts, "metrics_interval", 0.01)
    monkeypatch.setattr(timeouts, "retry", 0.01)
    with closing(ThreadHub(tmp_path)) as hub:
        route = hub.new_route()
        yield SimpleNamespace(
            route=route,
            hub=route.client,
            causes=lambda: {run.name: run.cause for run in describe([], [], route.client.runs())},
            log=lambda run: [entry.split(maxsplit=3)[3] for entry in Timeline(route.client, None).new_entries([run])],
        )


def test_each_job_of_a_sweep_gets_its_own_prints_and_crash_though_the_coordinator_was_away(mac):
    mac.route.disconnect()
    log = NodeLog(mac.hub, "grid")
    for job, error in {"grid,1": Diverged("NaN"), "grid,2": SystemExit(130)}.items():
        journal.note("printed", f"building {job}")
        journal.note("joined", job, 10)
        journal.note("printed", "training \udc80")
        journal.note("left", journal.cause_of(error))
    mac.route.reconnect()
    log.close(None)
    assert mac.causes() == {"grid,1": "NaN", "grid,2": None}
    assert mac.log("grid,2") == ["building grid,2", "training \\udc80"]


def test_a_crash_stands_until_the_run_goes_on_or_a_node_starts_or_stops_in_order(mac):
    def crash():
        log = NodeLog(mac.hub, "it")
        log.workers_failed("Worker 0 was killed by SIGKILL", is_final=True)
        log.close(None)
        assert mac.causes() == {"it": "Worker 0 was killed by SIGKILL"}

    points = [("loss", 3, 1.0, 1.0)]
    crash()
    mac.hub.record("it", Batch(worker="b", recipe="a", points=points, is_leftover=True))
    assert mac.causes()["it"]
    mac.hub.record("it", Batch(worker="b", recipe="a", points=points))
    assert mac.causes() == {"it": None}

    crash()
    restarting = NodeLog(mac.hub, "it")
    until(lambda: mac.causes() == {"it": None}, "the start to be noted")
    journal.note("joined", "it", 10)
    journal.note("left", journal.cause_of(KeyError("bug")))
    until(lambda: mac.causes() == {"it": "KeyError: 'bug'"}, "the crash")
    restarting.workers_failed("Worker 0 exited with code 1", is_final=False)
    restarting.close(None)  # Ctrl-C
    assert mac.causes() == {"it": None}


def test_a_node_that_gives_up_says_why_and_one_that_never_joined_leaves_no_run(mac):
    NodeLog(mac.hub, "quiet").close(None)
    NodeLog(mac.hub, "none").close(rdzv.RdzvError("Gave up"))
    assert mac.causes() == {"failed-starts": "Gave up"}


class NeverBetter(Regression):
    def loss(self, model, batch):
        loss, metrics = super().loss(model, batch)
        return loss if model.training else loss * 0, metrics


def test_a_run_that_stopped_early_shows_as_finished(mac, train_here, tmp_path):
    output = train_here(*case(NeverBetter), "trainer.patience=1", f"output_dir={tmp_path}")
    assert "finished, at step 8. It stopped early" in output
    assert [(run.state, run.step, run.steps) for run in describe([], [], mac.hub.runs())] == [("finished", 8, 12)]


def stored(name, checkpoint, crash=None):
    return StoredRun(name=name, checkpoint=checkpoint, steps=30, validation=None, size_bytes=0, crash=crash)


@pytest.mark.parametrize(
    ("checkpoint", "steps", "state"),
    [(9, 30, "crashed"), (30, 0, "finished"), (30, 30, "finished"), (30, 60, "crashed")],
)
def test_a_finished_run_has_crashed_only_if_it_was_being_extended(checkpoint, steps, state):
    assert describe([], [], [stored("it", checkpoint, Crash(node="pc", cause="x", steps=steps))])[0].state == state


@pytest.mark.parametrize("others", [0, MOST_INACTIVE_RUNS])
def test_a_cause_stays_text_and_shows_among_any_number_of_runs(tmp_path, capsys, others):
    folder = RunFolder(tmp_path, "it")
    Crash(node="pc", cause="[red]\x1b[2J\udc80<b>\nit: training" + " x" * 5000).write(folder)
    runs = [stored("it", 9, Crash.read(folder)), *(stored(f"old{number}", 30) for number in range(others))]
    Console().print(status_view(describe([], [], runs)))
    output = capsys.readouterr().out
    assert "it crashed on pc: [red]\\x1b[2J\\udc80<b>\n    it: training" in output
    assert len(output) < 3000
