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
