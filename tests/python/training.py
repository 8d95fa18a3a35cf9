"""Trains a model on ranks, and a copy of it in plain PyTorch on the whole batches."""

import copy

import torch
from torch import nn

import lockstep

# The last batch leaves all ranks but one idle, and the others divide unevenly.
BATCHES = torch.arange(16).split([7, 5, 3, 1])


def data(shape=(4,), device="cpu"):
    generator = torch.Generator().manual_seed(1)
    inputs = torch.randn(16, *shape, generator=generator)
    return inputs.to(device), torch.randint(3, (16,), generator=generator).to(device)


def mlp(*middle):
    return nn.Sequential(nn.Linear(4, 6), *middle, nn.Tanh(), nn.Linear(6, 3))


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9)


def loss_of(model, rows, shape=(4,)):
    inputs, labels = data(shape, next(model.parameters()).device)
    return nn.functional.cross_entropy(model(inputs[rows]), labels[rows])


def share(rows, group):
    return rows.tensor_split(group.size)[group.rank]


def train_alone(model, optimizer, batches=BATCHES, shape=(4,), scheduler=None):
    for rows in batches:
        optimizer.zero_grad()
        loss_of(model, rows, shape).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
    return model


def train(model, parallel, optimizer, group, batches=BATCHES, shape=(4,), scheduler=None):
    for rows in (share(batch, group) for batch in batches):
        optimizer.zero_grad()
        if len(rows):
            parallel.backward(loss_of(model, rows, shape), len(rows))
        else:
            parallel.idle()
        optimizer.step()
        if scheduler:
            scheduler.step()
    return model


def assert_same(model, reference, tolerance=1e-11):
    states = (
        {name.replace("_orig_mod.", ""): value for name, value in each.state_dict().items()}
        for each in (model, reference)
    )
    torch.testing.assert_close(*states, atol=tolerance, rtol=0, check_device=False)


def assert_trains_as_one_process(model, world, prepare=None, batches=BATCHES, shape=(4,)):
    """`prepare` is given the model once Lockstep has it, and may return one to call instead."""
    reference = copy.deepcopy(model)
    train_alone(reference, sgd(reference.parameters()), batches, shape)
    lockstep.synchronize_batch_norm(model.to(world.device), world)
    parallel = lockstep.DataParallel(model, world, bucket_bytes=128)
    called = (prepare and prepare(model)) or model
    train(called, parallel, sgd(model.parameters()), world, batches, shape)
    assert_same(model, reference)
    parallel.verify_replicas()
    return parallel
