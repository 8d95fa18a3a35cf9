import copy
import ctypes
import inspect
import pickle
import platform
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import lockstep


def values(rank, *shape):
    return torch.randint(1, 9, shape, generator=torch.Generator().manual_seed(rank)).double()


def equal(actual, expected):
    torch.testing.assert_close(actual, expected, check_device=False)


@pytest.fixture(params=["blocking", "async"])
def call(request, world):
    if request.param == "blocking":
        return lambda name, *args: getattr(world, name)(*args)
    return lambda name, *args: getattr(world, f"{name}_async")(*args).wait()


@pytest.mark.parametrize("on_host", [False, True])
def test_each_collective_gives_what_its_definition_does(world, call, on_host):
    size, rank, root = world.size, world.rank, world.size - 1
    device = torch.device("cpu") if on_host else world.device
    every = torch.stack([values(other, size, 3) for other in range(size)])

    def own():
        return every[rank].to(device, copy=True)

    call("barrier")
    equal(call("broadcast", own(), root), every[root])
    for op, reduce in {
        "sum": torch.sum,
        "mean": torch.mean,
        "min": torch.amin,
        "max": torch.amax,
        "product": torch.prod,
    }.items():
        equal(call("all_reduce", own(), op), reduce(every, 0))
    equal(call("reduce", own(), lockstep.Reduce.sum, root), every.sum(0) if rank == root else own())
    assert call("all_gather", own()).device == device
    equal(call("all_gather", own().T), every.mT)
    equal(call("all_gather_into", torch.empty_like(every, device=device), own()), every)
    equal(call("gather", own(), root), every if rank == root else None)
    equal(call("scatter", own() if rank == root else None, root), every[root, rank])
    equal(call("reduce_scatter", own()), every.sum(0)[rank])
    equal(call("reduce_scatter_into", torch.empty(3, device=device), own()), every.sum(0)[rank])
    equal(call("all_to_all", own()), every[:, rank])
    ragged = [every[other, :other] for other in range(size)]
    equal(call("all_gather_ragged", own()[:rank]), ragged)
    equal(call("gather_ragged", own()[:rank], root), ragged if rank == root else [])
    equal(call("all_to_all_ragged", [own()[:to] for to in range(size)]), list(every[:, :rank]))


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.int16, torch.uint32, torch.bfloat16, torch.complex64]
)
def test_types_that_back_ends_lack(world, dtype):
    every = torch.stack([values(rank, 5).remainder(3) for rank in range(world.size)])
    equal(world.all_reduce(every[world.rank].to(dtype), "product"), every.prod(0).to(dtype))


def test_numbers_keep_their_types(world):
    last = world.size - 1
    results = (
        world.all_reduce(2**40),
        world.all_reduce(0.1, "max"),
        world.broadcast(world.rank, last),
    )
    assert [(type(each), each) for each in results] == [
        (int, 2**40 * world.size),
        (float, 0.1),
        (int, last),
    ]
    assert world.all_gather(world.rank) == list(range(world.size))
    assert world.gather(True) == ([True] * world.size if world.rank == 0 else None)
    assert (world.any(world.rank == last), world.all(world.rank == last)) == (True, last == 0)


def test_a_ring_of_sends(world, several):
    before, after = (world.rank - 1) % world.size, (world.rank + 1) % world.size
    sending = world.send_async(values(world.rank, 4).to(world.device), after)
    equal(world.recv(torch.empty(4, device=world.device), before), values(before, 4))
    sending.wait()
    assert sending.is_ready


def test_groups(world):
    half = world.split(world.rank % 2)
    assert half.all_gather(world.rank) == list(range(world.rank % 2, world.size, 2))
    assert (world.subgroup([0]) is None) == (world.rank != 0)
    assert world.node.all_gather(world.node_index) == [world.node_index] * world.local_size
    assert world.all_reduce(int(world.local_rank == 0)) == world.node_count
    assert copy.deepcopy(half) is half
    with pytest.raises(lockstep.Error, match="a group belongs to its process"):
        pickle.dumps(half)


def test_a_mismatch_shows_each_ranks_line(world, several):
    line = inspect.currentframe().f_lineno
    with pytest.raises(lockstep.MismatchError) as caught:
        if world.rank == 0:
            world.barrier()
        else:
            world.all_reduce(torch.zeros(2))
    assert f"rank 0: barrier at test_collectives.py:{line + 3}" in str(caught.value)
    assert f"all_reduce(sum) of float64[2] at test_collectives.py:{line + 5}" in str(caught.value)
    assert isinstance(caught.value, RuntimeError)
    assert pickle.loads(pickle.dumps(caught.value)).kind == "mismatch"
    with pytest.raises(lockstep.MismatchError, match='"é1"'):
        world.barrier(label=f"é{world.rank}")
    assert world.all_reduce(1) == world.size


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (([1.0],), "expected a tensor, got a value of the type list"),
        ((None,), "got none"),
        ((torch.ones(1), "avg"), "expected one of 'sum', 'mean'.*got 'avg'"),
    ],
)
def test_a_bad_argument_on_one_rank_raises_on_all(world, call, arguments, cause):
    last = world.size - 1
    with pytest.raises(lockstep.Error, match=f"rank {last}, in all_reduce.*{cause}") as caught:
        call("all_reduce", *(arguments if world.rank == last else [torch.ones(1)]))
    assert caught.value.ranks == (last,)
    assert world.all_reduce(1) == world.size


