"""Loops over a `Sampler`: fillers, idle ranks, and mistakes that would give wrong weights."""

import copy

import pytest
import torch
from torch import nn

import lockstep
from training import assert_same, assert_trains_as_one_process, data, loss_of, mlp, sgd, train_alone

SHAPE = (2, 2)


def with_batch_norm():
    return nn.Sequential(nn.BatchNorm1d(2), nn.Flatten(), *mlp())


@pytest.mark.parametrize("has_loader", [False, True])
@pytest.mark.parametrize("has_weight", [False, True])
def test_fillers_replace_the_idle_branch(has_loader, has_weight, world):
    reference = with_batch_norm()
    model = copy.deepcopy(reference).to(world.device)
    train_alone(reference, sgd(reference.parameters()), torch.arange(16).split(5), SHAPE)
    lockstep.synchronize_batch_norm(model, world)
    parallel, optimizer = lockstep.DataParallel(model, world), sgd(model.parameters())
    sampler = lockstep.Sampler(16, world, global_batch_size=5, fillers=True)
    seen = lockstep.Summary()
    for rows in (lockstep.DataLoader(range(16), sampler) if has_loader else sampler).epoch(0):
        optimizer.zero_grad()
        parallel.backward(loss_of(model, rows, SHAPE), len(rows) if has_weight else None)
        optimizer.step()
        seen.update(rows)
    assert_same(model, reference)
    assert seen.compute(world).sum == sum(range(16))


def test_an_idle_rank_keeps_up_with_spectral_norm(world):
    model = mlp(nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6)))
    assert_trains_as_one_process(model, world, batches=torch.arange(16).split([1, 7, 1, 7]))


def test_a_grad_scaler_steps_on_a_rank_that_begins_idle(world):
    model, scaler = mlp().to(world.device).float(), torch.amp.GradScaler(world.device.type)
    parallel = lockstep.DataParallel(model, world)
    if world.rank == 0:
        parallel.backward(scaler.scale(model(data(device=world.device)[0].float()).mean()), 16)
    else:
        parallel.idle()
    scaler.step(sgd(model.parameters()))
    parallel.verify_replicas()


def test_ranks_in_different_epochs_are_stopped(world, several):
    model = mlp().to(world.device)
    parallel = lockstep.DataParallel(model, world)
    rows = lockstep.Sampler(16, world, global_batch_size=8, shuffle=True).epoch(world.rank)[0]
    with pytest.raises(
        lockstep.Error, match="expected the sampler's epoch 0, as on the first rank"
    ):
        parallel.backward(loss_of(model, rows), len(rows))


def test_a_skipped_first_pass_is_stopped(world, several):
    model = with_batch_norm().to(world.device)
    lockstep.synchronize_batch_norm(model, world)
    parallel = lockstep.DataParallel(model, world)
    sampler = lockstep.Sampler(16, world, global_batch_size=5)
    short, whole = sampler.epoch(0)[3], sampler.epoch(1)[0]
    with pytest.raises(lockstep.Error, match=r"left out a pass.*`fillers`"):
        if len(short):
            parallel.accumulate(loss_of(model, short, SHAPE), len(short))
        parallel.backward(loss_of(model, whole, SHAPE), len(whole))


def test_a_plain_backward_is_stopped_before_the_optimizer_steps(world, several):
    model = mlp().to(world.device)
    before = copy.deepcopy(model)
    parallel = lockstep.DataParallel(model, world)
    with pytest.raises(lockstep.Error, match=r"SGD.step: .*Write parallel.backward\(loss\)"):
        train_alone(model, sgd(model.parameters()))
    assert_same(model, before, 0)
    parallel.verify_replicas()


def test_state_of_each_rank_needs_as_many_ranks(world, alone, folder, several):
    class Shard:
        def state_dict(self):
            return {"position": world.rank}

        def load_state_dict(self, state):
            pass

    model = mlp()
    lockstep.Checkpoints(folder, model, world, objects={"stream": Shard()}).save(step=1)
    with pytest.raises(lockstep.Error, match="each saved a state of their own for 'stream', got 1"):
        lockstep.Checkpoints(folder, model, alone, objects={"stream": Shard()}).resume()
    assert lockstep.Checkpoints(folder, model, alone).resume().step == 1
