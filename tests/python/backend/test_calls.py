"""c10d's calls, against what one process computes from every rank's data."""

import datetime
import functools
import inspect
import os
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp
from torch.testing import assert_close

import lockstep

FOLDS = {
    "SUM": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


@pytest.fixture
def data(device):
    """What a rank has."""

    def of(rank, *shape, dtype=torch.int64):
        generator = torch.Generator().manual_seed(rank)
        return torch.randint(1, 9, shape, generator=generator).to(device, dtype)

    return of


def line():
    return sys._getframe(1).f_lineno


@pytest.mark.parametrize("name", [*FOLDS, "AVG"])
def test_reductions(name, data, rank, size):
    op, parts = getattr(ReduceOp, name), [data(r, size, 5) for r in range(size)]
    expected = functools.reduce(FOLDS[name], parts) if name in FOLDS else sum(parts) // size
    everywhere, at_root, part = parts[rank].clone(), parts[rank].clone(), data(9, 5)
    works = [
        dist.all_reduce(everywhere, op, async_op=True),
        dist.reduce(at_root, size - 1, op, async_op=True),
        dist.reduce_scatter(part, list(parts[rank]), op, async_op=True),
    ]
    for work in works:
        work.wait()
    assert_close(everywhere, expected)
    assert_close(at_root, expected if rank == size - 1 else parts[rank])
    assert_close(part, expected[rank])


def test_averages_and_factors(data, rank, size):
    parts = [data(r, size * 2, dtype=torch.float64) for r in range(size)]
    mean, scaled, own = parts[rank].clone(), parts[rank].new_empty(2), parts[rank].clone()
    dist.all_reduce(mean, ReduceOp.AVG)
    dist.reduce_scatter_tensor(scaled, own, dist._make_nccl_premul_sum(0.25))
    assert_close(mean, sum(parts) / size)
    assert_close(scaled, sum(parts).view(size, 2)[rank] / 4)
    assert_close(own, parts[rank])
    dist.all_reduce(own, dist._make_nccl_premul_sum(own.new_full((1,), 0.5)))
    assert_close(own, sum(parts) / 2)


def test_shapes_and_strides_may_differ(data, rank, size):
    tensor = data(rank, 2, 3) if rank == 0 else data(rank, 6).repeat_interleave(2)[::2]
    dist.all_reduce(tensor)
    assert_close(tensor.flatten(), sum(data(r, 6) for r in range(size)))


def test_devices_may_differ(data, rank, size):
    tensor = data(rank, 3).cpu() if rank == 0 else data(rank, 3)
    dist.all_reduce(tensor)
    assert_close(tensor.cpu(), sum(data(r, 3) for r in range(size)).cpu())


def test_autograd_sees_no_change(device):
    weight = torch.ones(2, device=device, requires_grad=True)
    buffer = torch.ones(2, device=device)
    loss = (weight * buffer).sum()
    dist.broadcast(buffer, 0)
    loss.backward()
    assert_close(weight.grad, buffer)


def test_sparse_sums(rank, size):
    dense = [torch.eye(4)[r].outer(torch.ones(2)) * (r + 1) for r in range(size)]
    tensor = dense[rank].to_sparse(1)
    dist.all_reduce(tensor)
    assert_close(tensor.to_dense(), sum(dense))


@pytest.mark.parametrize("order", ["ascending", "reversed"])
def test_parts_follow_the_groups_order(order, data, size):
    if order == "reversed" and "sort_ranks" not in inspect.signature(dist.new_group).parameters:
        pytest.skip("this PyTorch sorts a group's ranks")
    options = {"ranks": list(range(size))[::-1], "sort_ranks": False} if order == "reversed" else {}
    group = dist.new_group(**options)
    rank, root = dist.get_rank(group), dist.get_global_rank(group, 0)
    parts = torch.stack([data(r, size, 2) for r in range(size)])
    own, whole, part = parts[rank], torch.zeros_like(parts), torch.zeros_like(parts[0, 0])

    dist.all_gather_into_tensor(whole.view(-1, 2), own, group)
    assert_close(whole, parts)
    dist.all_gather(list(whole.zero_()), own, group)
    assert_close(whole, parts)
    whole.zero_()
    dist.gather(own, list(whole) if rank == 0 else None, root, group)
    assert_close(whole, parts * (rank == 0))
    dist.scatter(part, list(own) if rank == 0 else None, root, group)
    assert_close(part, parts[0, rank])
    dist.reduce_scatter_tensor(part, own.flatten(), group=group)
    assert_close(part, parts.sum(0)[rank])
    dist.all_to_all_single(whole[0], own, group=group)
    assert_close(whole[0], parts[:, rank])
    dist.destroy_process_group(group)


def test_uneven_parts(data, rank, size):
    gathered = [data(9, r, 2) for r in range(size)]
    dist.all_gather(gathered, data(rank, rank, 2))
    assert_close(gathered, [data(r, r, 2) for r in range(size)])

    part = data(9, rank + 1)
    dist.reduce_scatter(part, [data(rank, r + 1) for r in range(size)])
    assert_close(part, sum(data(r, rank + 1) for r in range(size)))

    # Rank 0 sends and gets equal parts, and says so with no sizes.
    counts = [[1 + sender * receiver for receiver in range(size)] for sender in range(size)]
    sent = [data(r, sum(counts[r]), 2) for r in range(size)]
    received = torch.empty_like(sent[rank])
    dist.all_to_all_single(received, sent[rank], *[counts[rank] if rank else None] * 2)
    assert_close(received, torch.cat([sent[r].split(counts[r])[rank] for r in range(size)]))


def test_objects(rank, size):
    gathered = [None] * size
    dist.all_gather_object(gathered, {"name": "é" * rank})
    assert gathered == [{"name": "é" * r} for r in range(size)]
    own = [None]
    dist.scatter_object_list(own, gathered if rank == 0 else None)
    assert own == [gathered[rank]]


def test_coalescing(data, device, rank, size):
    tensors = [data(rank, 2), data(rank, 3)]
    with dist._coalescing_manager(device=device, async_ops=True) as manager:
        for tensor in tensors:
            dist.all_reduce(tensor)
    manager.wait()
    assert_close(tensors, [sum(data(r, n) for r in range(size)) for n in (2, 3)])


def test_functional_collectives(data, rank, size):
    group, own = dist.group.WORLD, [data(rank, size), data(rank, 2 * size)]
    everyone = [[data(r, n * size) for r in range(size)] for n in (1, 2)]
    gathered = functional.all_gather_into_tensor_coalesced(own, group)
    assert_close([part + 0 for part in gathered], [torch.cat(parts) for parts in everyone])
    scattered = functional.reduce_scatter_tensor_coalesced(own, "sum", [0, 0], group)
    assert_close([part + 0 for part in scattered], [sum(p).chunk(size)[rank] for p in everyone])


def test_an_asynchronous_call_does_not_wait(data, folder, rank, size, several):
    tensor = data(rank, 2)
    while rank != 0 and not (folder / "started").exists():
        time.sleep(0.01)
    work = dist.all_reduce(tensor, async_op=True)
    if rank == 0:
        assert not work.is_completed()
        with pytest.raises(lockstep.CommunicationError, match="longer timeout"):
            work.wait(datetime.timedelta(milliseconds=20))
        (folder / "started").touch()
    assert_close(work.get_future().wait(), [sum(data(r, 2) for r in range(size))])


def test_a_callbacks_calls_come_right_after_its_own(data, rank, size):
    def sum_again(future):
        doubled = future.value()[0].repeat(2)
        return dist.all_reduce(doubled, async_op=True).get_future().wait()[0]

    futures = []
    for count in range(1, 30):
        time.sleep(0.002 * (count % size == rank))
        futures.append(
            dist.all_reduce(data(rank, count), async_op=True).get_future().then(sum_again)
        )
    for count, future in enumerate(futures, 1):
        assert_close(future.wait(), sum(data(r, count) for r in range(size)).repeat(2) * size)


def test_groups_and_threads_may_go_in_any_order(rank, size):
    groups = [dist.new_group() for _ in range(3)]
    tensors = [torch.ones(1), torch.ones(2)]
    first, second = (0, 1) if rank == 0 else (1, 0)

    def come_late():
        dist.barrier(groups[2])
        time.sleep(1.5)
        dist.all_reduce(tensors[second], group=groups[second])

    later = threading.Thread(target=come_late)
    later.start()
    dist.all_reduce(tensors[first], group=groups[first])
    later.join()
    assert_close(tensors, [torch.ones(1) * size, torch.ones(2) * size])


def test_messages_pair_by_tag(data, rank, several):
    if rank == 0:
        works = [dist.isend(data(tag, tag + 1), 1, tag=tag) for tag in range(3)]
        for work in works:
            work.wait()
    elif rank == 1:
        for tag in 2, 0, 1:
            dist.recv(tensor := data(9, tag + 1), 0, tag=tag)
            assert_close(tensor, data(tag, tag + 1))


def test_a_receive_goes_on_without_a_wait(data, rank, size, several):
    tensors = [data(9, 2) for _ in range(size - 1)]
    works = [dist.irecv(tensor) for tensor in tensors] if rank == 0 else []
    if rank != 0:
        dist.send(data(rank, 2), 0)
    dist.barrier()
    for work, tensor in zip(works, tensors, strict=False):
        work.wait()
        assert_close(tensor, data(work._source_rank(), 2))
    assert rank != 0 or sorted(work._source_rank() for work in works) == list(range(1, size))


def test_a_batch_of_messages_with_one_to_itself(data, rank, size):
    received = [data(9, 70_000) for _ in range(size)]
    calls = [dist.P2POp(dist.isend, data(rank, 70_000), peer) for peer in range(size)]
    calls += [dist.P2POp(dist.irecv, received[peer], peer) for peer in range(size)]
    for work in dist.batch_isend_irecv(calls):
        work.wait()
    assert_close(received, [data(r, 70_000) for r in range(size)])


def test_a_mismatch_names_each_ranks_line(device, rank, several):
    with pytest.raises(lockstep.MismatchError) as raised:
        first = line()
        if rank == 0:
            dist.all_reduce(torch.ones(2, 3, device=device))
        else:
            dist.broadcast(torch.ones(4, device=device), 0)
    assert f"all_reduce(sum) of float64[2, 3] at test_calls.py:{first + 2}" in str(raised.value)
    assert f"broadcast(root 0) of float64[4] at test_calls.py:{first + 4}" in str(raised.value)
    dist.barrier()


def test_a_bad_argument_raises_on_every_rank(data, rank, size, several):
    with pytest.raises(
        lockstep.Error, match=r"rank 1.*expected a tensor with \d parts of int64\[2"
    ):
        dist.all_gather_into_tensor(data(0, 2 * size + (rank == 1)), data(0, 2))
    with pytest.raises(
        lockstep.Error, match=r"rank 1.*expected int64\[2\] from rank 0, got int64\[1"
    ):
        dist.all_to_all([data(0, 1 + (rank == 1)) for _ in range(size)], list(data(0, size, 1)))
    if rank < 2:
        with pytest.raises(lockstep.MismatchError, match=r"send to rank 1 of int64\[1\]"):
            (dist.recv if rank else dist.send)(data(0, rank + 1), 1 - rank)


def test_two_ranks_that_both_receive_are_named(rank, several):
    pair = dist.new_group([0, 1])
    if rank < 2:
        with pytest.raises(lockstep.CommunicationError, match="rank 1 waits in recv from rank 0"):
            dist.recv(torch.ones(1), 1 - rank, pair)
    time.sleep(1)  # Until the other has heard of it too.
    dist.barrier()


def test_a_timeout_names_the_missing_rank(rank, several):
    group = dist.new_group([0, 1], timeout=datetime.timedelta(seconds=0.3))
    if rank == 0:
        with pytest.raises(lockstep.CommunicationError, match=r"waited 0.3 s for rank 1"):
            dist.all_reduce(torch.ones(1), group=group, async_op=True).wait()
    dist.barrier()


def test_a_world_shares_the_job(rank, size):
    with lockstep.World() as world:
        assert world.all_gather(rank) == list(range(size))
    dist.barrier()


def test_dimensions_may_be_merged_but_not_moved(data, rank, size, several):
    dist.all_reduce(tensor := data(0, 2, 3, 4).view((6, 1, 4) if rank else (2, 3, 4)))
    assert_close(tensor.flatten(), data(0, 24) * size)
    for call in dist.all_reduce, functools.partial(dist.broadcast, src=0):
        with pytest.raises(lockstep.MismatchError, match=r"(?s)int64\[2, 3\].*int64\[3, 2\]"):
            call(data(0, 3, 2) if rank else data(0, 2, 3))


def test_a_threads_first_call_may_come_late(rank, several):
    pair, tensor = dist.new_group([0, 1]), torch.zeros(1)
    if rank == 0:
        late = threading.Timer(1.5, dist.send, (torch.ones(1), 1, pair))
        late.start()
        dist.recv(tensor, 1, pair)
        late.join()
    elif rank == 1:
        dist.recv(tensor, 0, pair)
        dist.send(tensor, 0, pair)
    assert tensor.item() == (rank < 2)


def test_the_deadline_of_a_send_runs_from_its_wait(rank, several):
    pair = dist.new_group([0, 1], timeout=datetime.timedelta(seconds=0.7))
    tensor = torch.full((1,), 7 - rank)
    sending = dist.isend(tensor, 1, pair) if rank == 0 else None
    time.sleep(1.2)
    dist.barrier()
    if rank == 0:
        sending.wait()
    elif rank == 1:
        dist.recv(tensor, 0, pair)
        assert tensor.item() == 7


def test_a_receive_whose_sender_has_given_up_times_out_too(rank, several):
    # After half a second, the ranks would find that they wait for each other.
    pair = dist.new_group([0, 1], timeout=datetime.timedelta(seconds=0.3))
    for turn, call in enumerate((dist.send, dist.recv)):
        if rank == turn:
            with pytest.raises(lockstep.CommunicationError, match=r"waited 0\.3 s"):
                call(torch.ones(1), 1 - rank, pair)
        dist.barrier()


def test_a_missing_rank_was_last_seen_in_its_asynchronous_call(rank, several):
    group = dist.new_group(timeout=datetime.timedelta(seconds=1.5))
    dist.all_reduce(torch.ones(1), async_op=True).wait()
    if rank == 0:
        with pytest.raises(
            lockstep.CommunicationError, match="last seen in all_reduce at test_calls"
        ):
            dist.barrier(group)
    else:
        time.sleep(2)
    dist.barrier()


def test_a_librarys_call_is_reported_with_the_users_line(rank, several):
    torchmetrics = pytest.importorskip("torchmetrics")
    expected = rf"test_calls.py:{line() + 3}, through torchmetrics/utilities/distributed.py:\d+"
    with pytest.raises(lockstep.MismatchError, match=expected):
        if rank == 0:
            torchmetrics.utilities.distributed.gather_all_tensors(torch.ones(1))
        else:
            dist.all_reduce(torch.ones(1))


def test_a_barrier_may_name_the_local_rank_where_gpus_are_shared(device, rank):
    if device.type != "cuda":
        pytest.skip("needs a GPU")
    dist.barrier(device_ids=[rank])
    assert torch.cuda.current_device() == device.index


def test_split_group(data, device, rank, size):
    if device.type == "cpu" and torch.accelerator.current_accelerator() is not None:
        pytest.skip("PyTorch would bind the group to a GPU")
    if device.type == "cpu" and torch.__version__ < "2.16":
        pytest.skip("older releases of PyTorch split only a group that is bound to a GPU")
    if device.type == "cuda":
        dist.group.WORLD.bound_device_id = device
    try:
        parts = [list(range(size))[:1], list(range(size))[1:]] if size > 1 else [[0]]
        group = dist.split_group(split_ranks=parts)
        dist.all_reduce(tensor := data(rank, 2), group=group)
        assert_close(tensor, sum(data(r, 2) for r in parts[rank > 0]))
        dist.new_group([0])
    finally:
        dist.group.WORLD.bound_device_id = None


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_differentiable_gather_into_one_tensor(device, rank, size):
    from torch.distributed.nn.functional import _all_gather_base

    own = torch.ones(2, 3, device=device, requires_grad=True)
    whole = _all_gather_base(own.new_empty(2 * size, 3), own, dist.group.WORLD)
    (whole.view(size, 6).sum(1) * torch.arange(size, device=device)).sum().backward()
    assert_close(own.grad, torch.full_like(own, rank * size))


def test_destroyed_groups_leave_nothing_behind(data, several):
    def after_a_group():
        group = dist.new_group()
        dist.all_reduce(data(0, 2), group=group)
        dist.irecv(data(0, 2), group=group)
        dist.destroy_process_group(group)
        return len(os.listdir("/proc/self/task")), Path("/proc/self/maps").read_text().count(
            "memfd:"
        )

    first, *_, last = [after_a_group() for _ in range(12)][2:]
    assert all(now <= before + 6 for before, now in zip(first, last, strict=True)), (first, last)


def test_calls_within_an_open_step_of_data_parallel(data, device, rank, size):
    with lockstep.World() as world:
        model = torch.nn.Linear(3, 2, bias=False).to(device)
        parallel = lockstep.DataParallel(model, world, bucket_bytes=16)
        parallel.accumulate(model(torch.ones(1, 3, device=device)).sum(), 1)
        tensors = [data(rank, 5), data(rank, 2)]
        works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
        parallel.backward(model(torch.full((1, 3), rank + 0.0, device=device)).sum(), 1)
        works.append(dist.all_reduce(tensors[0], async_op=True))
        for work in works:
            work.wait()
        totals = [sum(data(r, count) for r in range(size)) for count in (5, 2)]
        assert_close(tensors, [totals[0] * size, totals[1]])
        assert_close(model.weight.grad, torch.full_like(model.weight, (size + 1) / 4))


def test_all_to_all_between_two_views_of_one_array(data):
    rank, size = dist.get_rank(), dist.get_world_size()
    # The first calls of each kind try both ways of copying.
    for _ in range(4):
        array = data(rank, size, 20_011).cpu().numpy()
        dist.all_to_all_single(torch.from_numpy(array), torch.from_numpy(array))
        expected = torch.stack([data(other, size, 20_011)[rank] for other in range(size)])
        assert_close(torch.from_numpy(array), expected.cpu())
