"""Every operation under `rdzv.init_process_group`, on two workers. As a script, its argument names the device.

tests/test_process_group.py runs the same checks on threads. `place` moves a tensor to the device.
"""

import copy
import sys

import torch
import torch.distributed as dist

import rdzv


def tools(place):
    def of(*values):
        return place(torch.tensor(values, dtype=torch.float64))

    def expect(tensors, values):
        tensors = tensors if isinstance(tensors, list) else [tensors]
        assert all(each.device == of().device for each in tensors)
        assert (found := torch.cat([each.cpu() for each in tensors]).tolist()) == values, found

    return dist.get_rank(), of, expect


def check_what_a_team_has_too(place):
    rank, of, expect = tools(place)
    dist.all_reduce(x := of(rank + 1, 10))
    expect(x, [3, 20])
    dist.broadcast(x := of(rank + 5), src=1)
    expect(x, [6])
    getattr(dist, "all_gather_single", dist.all_gather_into_tensor)(x := of(9, 9), of(rank))
    expect(x, [0, 1])
    getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)(x := of(0), of(1 + rank, 10))
    expect(x, [[3], [20]][rank])
    dist.scatter(x := of(0), [of(7), of(8)] if rank == 0 else None)
    expect(x, [7 + rank])
    dist.barrier()
    for work in [dist.isend(of(rank), 1 - rank), dist.irecv(x := of(9), 1 - rank)]:
        work.wait()
    expect(x, [1 - rank])


def check_other_operations(place):
    rank, of, expect = tools(place)
    dist.all_gather(parts := [of(9), of(9)], of(rank))
    expect(parts, [0, 1])
    dist.reduce_scatter(x := of(0), [of(1 + rank), of(10)])
    expect(x, [[3], [20]][rank])
    dist.all_to_all_single(x := of(9, 9), of(rank, 10 + rank))
    expect(x, [10 * rank, 10 * rank + 1])
    dist.reduce(x := of(4), dst=0)
    dist.gather(of(rank), parts := [of(9), of(9)] if rank == 0 else None)
    if rank == 0:
        expect(x, [8])
        expect(parts, [0, 1])
        dist.send(of(42), dst=1)
        dist.send(of(43), dst=1)
    else:
        dist.recv(x := of(0), src=0)
        sender = dist.recv(y := of(0))
        assert sender == 0
        expect([x, y], [42, 43])
    dist.all_gather_object(names := [None, None], f"worker {rank}")
    assert names == ["worker 0", "worker 1"]


def check_async_work(place):
    rank, of, expect = tools(place)
    work = dist.all_reduce(x := of(rank), dist.ReduceOp.MAX, async_op=True)
    work.wait()
    expect(x, [1])
    x += 1
    work.wait()
    expect(x, [2])
    expect(dist.all_reduce(of(2), async_op=True).get_future().wait(), [4])


def check_sub_groups(place):
    rank, of, expect = tools(place)
    dist.all_reduce(x := of(1), group=dist.new_group([0, 1]))
    expect(x, [2])
    second_alone = dist.new_group([1])
    if rank == 1:
        dist.all_reduce(x, group=second_alone)
        expect(x, [2])


def check_ddp(device):
    rank, generator = dist.get_rank(), torch.Generator().manual_seed(0)
    inputs = torch.rand(3, 2, 2, 4, 5, generator=generator).double()  # by step, rank and micro-batch
    plain = torch.nn.Sequential(torch.nn.Linear(5, 5), torch.nn.Tanh(), torch.nn.Linear(5, 1)).double()
    for parameter in plain.parameters():
        torch.nn.init.uniform_(parameter, -0.4, 0.4, generator)
    own = copy.deepcopy(plain)
    own[0].bias.data += rank  # DDP starts from rank 0's weights
    wrapped = torch.nn.parallel.DistributedDataParallel(own.to(device))
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.01) for model in (plain, wrapped)]
    for batch in inputs:
        (plain(batch).square().sum() / 2).backward()
        with wrapped.no_sync():
            wrapped(batch[rank, 0].to(device)).square().sum().backward()
        wrapped(batch[rank, 1].to(device)).square().sum().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close([each.cpu() for each in wrapped.parameters()], list(plain.parameters()))


CHECKS = [check_what_a_team_has_too, check_other_operations, check_async_work, check_sub_groups]

if __name__ == "__main__":
    device = rdzv.init_process_group(sys.argv[1])
    for check in CHECKS:
        check(lambda tensor: tensor.to(device))
    check_ddp(device)
    dist.barrier()
    print(f"All operations work on {device.type}.")
    dist.destroy_process_group()
