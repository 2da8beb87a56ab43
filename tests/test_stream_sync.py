"""`sync=stream`: its arithmetic and its late reports on two threads, and then faults in a cluster on threads."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch import nn

import rdzv
from rdzv.group.gloo import GlooGroup
from rdzv.sync import modes, streaming
from rdzv.sync.fragments import cut
from rdzv.sync.quantizing import BLOCK, dequantize, quantize, quantized_bytes
from rdzv.sync.streaming import StreamedRounds
from rdzv.worker.cluster.base import Cluster
from tests.in_process import workload
from tests.in_process.run import ThreadRun
from tests.test_faults import add_place
from tests.workload.checker import check_agreement, curves, newest

PATIENCE_SECONDS = 60


class Pair(Cluster):
    """Two workers that never regroup."""

    def __init__(self, folder, rank):
        self.folder, self.rank, self.group = folder, rank, None

    def next_group(self):
        def give_up(seconds):
            assert seconds < PATIENCE_SECONDS

        if self.group:
            raise RuntimeError("A worker was lost.")
        store = dist.FileStore(str(self.folder / "store"), 2)
        self.group = GlooGroup(store, self.rank, ["a", "b"], "127.0.0.1", give_up)
        return self.group


@pytest.fixture
def on_two(tmp_path):
    def run(work, build, steps, sync=None, **options):
        """Gives what `work` returns, or raises, on each worker."""

        def start(rank):
            state, stream = states[rank], rdzv.Sync(mode="stream", **sync or {})
            settings = rdzv.Settings(steps=steps, run="it", sync=stream, directory=tmp_path / str(rank), **options)
            with rdzv.Replica(state, settings, cluster=Pair(tmp_path, rank)) as replica:
                return work(replica, rank, **state)

        states = [torch.manual_seed(0) and build() for _ in range(2)]
        with ThreadPoolExecutor(2) as pool:
            futures = [pool.submit(start, rank) for rank in range(2)]
        return [each.exception() or each.result() for each in futures]

    return run


def zeros():
    return {"model": nn.ParameterDict({"weight": torch.zeros(300, dtype=torch.float64)})}


def descend(model):
    model.weight.data -= model.weight.grad


def losses_in(folder):
    return curves(folder / "runs/it")["train/loss"]


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("count", [0, 1, 3 * BLOCK + 5])
def test_quantizing_misses_by_at_most_half_a_level_of_each_block(bits, count):
    values = torch.randn(count) * 10.0 ** (-8 * (torch.arange(count) // BLOCK))
    values[BLOCK : 2 * BLOCK] = 0
    data = quantize(values, bits)
    assert len(data) == quantized_bytes(count, bits) <= (count + BLOCK) * (bits + 0.5) / 8
    for block, back in zip(values.split(BLOCK), dequantize(data, count, bits).split(BLOCK), strict=True):
        assert all((block - back).abs() <= 1.001 * max(block.abs(), default=0) / (2**bits - 2))


@pytest.mark.parametrize("count", [1, 7, 2000])
def test_fragments_are_equal_and_hold_each_number_once_whatever_the_tensors(count):
    large = torch.zeros(10, 4, 5, 5).contiguous(memory_format=torch.channels_last)
    tensors = {"a": torch.zeros(()), "b": large, "c": torch.zeros(0), "d": torch.zeros(3, dtype=torch.complex64)}
    fragments = cut(tensors, count)
    assert {each.size for each in fragments} <= {1007 // count, 1007 // count + 1}
    for fragment, numbers in zip(fragments, torch.arange(1007.0).split([each.size for each in fragments]), strict=True):
        for span, part in fragment.split(numbers):
            with span.editing(tensors) as values:
                values.add_(part)
    assert large.flatten().tolist() == list(range(1, 1001))
    assert tensors["d"].tolist() == [1001 + 1002j, 1003 + 1004j, 1005 + 1006j]


def test_only_stream_has_its_defaults_and_what_the_user_gives_wins():
    def keys(**given):
        return (sync := rdzv.Sync(**given)).warmup_steps, sync.every, sync.outer_momentum

    assert keys() == keys(mode="diloco") == (200, 64, 0.6) != keys(mode="stream")
    assert keys(mode="stream", warmup_steps=200, every=64, outer_momentum=0.6) == (200, 64, 0.6)
    assert replace(rdzv.Sync(), mode="stream") == rdzv.Sync(mode="stream")
    assert replace(rdzv.Sync(mode="stream", every=32), mode="diloco") == rdzv.Sync(mode="diloco", every=32)
    for key, value in [("bits", 16), ("delay", 0), ("every", 2.5)]:
        with pytest.raises(rdzv.RdzvError, match=f"sync.{key}={value}: it must be"):
            rdzv.Sync(mode="stream", **{key: value})


@pytest.mark.parametrize(("bits", "delay"), [(4, 1), (8, 3)])
def test_the_copies_follow_a_plain_loop_and_end_with_the_same_bits(on_two, monkeypatch, bits, delay):
    monkeypatch.setattr(streaming, "_CHUNK", BLOCK)
    steps, early, shares, rate, decay = 20, 6, [0.75, 0.25], 0.8, 0.5
    gradients = torch.randn(steps, 2, 300, dtype=torch.float64)

    def work(replica, rank, model):
        seen = []
        for step in replica.steps():
            seen.append(model.weight.detach().clone())
            step.backward(model.weight @ gradients[step.number - 1, rank], weight=4 * shares[rank])
            assert step.commit()
            descend(model)
        return torch.stack(seen), replica._mode.state.state_dict(), model.weight.data

    sync = {"every": 5, "early_steps": early, "delay": delay, "bits": bits, "outer_lr": rate, "outer_momentum": decay}
    (first, state, weights), (second, other_state, other_weights) = on_two(work, zeros, steps, sync)
    copies, (anchor, momentum), sent = torch.zeros(2, 300).double(), torch.zeros(2, 300).double(), {}
    for step in range(1, steps):
        copies -= gradients[step - 1]
        if step > delay:
            part, changes = sent[step - delay]
            outer_step = mean = torch.tensor(shares).double() @ changes
            if step - delay > early:
                momentum[part] = decay * momentum[part] + mean
                outer_step = rate * (mean + decay * momentum[part])
            anchor[part] += outer_step
            copies[:, part] += outer_step - changes
        count = 5 if step > early else 4
        part = torch.arange(300).view(count, -1)[(step - early - 1) % count]
        changes = [dequantize(quantize((each - anchor)[part].float(), bits), len(part), bits) for each in copies]
        sent[step] = part, torch.stack(changes).double()
        # A number on the edge between two levels may go either way.
        assert ((torch.stack([first[step], second[step]]) - copies).abs() > 1e-4).sum() <= 4
    torch.testing.assert_close((state, weights), (other_state, other_weights), rtol=0, atol=0)


@pytest.mark.parametrize("delay", [1, 3])
def test_a_worker_trains_on_while_its_peer_is_held_back_and_the_curve_has_the_means(on_two, tmp_path, delay):
    held_at, got_ahead = 4, threading.Event()

    def work(replica, rank, model):
        heard = []
        for step in replica.steps():
            if (rank, step.number) == (1, held_at):
                assert got_ahead.wait(PATIENCE_SECONDS)
            step.backward(0 * model.weight.sum() + step.number + 100 * rank)
            assert step.commit()
            heard.append(step.metrics["loss"] - 50)
            if (rank, step.number) == (0, held_at + delay):
                got_ahead.set()
        return heard

    assert on_two(work, zeros, 9, {"delay": delay}) == [[max(1, number - delay - 1) for number in range(1, 10)]] * 2
    assert losses_in(tmp_path / "0") == [(number, number + 50) for number in range(1, 10)]


def test_each_step_sends_what_its_traffic_says(on_two):
    def work(replica, rank, model):
        sizes = []
        for step in replica.steps():
            if step.number == 3:
                group, start = replica._group, replica._group.start_all_gather
                group.start_all_gather = lambda data, start=start: sizes.append(len(data)) or start(data)
            step.backward(model.weight.sum())
            step.commit()
        return sizes[1::2], modes.traffic_of(model.parameters(), rdzv.Sync(mode="stream"), step=3)

    sizes, traffic = on_two(work, lambda: {"model": nn.Linear(1000, 100)}, steps=8)[0]
    assert sizes == [pytest.approx(traffic.background_bytes, rel=0.001)] * 5
    assert traffic.background_bytes == pytest.approx(100_100 / 4 * 4.5 / 8, rel=0.01)
    assert traffic.round_trips == traffic.summed_bytes == 0


def test_a_repeat_is_a_workers_own_and_long_reports_and_rows_arrive(on_two, tmp_path):
    def work(replica, rank, model):
        numbers = []
        for step in replica.steps():
            numbers.append(step.number)
            is_odd = rank == 1 and numbers.count(step.number) == 1
            metrics = {f"metric {index}": 1 for index in range(300 if step.number == 5 else 0)}
            metrics["rows"] = rdzv.PerSample(torch.tensor([rank + step.number]))
            step.backward(model.weight.sum() * (1e308 if is_odd and step.number == 3 else 1), metrics=metrics)
            if is_odd and step.number == 4:
                step.repeat()
            step.commit(lambda rows: {"sum": rows["rows"].sum()})
        return numbers

    assert on_two(work, zeros, steps=8, loss_scaling=True) == [[*range(1, 9)], [1, 2, 3, 3, 4, 4, 5, 6, 7, 8]]
    found = curves(tmp_path / "0/runs/it")
    assert found["train/sum"] == [(number, 2 * number + 1) for number in range(1, 9)]
    assert found["train/metric 299"] == [(5, 1)]


@pytest.mark.parametrize(("limit", "error"), [(1, None), (0, "Training sample 7 is torn")])
def test_all_learn_of_a_bad_sample(on_two, tmp_path, limit, error):
    def work(replica, rank, model):
        for step in replica.steps():
            found = step.loading.bad_samples.found
            step.loading.try_samples = lambda names, found=found: found.update(dict.fromkeys(names, "is torn."))
            if rank == 1 and step.number in (3, 4):
                found["training sample 7"] = "is torn."
            step.backward(model.weight.sum())
            step.commit()

    for rank, result in enumerate(on_two(work, zeros, steps=8, skip_bad_samples=limit)):
        if error:
            assert error in str(result)
        else:
            assert newest(tmp_path / f"{rank}/runs/it")[0].position.bad_samples == ("training sample 7",)


def test_a_loss_of_nan_on_one_worker_stops_both_and_reaches_no_weights(on_two, tmp_path):
    def work(replica, rank, model):
        for step in replica.steps():
            step.backward(model.weight.sum() * (torch.nan if (rank, step.number) == (1, 4) else 1))
            step.commit()
            descend(model)

    for rank, error in enumerate(on_two(work, zeros, steps=20)):
        assert isinstance(error, rdzv.Diverged) and "NaN at step 4" in str(error)
        assert newest(tmp_path / f"{rank}/runs/it")[1]["weight"].isfinite().all()


def test_an_evaluation_sees_one_model_with_its_buffers_and_each_worker_keeps_its_optimizer(on_two):
    def build():
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    def work(replica, rank, model, optimizer):
        evaluated, generator = [], torch.Generator().manual_seed(rank)
        for step in replica.steps():
            if step.is_evaluation:
                evaluated.append({name: each.clone() for name, each in model.state_dict().items()})
            else:
                step.backward(model(torch.randn(8, 4, generator=generator) + 9 * rank).square().mean(), 1 + rank)
            if step.commit() and not step.is_evaluation:
                optimizer.step()
        return evaluated, optimizer.state[model[2].weight]["exp_avg"]

    (first, moment), (second, other_moment) = on_two(work, build, steps=12, evaluate_every=5)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert [each["1.num_batches_tracked"] for each in first] == [5, 10, 12]
    assert first[0]["1.running_mean"].abs().max() > 1  # those of the busier worker
    assert not torch.equal(moment, other_moment)


def test_one_worker_alone_trains_as_a_plain_loop(tmp_path):
    model, optimizer = workload.build()
    settings = rdzv.Settings(steps=20, sync=rdzv.Sync(mode="stream", early_steps=0), directory=tmp_path)
    with rdzv.Replica({"model": model, "optimizer": optimizer}, settings) as replica:
        for step in replica.steps():
            for piece in step.share(workload.PIECES):
                step.backward(workload.loss_of(model, step.number, piece))
            if step.commit():
                optimizer.step()
    torch.testing.assert_close(model.state_dict(), workload.plain_result(20).weights)


@pytest.fixture
def run(tmp_path, monkeypatch):
    add_place(monkeypatch, StreamedRounds, "_finish", "a fragment's merge")
    add_place(monkeypatch, StreamedRounds, "_average", "a full merge")
    sync = rdzv.Sync(mode="stream", every=8, early_steps=30, delay=2, outer_momentum=0.2)
    with closing(ThreadRun(tmp_path, monkeypatch, sync=sync)) as run:
        yield run


def finish(run, *nodes):
    run.end_soon()
    for node in nodes:
        node.wait()
    check_agreement([run.mac.run_folder, *(node.run_folder for node in nodes)])
    steps, losses = zip(*curves(run.mac.run_folder)["train/loss"], strict=True)
    assert steps == tuple(range(1, run.steps + 1))
    assert min(losses[-10:]) < losses[0] / 2
    for node in run.nodes.values():
        assert "Warning" not in node.output
    steps = [commit.step for commit in nodes[0].commits]
    assert steps == sorted(set(steps))


def test_deaths_at_each_place_and_a_pulled_cable_cost_no_step_and_repeat_none(run):
    a, b, c = run.start("abc")
    for place in ("its own code", "a fragment's merge", "a full merge"):
        c.kill(place)
        a.trains(workers=2, steps=4)
        c.start().trains(workers=3, steps=4)
    b.pull_cable()
    b.etcd.expire_leases()
    a.trains(workers=2, steps=4)
    b.plug_cable()
    b.trains(workers=3, steps=4)
    finish(run, a, b, c)


@pytest.mark.parametrize("is_relayed", [False, True], ids=["gloo", "relay"])
def test_newcomers_leavers_a_death_and_a_resume(run, is_relayed):
    (a,) = run.start("a")
    b = run.node("b").start()
    b.is_cut_off = is_relayed
    b.trains(workers=2, steps=8)
    assert ("Using the relay" in b.output) == is_relayed
    b.order_to_leave()
    b.wait("left")
    assert "The others go on" in b.output and "Regrouping" not in a.output
    b.start().is_cut_off = is_relayed
    b.trains(workers=2, steps=4)
    b.kill("a fragment's merge")
    a.trains(workers=1)
    b.start().trains(workers=2, steps=4)
    for node in (a, b):
        node.order_to_leave()
    for node in (a, b):
        node.wait("left")
    assert run.saved_step == max(node.commits[-1].step for node in (a, b))
    run.start("ab")[0].trains(workers=2, steps=8)
    assert "Resuming from step" in a.output + b.output
    finish(run, a, b)


def test_a_save_merges_nothing_and_the_run_resumes_from_it_when_all_are_lost(run):
    run.settings = replace(run.settings, evaluate_every=None, checkpoint_every_seconds=0.1)
    a, b = run.start("ab")
    merges = [node.at("a full merge", bool) for node in (a, b)]
    reached = a.trains(workers=2)
    a.until(lambda: (run.saved_step or 0) > reached + 10, "a later checkpoint")
    assert not any(each.is_set() for each in merges)
    for node in (a, b):
        node.pull_cable()
    for node in (a, b):
        node.at("its own code", node.die)
    a.etcd.expire_leases(), b.etcd.expire_leases()
    c, d = run.start("cd")
    assert c.commits[0].step > reached + 10
    run.end_soon()
    c.wait(), d.wait()
    check_agreement([run.mac.run_folder, c.run_folder, d.run_folder])
    assert "Warning" not in c.output + d.output
