"""torch's process group, for a plain script and for a Team. The workers are threads, connected by Gloo."""

import sys
import threading
from concurrent.futures import FIRST_EXCEPTION, wait
from contextlib import closing, contextmanager, nullcontext, suppress
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.multi_threaded_pg import ThreadLocalWorld
from torch.utils._pytree import tree_leaves

import rdzv
from rdzv.base.errors import GenerationBroken
from rdzv.base.threads import in_background
from rdzv.group import backend, gloo
from rdzv.group.backend import as_default_process_group
from rdzv.group.gloo import GlooGroup
from rdzv.group.launcher import Meeting
from tests.harness.processes import until
from tests.workload import collectives

NODES = ["a", "b"]


class OffHost(torch.Tensor):
    """Passes for a GPU's tensor, so it has to be staged."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cpu = False


def off_host(tensor):
    return tensor.as_subclass(OffHost)


class HostOnlyGloo:
    connect = staticmethod(gloo.gloo_group)

    def __init__(self, *arguments):
        self._gloo = self.connect(*arguments)

    def __getattr__(self, name):
        def call(*arguments, **options):
            assert not any(isinstance(each, OffHost) for each in tree_leaves(arguments)), f"{name} was not staged"
            return getattr(self._gloo, name)(*arguments, **options)

        return call


@pytest.fixture
def on_two(tmp_path, monkeypatch):
    """Calls `work(rank, store)` on two threads. Each has its own default process group, as a process would."""

    def run(work):
        stores = [dist.FileStore(str(tmp_path / "store"), -1) for _ in NODES]  # Windows has no HashStore
        futures = [in_background(partial(work, rank, store), "worker") for rank, store in enumerate(stores)]
        for future in wait(futures, 60, FIRST_EXCEPTION).done:
            future.result()
        return [future.result(0) for future in futures]

    monkeypatch.setattr(gloo, "gloo_group", HostOnlyGloo)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    monkeypatch.setattr(dist.distributed_c10d, "_world", ThreadLocalWorld())
    torch._C._distributed_c10d._set_thread_isolation_mode(True)
    yield run
    torch._C._distributed_c10d._set_thread_isolation_mode(False)


@pytest.fixture
def as_script(on_two, monkeypatch):
    own = threading.local()
    monkeypatch.setattr(
        backend, "meet", lambda offer, *_: Meeting(own.store, own.rank, NODES, [offer, offer], "127.0.0.1")
    )

    def start(work, rank, store):
        own.rank, own.store = rank, store
        rdzv.init_process_group("cpu")
        work()
        dist.barrier()
        dist.destroy_process_group()

    return lambda work: on_two(partial(start, work))


@pytest.fixture
def as_team(on_two):
    def start(work, check, paused, rank, store):
        with (
            closing(GlooGroup(store, rank, NODES, "127.0.0.1", check)) as group,
            as_default_process_group(group, paused),
        ):
            return work()

    return lambda work, check=bool, paused=nullcontext: on_two(partial(start, work, check, paused))


@pytest.mark.parametrize("place", [torch.clone, off_host], ids=["on the host", "staged"])
def test_a_plain_script_has_every_operation_async_work_and_sub_groups(as_script, place):
    def work():
        for check in collectives.CHECKS:
            check(place)

    as_script(work)


def test_ddp_trains_as_one_process_would(as_script):
    as_script(lambda: collectives.check_ddp("cpu"))


def test_a_plain_scripts_operation_returns_before_its_peer_has_started_it(as_script):
    has_returned = threading.Event()

    def work():
        tensor = off_host(torch.ones(1))
        if dist.get_rank() == 0:
            pending = dist.all_reduce(tensor, async_op=True)
            assert not pending.is_completed()
            has_returned.set()
            until(pending.is_completed, "the sum")
        else:
            assert has_returned.wait(30)
            dist.all_reduce(tensor)
        assert tensor.item() == 2

    as_script(work)


def test_a_plain_script_is_told_what_it_lacks(as_script):
    def work():
        with pytest.raises(rdzv.RdzvError, match=r"lacks a coalesced all_gather\. docs/devices\.md"):
            dist.group.WORLD.allgather_into_tensor_coalesced([torch.ones(2)], [torch.ones(1)])

    as_script(work)


@pytest.mark.parametrize("place", [torch.clone, off_host], ids=["on the host", "staged"])
def test_a_team_has_its_operations(as_team, place, monkeypatch):
    monkeypatch.setattr(OffHost, "detach", lambda tensor: tensor, raising=False)  # torch's own would drop the class
    as_team(lambda: collectives.check_what_a_team_has_too(place))


def test_a_team_fills_strided_tensors_and_coalesced_lists(as_team):
    def work():
        rank, group = dist.get_rank(), dist.group.WORLD
        table = torch.full([2, 3], rank + 1.0)
        dist.all_reduce(table[:, 0])
        dist.broadcast(table[:, 1], src=1)
        dist.scatter(table[:, 2], list(torch.tensor([[7.0, 8], [7, 8]]).T) if rank == 0 else None)
        assert table.tolist() == [[3, 2, 7 + rank]] * 2

        gathered, sums = torch.zeros(2, 2), torch.zeros(2, 1)
        group.allgather_into_tensor_coalesced(list(gathered), list(torch.tensor([[1.0], [5]]) + rank)).wait()
        group.reduce_scatter_tensor_coalesced(list(sums), list(gathered)).wait()
        assert gathered.tolist() == [[1, 2], [5, 6]]
        assert sums.tolist() == [[2 + 2 * rank], [10 + 2 * rank]]

    as_team(work)


def test_a_team_is_told_what_it_lacks_and_gets_torchs_state_back(on_two):
    def work(rank, store):
        with (
            closing(GlooGroup(store, rank, NODES, "127.0.0.1", bool)) as group,
            as_default_process_group(group, nullcontext),
        ):
            with pytest.raises(rdzv.RdzvError, match=r"lacks reduce\. docs/own-loop\.md"):
                dist.reduce(torch.ones(1), dst=0)
            with pytest.raises(rdzv.RdzvError, match="can sum, but has no other reduction"):
                dist.all_reduce(torch.ones(1), dist.ReduceOp.MAX)
            dist.barrier()
            with pytest.raises(rdzv.RdzvError, match="must have all workers"):
                dist.new_group([rank])
        return dist.is_initialized()

    excepthook = sys.excepthook
    assert on_two(work) == [False, False]
    assert sys.excepthook is excepthook


@pytest.mark.parametrize("operation", [dist.all_reduce, partial(dist.recv, src=1)], ids=["collective", "message"])
def test_a_team_abandons_its_wait_for_a_lost_peer_whatever_torch_makes_of_the_error(on_two, operation):
    is_paused, has_given_up = threading.Event(), threading.Event()

    @contextmanager
    def paused():
        is_paused.set()
        yield
        is_paused.clear()

    def check(_):
        if is_paused.is_set():
            raise GenerationBroken("b was lost")

    def job():
        try:
            operation(torch.ones(1))
        except GenerationBroken as error:
            raise RuntimeError("an error of torch's own") from error

    def work(rank, store):
        with closing(GlooGroup(store, rank, NODES, "127.0.0.1", check if rank == 0 else bool)) as group:
            if rank == 0:
                with pytest.raises(GenerationBroken, match="b was lost"), as_default_process_group(group, paused):
                    job()
                has_given_up.set()
            assert has_given_up.wait(30)

    on_two(work)


def test_groups_that_connect_at_once_are_all_kept_and_a_spent_one_is_freed(tmp_path, monkeypatch):
    def connect(name):
        return GlooGroup(dist.FileStore(str(tmp_path / name), 1), 0, ["a"], "127.0.0.1", bool)

    monkeypatch.setattr(gloo, "_groups", [])
    spent, freed, both_are_looking = connect("spent"), [], threading.Barrier(2)

    def is_spent():
        """Holds the first thread here, to give the second its chance to look at the same list."""
        with suppress(threading.BrokenBarrierError):
            both_are_looking.wait(0.3)
        return True

    spent._is_spent = is_spent
    monkeypatch.setattr(threading, "Timer", lambda _, __, arguments: threading.Thread(target=freed.append(arguments)))
    groups = [future.result(30) for future in [in_background(partial(connect, name), name) for name in NODES]]
    assert set(gloo._groups) == set(groups)
    assert freed == [[spent, "_gloo"]]
