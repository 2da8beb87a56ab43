"""The relay's operations, with the workers and the hub on threads. tests/test_networks.py trains through it."""

import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import torch

from rdzv.base.errors import GenerationBroken
from rdzv.formats.relay_frames import ITEM_BYTES, PIECE_BYTES
from rdzv.group.relay import RelayGroup
from rdzv.group.transfer import broadcast_tensors
from rdzv.server.hub import relay
from tests.in_process.hub import ThreadHub, client_at


@pytest.fixture
def hub(tmp_path):
    with closing(ThreadHub(tmp_path)) as server:
        yield client_at(server.port)


@pytest.fixture
def on_three(hub):
    def give_up(seconds):
        assert seconds < 60

    def run(work):
        room = secrets.token_hex(6)

        def start(rank):
            group = RelayGroup(hub, room, rank, list("abc"), give_up)
            try:
                return work(group)
            finally:
                group.close()

        with ThreadPoolExecutor(3) as pool:
            return list(pool.map(start, range(3)))

    return run


def test_it_sums_every_type_copies_and_transfers(on_three):
    terms = 20 * torch.rand(3, 4 * PIECE_BYTES + 3, dtype=torch.float64)
    terms[0, :2] = torch.tensor([torch.inf, torch.nan])
    types = [getattr(torch, name) for name in ITEM_BYTES]

    def typed(values, dtype):
        return (values if dtype.is_floating_point else values[..., 2:]).to(dtype, copy=True)

    def work(group):
        sums, mine = [typed(terms[group.rank], dtype) for dtype in types], torch.tensor(group.rank)
        for tensor in [*sums, torch.zeros(0)]:
            group.start_sum(tensor)
        group.start_transfer(mine, 2, 0)
        group.wait()
        copied = broadcast_tensors(group, 1, {"x": terms} if group.rank == 1 else None)["x"]
        return sums, copied, group.gather(mine.item())

    for sums, copied, transferred in on_three(work):
        for total, dtype in zip(sums, types, strict=True):
            a, b, c = typed(terms, dtype).float() if dtype == torch.bfloat16 else typed(terms, dtype)
            torch.testing.assert_close(total, (a + b + c).to(dtype), rtol=0, atol=0, equal_nan=True)
        torch.testing.assert_close(copied, terms, rtol=0, atol=0, equal_nan=True)
        assert transferred == [2, 1, 2]


def test_a_worker_that_leaves_or_disagrees_ends_the_wait_of_all_and_frees_the_room(on_three, monkeypatch, caplog):
    def leave(group):
        group.gather(None)
        if group.rank:
            with pytest.raises(GenerationBroken):
                group.gather(None)

    def disagree(group):
        group.start_sum(torch.zeros(1 + group.rank))
        with pytest.raises(GenerationBroken):
            group.wait()

    monkeypatch.setattr(relay, "MOST_ROOMS", 1)  # so each group needs the room of the one before it
    on_three(leave)
    on_three(disagree)
    assert on_three(lambda group: group.gather(group.rank)) == [[0, 1, 2]] * 3
    assert "Traceback" not in caplog.text