def test_other_threads_run_during_a_wait(world, several, folder):
    # Rank 0's barrier can end only after its other thread has written the file.
    signal = folder / "signal"
    if world.rank == 0:
        threading.Timer(0.2, signal.touch).start()
    else:
        while not signal.exists():
            time.sleep(0.01)
    world.barrier()
    assert signal.exists()


def test_autograd_sees_the_differentiable_ones(world):
    every = torch.stack(
        [values(rank, world.size, 2) for rank in range(world.size)]
    ).requires_grad_()
    ranks = range(world.size)
    sum(
        (every.square().sum() + every.sum(0).sin().sum() + every.mean(0)[r].exp().sum()) * (r + 1)
        for r in ranks
    ).backward()
    own = every[world.rank].detach().to(world.device).requires_grad_()
    gathered = lockstep.differentiable.all_gather(own, world)
    ragged = torch.stack(lockstep.differentiable.all_gather_ragged(own, world))
    summed = lockstep.differentiable.all_reduce(own, world)
    part = lockstep.differentiable.reduce_scatter(own, world, "mean")
    (
        ((gathered * ragged).sum() + summed.sin().sum() + part.exp().sum()) * (world.rank + 1)
    ).backward()
    equal(own.grad, every.grad[world.rank])


def test_advice_is_a_warning_at_the_users_line(world, several, recwarn):
    world.all_gather(torch.ones(1, requires_grad=True))
    if world.rank == 0:
        warning = recwarn.pop(lockstep.Warning)
        assert warning.filename == __file__
        assert "lockstep.differentiable.all_gather" in str(warning.message)


def test_a_shared_tensor_is_reduced_like_any_other(world):
    shared = world.allocate_shared((3, 5000))
    assert shared.equal(torch.zeros(3, 5000))
    world.all_reduce(shared.add_(world.rank), "max")
    assert shared.eq(world.size - 1).all()


def test_ints_and_floats_mix(world):
    assert world.all_reduce(0.5 if world.rank == 0 else 1) == world.size - 0.5
    assert world.all_gather(True if world.rank else 2**60) == [2**60] + [1] * (world.size - 1)


def forbid_reading_other_processes():
    """Has the kernel refuse this thread's process_vm_readv, as a container's filter may."""
    number = {"x86_64": 310, "aarch64": 270}[platform.machine()]
    load_call, jump_if_equal, finish, not_permitted, allow = 0x20, 0x15, 0x06, 0x50001, 0x7FFF0000
    steps = [
        (load_call, 0, 0, 0),
        (jump_if_equal, 0, 1, number),
        (finish, 0, 0, not_permitted),
        (finish, 0, 0, allow),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    no_new_privileges, set_seccomp, by_filter = 38, 22, 2
    prctl = ctypes.CDLL(None).prctl
    assert prctl(no_new_privileges, *map(ctypes.c_long, (1, 0, 0, 0))) == 0
    assert prctl(set_seccomp, by_filter, struct.pack("HP", len(steps), ctypes.addressof(code))) == 0


@pytest.mark.parametrize("is_forbidden", [False, True])
def test_large_host_tensors_arrive_with_one_copy_or_two(world, is_forbidden):
    group, size = world.split(0), world.size

    def sent(rank, to, turn):
        return values(100 * rank + 10 * to + turn, 20_011 * ((rank + 2 * to) % 3))

    def work():
        if is_forbidden and world.rank == size - 1:
            forbid_reading_other_processes()
        # The first calls of each kind try both ways.
        for turn in range(4):
            parts = torch.stack([values(rank + turn, 30_011) for rank in range(size)])
            equal(group.all_gather(parts[group.rank]), parts)
            equal(group.scatter(parts), parts[group.rank])
            equal(group.broadcast(parts[group.rank].clone(), size - 1), parts[-1])
            equal(
                group.all_to_all_ragged([sent(group.rank, to, turn) for to in range(size)]),
                [sent(rank, group.rank, turn) for rank in range(size)],
            )

    with ThreadPoolExecutor(1) as thread:
        thread.submit(work).result()
