"""A prepared loader goes on where the saved one had stopped."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils import data as D

import lockstep
from plain_scripts import LOADERS, SIZE, net, numbered_rows, samples, script, seed
from training import assert_same, sgd

pytestmark = pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader will create")


def train_with_checkpoints(name, group, folder, stop_at=None):
    """`group` stands for the world of one run."""
    seed()
    loader, model = LOADERS[name](), net()
    optimizer = sgd(model.parameters())
    parallel, loader = lockstep.prepare(model, loader, world=group)
    saved = {"optimizers": [optimizer], "objects": {"data": loader}}
    checkpoints = lockstep.Checkpoints(folder, model, group, **saved)
    progress = checkpoints.resume() or lockstep.Progress()
    step = progress.step
    for epoch in range(progress.epoch, 3):
        for x, y in loader:
            optimizer.zero_grad()
            parallel.backward(F.cross_entropy(model(x), y))
            optimizer.step()
            if (step := step + 1) == stop_at:
                return checkpoints.save(step=step, epoch=epoch)
    return model


@pytest.mark.parametrize("name", sorted(LOADERS.keys() - {"in order", "text keys"}))
def test_resumes_in_mid_epoch_on_other_ranks(name, world, folder):
    expected = script(LOADERS[name], epochs=3)
    if world.rank == 0:
        with lockstep.World(store=torch.distributed.HashStore(), rank=0, size=1) as alone:
            train_with_checkpoints(name, alone, folder, stop_at=5)
    world.barrier()
    train_with_checkpoints(name, world, folder, stop_at=6)
    assert_same(train_with_checkpoints(name, world, folder), expected)


def test_a_resume_in_another_order_is_refused(prepare):
    _, loader = prepare(net(), D.DataLoader(samples(), 5))
    next(iter(loader))
    _, other = prepare(net(), D.DataLoader(range(SIZE), 4))
    other.load_state_dict(loader.state_dict())
    with pytest.raises(lockstep.Error, match="lose some samples and repeat others"):
        next(iter(other))


@pytest.mark.parametrize("other_count", [8, 12, 20])
def test_zipped_loaders_resume_with_a_whole_epoch(world, other_count):
    def prepared():
        return lockstep.prepare(nn.Linear(1, 1), numbered_rows(), numbered_rows(other_count))[1:]

    saved, resumed = prepared(), prepared()
    expected = [[each.tolist() for (each,) in pair] for pair in zip(*saved, strict=False)]
    for old, new in zip(saved, resumed, strict=True):
        new.load_state_dict(old.state_dict())
    assert [[each.tolist() for (each,) in pair] for pair in zip(*resumed, strict=False)] == expected


def test_a_look_at_a_batch_keeps_the_resumed_place(world):
    _, saved, resumed = lockstep.prepare(nn.Linear(1, 1), numbered_rows(), numbered_rows())
    batches = iter(saved)
    next(batches)
    resumed.load_state_dict(saved.state_dict())
    rest = [each.tolist() for (each,) in batches]
    next(iter(resumed))
    assert [each.tolist() for (each,) in resumed] == rest
