import copy
import gc

import numpy as np
import pytest
import torch
from torch import nn, optim

import lockstep
from training import BATCHES, assert_same, loss_of, mlp, sgd, train, train_alone


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        (optim.Adam, {"amsgrad": True, "weight_decay": 0.1}),
        (optim.Adam, {"decoupled_weight_decay": True, "weight_decay": 0.1}),
        (optim.AdamW, {"betas": (0.8, 0.9)}),
        (optim.AdamW, {"amsgrad": np.True_}),
        (optim.RMSprop, {"centered": True, "momentum": 0.5}),
        (optim.Adagrad, {"lr_decay": 0.1, "initial_accumulator_value": 0.2}),
    ],
)
def test_the_sharded_optimizer_gives_pytorchs_weights(world, kind, options):
    def groups(model):
        return [{"params": model[0].parameters(), "lr": 0.02}, {"params": model[2].parameters()}]

    model = mlp()
    reference = copy.deepcopy(model)
    plain = kind(groups(reference), lr=0.01, **options)
    train_alone(reference, plain, scheduler=optim.lr_scheduler.ExponentialLR(plain, 0.5))
    parallel = lockstep.DataParallel(model.to(world.device), world)
    sharded = lockstep.ShardedOptimizer(parallel, groups(model), kind, lr=0.01, **options)
    train(model, parallel, sharded, world, scheduler=optim.lr_scheduler.ExponentialLR(sharded, 0.5))
    assert_same(model, reference)


def test_what_the_sharded_optimizer_refuses(world):
    model = mlp().to(world.device)
    parallel = lockstep.DataParallel(model, world)
    with pytest.raises(lockstep.Error, match="got Adafactor"):
        lockstep.ShardedOptimizer(parallel, model.parameters(), optim.Adafactor)
    optimizer = lockstep.ShardedOptimizer(parallel, model.parameters(), optim.SGD)
    with pytest.raises(lockstep.Error, match=r"Use lockstep\.Checkpoints"):
        optimizer.state_dict()
    parallel.backward(loss_of(model, BATCHES[0]), 7)
    nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    if world.size > 1:
        with pytest.raises(lockstep.Error, match=r"DataParallel\.clip_grad_norm"):
            optimizer.step()


def test_a_grad_scaler_is_refused_for_a_sharded_optimizer(world):
    model, scaler = mlp().to(world.device), torch.GradScaler(world.device.type)
    parallel = lockstep.DataParallel(model, world)
    optimizer = lockstep.ShardedOptimizer(parallel, model.parameters(), optim.SGD)
    scaler.scale(loss_of(model, BATCHES[0]))
    with pytest.raises(lockstep.Error, match="a `loss_scaling` instead"):
        scaler.step(optimizer)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (optim.Adam, {"amsgrad": True, "weight_decay": 0.1}),
        (optim.AdamW, {}),
        (optim.RMSprop, {"centered": True, "momentum": 0.5}),
        (optim.Adagrad, {"initial_accumulator_value": 0.3}),
    ],
)
def test_complex_parameters_and_a_cleared_state(kind, options, world):
    expected = torch.randn(7, dtype=torch.complex128, requires_grad=True)
    weight = expected.detach().clone().to(world.device).requires_grad_()
    parallel = lockstep.DataParallel([weight], world)
    sharded = lockstep.ShardedOptimizer(parallel, [weight], kind, lr=0.1, **options)
    plain = kind([expected], lr=0.1, **options)
    for step in range(6):
        for optimizer in sharded, plain:
            optimizer.zero_grad()
            if step == 3 and kind is not optim.Adagrad:
                optimizer.state.clear()
        parallel.backward(torch.view_as_real(weight * (1 + 2j)).pow(4).sum(), 1)
        torch.view_as_real(expected * (1 + 2j)).pow(4).sum().backward()
        norm = parallel.clip_grad_norm(50).cpu()
        torch.testing.assert_close(norm, nn.utils.clip_grad_norm_(expected, 50), rtol=1e-9, atol=0)
        sharded.step()
        plain.step()
    torch.testing.assert_close(weight.cpu(), expected, rtol=0, atol=1e-9)


@pytest.fixture
def sharded(world):
    """A model, its `DataParallel` and its optimizer, after a backward."""
    model = mlp().to(world.device)
    parallel = lockstep.DataParallel(model, world)
    optimizer = lockstep.ShardedOptimizer(parallel, model.parameters(), optim.AdamW)
    parallel.backward(loss_of(model, BATCHES[0]), 7)
    return model, parallel, optimizer


def test_an_edited_part_is_not_carried_into_the_next_backward(sharded, several):
    model, parallel, optimizer = sharded
    parallel.clip_grad_norm(0.1)
    parallel.backward(loss_of(model, BATCHES[0]), 7)
    nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    with pytest.raises(lockstep.Error, match="as DataParallel left it"):
        parallel.backward(loss_of(model, BATCHES[0]), 7)
    optimizer.zero_grad(set_to_none=False)
    parallel.backward(loss_of(model, BATCHES[0]), 7)


def test_a_part_that_is_replaced_through_data_is_refused(sharded, several):
    model, _, optimizer = sharded
    gradient = model[0].weight.grad
    gradient.data = gradient.data / gradient.data.norm()
    with pytest.raises(lockstep.Error, match=r"'0\.weight' as DataParallel left it"):
        optimizer.step()


def test_a_step_that_is_refused_for_a_later_group_changes_no_weight(world):
    model = mlp().to(world.device)
    parallel = lockstep.DataParallel(model, world)
    groups = [{"params": model[layer].parameters()} for layer in (0, 2)]
    optimizer = lockstep.ShardedOptimizer(parallel, groups, optim.SGD)
    parallel.backward(loss_of(model, BATCHES[0]), 7)
    before = model[0].weight.clone()
    model[2].weight.data = model[2].weight.data.float()
    with pytest.raises(lockstep.Error, match="after converting the model"):
        optimizer.step()
    assert model[0].weight.equal(before)


def test_a_value_in_the_state_is_refused(sharded):
    model, _, optimizer = sharded
    optimizer.state[model[0].weight]["exp_avg"] = torch.zeros_like(model[0].weight)
    with pytest.raises(lockstep.Error, match=r"no values in `state`, got \['exp_avg'\]"):
        optimizer.step()
    optimizer.state[model[0].weight].clear()
    optimizer.step()


def test_a_plain_optimizer_takes_over_once_the_sharded_one_is_gone(world, several):
    model = mlp()
    reference = copy.deepcopy(model)
    parallel = lockstep.DataParallel(model.to(world.device), world)
    optimizer = lockstep.ShardedOptimizer(parallel, model.parameters(), optim.AdamW)
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    optimizer = sgd(model.parameters())
    refusal = r"SGD.step: .*whole gradient of '0\.weight'"
    with pytest.raises(lockstep.Error, match=refusal):
        train(model, parallel, optimizer, world)
    del scheduler
    gc.collect()
    with pytest.raises(lockstep.Error, match=refusal):
        optimizer.step()
    train(model, parallel, optimizer, world)
    assert_same(model, train_alone(reference, sgd(reference.parameters())))


def test_adamw_with_coupled_weight_decay_is_refused(world):
    model = mlp().to(world.device)
    groups = [{"params": model.parameters(), "decoupled_weight_decay": False}]
    with pytest.raises(lockstep.Error, match="got AdamW with other options"):
        lockstep.ShardedOptimizer(lockstep.DataParallel(model, world), groups, optim.AdamW)
