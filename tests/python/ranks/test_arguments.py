"""Arguments of a wrong type."""

import re

import numpy as np
import pytest
import torch

import lockstep


def parallel(world, **options):
    return lockstep.DataParallel(torch.nn.Linear(1, 1).to(world.device), world, **options)


def scaled(world, interval):
    return parallel(world, loss_scaling=lockstep.LossScaling(growth_interval=interval))


def sharded(world, rate):
    weight = torch.ones(1, device=world.device, requires_grad=True)
    owner = lockstep.DataParallel([weight], world)
    return lockstep.ShardedOptimizer(owner, [weight], torch.optim.SGD, lr=rate)


def evaluated(world, rows):
    return lockstep.evaluate(None, 3, world, len, print, max_rows=rows, show_progress=False)


@pytest.mark.parametrize(
    ("call", "good", "bad", "message"),
    [
        (lambda w, x: w.broadcast(1, x), np.int32(0), None, "broadcast.* int as root, got None"),
        (lambda w, x: w.split(x), torch.tensor(1), torch.tensor(1.0), "split.* int as color"),
        (lambda w, x: w.subgroup(x), range(1), ["0"], r"Iterable\[int\] as ranks, got \['0'\]"),
        (lambda w, x: w.allocate_shared(2, x), torch.half, "half", r"dtype \| None as dtype"),
        (lambda w, x: lockstep.gather_by_rank(w, 1, max_bytes=x), 99999, 1e9, "int as max_bytes"),
        (lambda w, x: lockstep.Collector(3, w, path=x), None, 7, "PathLike.* as path, got 7"),
        (lambda w, x: parallel(w).clip_grad_norm(x), 1, "1", "clip_grad_norm.* float as max_norm"),
        (lambda w, x: lockstep.compute_all(w, [x]), lockstep.Summary(), 0, "Metric.* as metrics"),
        (lambda w, x: parallel(w, report_loss=x), np.True_, "no", "bool as report_loss, got 'no'"),
        (scaled, 1000, 1e3, "DataParallel.* int as growth_interval, got 1000.0, of the type float"),
        (lambda w, x: w.broadcast(1, x), 0, 2**70, "broadcast.* 64 bits as root"),
        (lambda w, x: w.all_reduce(x), 2**40, 2**63, "all_reduce.* a sum that fits 64 bits"),
        (lambda w, x: w.all_to_all_ragged(x or [torch.ones(1)] * w.size), 0, 3, "not iterable"),
        (sharded, 1, -1, "ShardedOptimizer.*Invalid learning rate"),
        (evaluated, 2, 2.0, "evaluate.* int as max_rows"),
    ],
)
def test_a_wrong_type_on_one_rank_is_named_on_all(world, call, good, bad, message):
    last = world.size - 1
    with pytest.raises(lockstep.Error, match=f"rank {last}, in .*{message}") as caught:
        call(world, bad if world.rank == last else good)
    assert "test_arguments.py" in caught.value.call
    call(world, good)


@pytest.mark.parametrize(
    ("metric", "options", "expected"),
    [
        (lockstep.Classification, {"num_classes": 3.0}, "int"),
        (lockstep.Tagging, {"tags": {0: "O", 1: "B-PER"}}, "Sequence[str]"),
        (lockstep.Tagging, {"tags": "OBI"}, "Sequence[str]"),
        (lockstep.Detection, {"categories": {"1": "cat"}}, "Mapping[int, str] | None"),
        (lockstep.Detection, {"max_detections": 100}, "Sequence[int]"),
    ],
)
def test_a_metric_names_its_wrong_option(metric, options, expected):
    [name] = options
    message = f"in {metric.__name__}: expected {expected} as {name}, got "
    with pytest.raises(lockstep.Error, match=re.escape(message)):
        metric(**options)


def test_swapped_arguments_are_named(world):
    with pytest.raises(lockstep.Error, match=r"expected Group as group, got \[1\].*order"):
        lockstep.gather_by_rank([1], world)


@pytest.mark.parametrize("ones", [np.ones, torch.ones])
def test_arrays_do_for_lists_and_numbers_for_labels(world, several, ones):
    shares = ones(world.size)
    sampler = lockstep.Sampler(np.int64(9), world, global_batch_size=world.size, shares=shares)
    assert sampler.rows_per_rank == [1] * world.size
    with pytest.raises(lockstep.MismatchError, match='"41"'):
        world.barrier(label=40 + world.rank)


def test_arguments_of_another_librarys_are_named(world):
    with pytest.raises(lockstep.Error, match=r"in DataParallel.*among model, group.*`device_ids`"):
        lockstep.DataParallel(torch.nn.Linear(1, 1), device_ids=[0])
    with pytest.raises(lockstep.Error, match=r"rank 0.*among group, value, .*got `dst`"):
        lockstep.gather_by_rank(world, 1, **({"dst": 0} if world.rank == 0 else {}))
