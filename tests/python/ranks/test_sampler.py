import copy
import random

import numpy as np
import pytest
import torch

import lockstep


def global_batches(group, **options):
    sampler = lockstep.Sampler(203, group, global_batch_size=10, seed=3, **options)
    return [torch.cat(group.all_gather_ragged(rows)).tolist() for rows in sampler.epoch(1)]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shuffle": True},
        {"weights": np.arange(203)},
        {"shuffle": True, "lengths": [i * 7 % 31 for i in range(203)]},
    ],
)
def test_global_batches_ignore_the_number_of_ranks(world, alone, options):
    batches = global_batches(world, **options)
    assert batches == global_batches(alone, **options)
    rows = sorted(row for batch in batches for row in batch)
    assert len(rows) == 203
    assert (rows == list(range(203))) == ("weights" not in options)


def test_an_epoch_is_a_sequence(alone):
    sampler = lockstep.Sampler(5, alone, global_batch_size=2)
    assert [rows.tolist() for rows in sampler.epoch(0, 1)[::-1]] == [[4], [2, 3]]
    assert (len(sampler.epoch(0)), sampler.num_batches) == (3, 3)


@pytest.mark.parametrize(
    "workers", [{}, {"num_workers": 1}, {"num_workers": 2, "persistent_workers": True}]
)
@pytest.mark.filterwarnings("ignore:.*(worker processes|fork)")
def test_a_loader_gives_none_for_an_empty_share(world, workers):
    samples = [{"x": torch.full((2,), i), "name": str(i)} for i in range(9)]
    sampler = lockstep.Sampler(9, world, global_batch_size=4, shuffle=True, min_rows_per_rank=2)
    loader = lockstep.DataLoader(samples, sampler, **workers)
    state = torch.get_rng_state()
    for epoch, first in (0, 0), (1, 1):
        assert len(loader.epoch(epoch, first)) == 3 - first
        for batch, rows in zip(
            loader.epoch(epoch, first), sampler.epoch(epoch, first), strict=True
        ):
            assert (batch and batch["name"]) == ([str(row) for row in rows.tolist()] or None)
            world.barrier()
    assert state.equal(torch.get_rng_state())


def test_refusals(world):
    with pytest.raises(
        lockstep.Error, match=r"rank 0, in Sampler.*as weights, got a value of the type str"
    ):
        lockstep.Sampler(2, world, global_batch_size=1, weights="ab" if world.rank == 0 else [1, 1])
    sampler = lockstep.Sampler(2, world, global_batch_size=1)
    with pytest.raises(lockstep.Error, match="the sampler's 2 samples, got 3"):
        lockstep.DataLoader([1, 2, 3], sampler)
    with pytest.raises(lockstep.Error, match="the sampler decides `shuffle`"):
        lockstep.DataLoader([1, 2], sampler, shuffle=True)


def test_a_single_row_keeps_its_dimension_in_numpy(world):
    array = np.arange(world.size * 4).reshape(-1, 4)
    [rows] = lockstep.Sampler(
        world.size, world, global_batch_size=world.size, seed=np.int64(1)
    ).epoch(0)
    assert (
        array[copy.deepcopy(rows)].tolist()
        == torch.tensor(array)[rows].tolist()
        == [array[world.rank].tolist()]
    )
    assert type(rows + 1) is torch.Tensor
    shapes = []
    lockstep.evaluate(
        None,
        world.size,
        world,
        lambda rows: array[rows],
        lambda _, out: shapes.append(out.shape),
        show_progress=False,
    )
    assert shapes == [(1, 4)]


class Noise(torch.utils.data.Dataset):
    def __getitem__(self, index):
        return torch.tensor([torch.rand(()), random.random(), np.random.rand()])


@pytest.mark.filterwarnings("ignore:.*(worker processes|fork)")
def test_workers_draw_the_same_after_a_resume(world):
    sampler = lockstep.Sampler(4 * world.size, world, global_batch_size=world.size)
    lasting = lockstep.DataLoader(Noise(), sampler, num_workers=1, persistent_workers=True)
    both = torch.cat([*lasting.epoch(0), *lasting.epoch(1)])
    assert world.all_gather(both).unique().numel() == both.numel() * world.size
    resumed = lockstep.DataLoader(Noise(), sampler, num_workers=2).epoch(1, 2)
    assert torch.cat(list(resumed)).equal(both[6:])
    with pytest.raises(lockstep.Error, match="one loop at a time"):
        for _ in lasting.epoch(0):
            next(iter(lasting.epoch(1)))


def test_shares_and_limits_split_the_same_batches(world):
    shares, limits = [3] + [1] * (world.size - 1), [60] * (world.size - 1) + [60 // world.size**2]
    sampler = lockstep.Sampler(
        60, world, global_batch_size=60, shares=np.array(shares), max_rows_per_rank=limits
    )
    sampler.balance()
    assert sampler.rows_per_rank == {1: [60], 2: [45, 15], 3: [41, 13, 6]}[world.size]
    [rows] = sampler.epoch(0)
    assert len(rows) == sampler.rows_per_rank[world.rank]
    assert torch.cat(world.all_gather_ragged(rows)).tolist() == list(range(60))


def test_a_data_set_that_raises_stop_iteration_loses_no_sample_unseen(world):
    class Faulty(list):
        def __getitem__(self, index):
            return next(iter([])) if index % 2 else index

    sampler = lockstep.Sampler(2 * world.size, world, global_batch_size=2 * world.size)
    loader = lockstep.DataLoader(Faulty(range(2 * world.size)), sampler, check_data=False)
    with pytest.raises(RuntimeError, match="raised StopIteration"):
        list(loader.epoch(0))


def test_an_evaluation_within_a_step_of_fillers_counts_every_sample(world, several):
    model = torch.nn.Linear(1, 1).to(world.device)
    parallel, inputs = lockstep.DataParallel(model, world), torch.ones(3, 1, device=world.device)
    trained, evaluated = lockstep.Summary(), lockstep.Summary()
    for rows in lockstep.Sampler(1, world, global_batch_size=4, fillers=True).epoch(0):
        outputs = model.train()(inputs[rows])
        parallel.backward(outputs.mean())
        trained.update(outputs)
        with torch.no_grad():
            evaluated.update(model.eval()(inputs))
    assert (trained.compute(world).weight, evaluated.compute(world).weight) == (1, 3 * world.size)


def test_a_filler_beside_another_samplers_rows_is_refused(world, several):
    model = torch.nn.Linear(1, 1).to(world.device)
    parallel, inputs = lockstep.DataParallel(model, world), torch.ones(9, 1, device=world.device)
    samplers = [lockstep.Sampler(n, world, global_batch_size=9, fillers=True) for n in (9, 1)]
    for rows in zip(*(sampler.epoch(0) for sampler in samplers), strict=True):
        with pytest.raises(lockstep.Error, match="a filler from one sampler"):
            parallel.backward(model(inputs[torch.cat(rows)]).mean())
