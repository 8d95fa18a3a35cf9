import copy
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn

import lockstep
from training import (
    BATCHES,
    assert_same,
    assert_trains_as_one_process,
    data,
    mlp,
    sgd,
    train,
    train_alone,
)

# On several ranks, the last two leave one with a single row, and one with none.
UNEVEN = [*BATCHES[:3], BATCHES[0][:2]]


class WithActivation(nn.BatchNorm1d):
    def forward(self, x):
        normalized = torch.batch_norm(
            x,
            self.weight,
            self.bias,
            self.running_mean,
            self.running_var,
            self.training,
            0.3,
            1e-3,
            False,
        )
        self.num_batches_tracked += 1
        return normalized.relu()


class ByHand(nn.BatchNorm1d):
    def forward(self, x):
        self.running_mean.lerp_(x.detach().mean(0), 0.1)
        return x - x.mean(0)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.BatchNorm1d(6),
        lambda: nn.BatchNorm1d(6, momentum=None),
        lambda: nn.BatchNorm1d(6, affine=False, track_running_stats=False),
        lambda: nn.BatchNorm1d(6).eval(),
        lambda: nn.SyncBatchNorm(6),
        lambda: WithActivation(6),
    ],
)
def test_layers_give_the_statistics_of_the_whole_batch(world, make):
    assert_trains_as_one_process(mlp(make()), world, batches=UNEVEN)


def test_images_with_an_instance_norm_that_stays_local(world):
    layers = nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.InstanceNorm2d(2, affine=True), nn.Flatten()
    model = nn.Sequential(*layers, nn.Linear(18, 3))
    assert_trains_as_one_process(model, world, shape=(1, 5, 5))
    assert lockstep.synchronize_batch_norm(model, world) == ["1"]
    assert type(model[1]) is nn.BatchNorm2d


def test_desynchronising_and_averaging(world):
    layer = nn.BatchNorm1d(4, momentum=1).to(world.device)
    lockstep.synchronize_batch_norm(layer, world)
    lockstep.desynchronize_batch_norm(layer)
    parts = data()[0][: 2 * world.size].split(2)
    layer(parts[world.rank].to(world.device))
    torch.testing.assert_close(layer.running_mean.cpu(), parts[world.rank].mean(0))
    lockstep.average_running_statistics(layer, world)
    torch.testing.assert_close(layer.running_mean.cpu(), torch.cat(parts).mean(0))


def test_evaluation_mode_does_not_communicate(world):
    model = mlp(nn.BatchNorm1d(6)).to(world.device)
    plain = copy.deepcopy(model).eval()
    lockstep.synchronize_batch_norm(model, world)
    if world.rank == 0:
        inputs = data(device=world.device)[0]
        compiled = torch.compile(model.eval(), backend="eager", fullgraph=True)
        assert compiled(inputs).equal(plain(inputs))


def test_a_layer_that_is_frozen_later(world):
    model = mlp(nn.BatchNorm1d(6))
    reference = copy.deepcopy(model)
    lockstep.synchronize_batch_norm(model.to(world.device), world)
    parallel = lockstep.DataParallel(model, world)
    model[1].track_running_stats = reference[1].track_running_stats = False
    train(model, parallel, sgd(model.parameters()), world, UNEVEN)
    assert_same(model, train_alone(reference, sgd(reference.parameters()), UNEVEN))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_what_cannot_be_synchronised_is_refused_by_name(world, several):
    with pytest.raises(lockstep.Error, match="got '1' in TorchScript"):
        lockstep.synchronize_batch_norm(torch.jit._script.script(mlp(nn.BatchNorm1d(6))), world)
    model = mlp(ByHand(6))
    lockstep.synchronize_batch_norm(model, world)
    with pytest.raises(lockstep.Error, match="'1' computes its statistics without batch_norm"):
        model(data()[0])


def test_a_mismatch_in_forward_keeps_its_class(world, several):
    model = nn.ModuleDict({"a": nn.BatchNorm1d(4), "b": nn.BatchNorm1d(4)}).to(world.device)
    lockstep.synchronize_batch_norm(model, world)
    with pytest.raises(lockstep.MismatchError, match=r'(?s)"a".*"b"'):
        model["a" if world.rank == 0 else "b"](data(device=world.device)[0])


def test_a_training_forward_on_one_rank_alone_is_explained(world, several):
    model = mlp(nn.BatchNorm1d(6)).to(world.device)
    lockstep.synchronize_batch_norm(model, world)
    inputs = data(device=world.device)[0]
    parallel = lockstep.DataParallel(model, world)
    losses = [model(inputs).sum() for _ in range(2)]
    with pytest.raises(lockstep.Error, match="different models or forward passes"):
        parallel.backward(losses[world.rank == 0], 1)


def assert_normalizes_all_rows(model, plain, world):
    parts = data()[0][: 2 * world.size].split(2)
    expected = plain(torch.cat(parts)).split(2)[world.rank]
    torch.testing.assert_close(model(parts[world.rank].to(world.device)).cpu(), expected)


def test_a_deep_copy_is_synchronised_and_a_pickle_is_not(world):
    plain = mlp(nn.BatchNorm1d(6))
    model = copy.deepcopy(plain).to(world.device)
    lockstep.synchronize_batch_norm(model, world)
    if world.rank == 0:
        copy.deepcopy(model).eval()(data(device=world.device)[0])
        pickle.loads(pickle.dumps(model))(data(device=world.device)[0])
    teacher = copy.deepcopy(copy.deepcopy(model))
    assert_normalizes_all_rows(teacher, plain, world)
    assert_same(teacher, plain)
    assert model[1].num_batches_tracked == 0


@pytest.mark.parametrize("add", [nn.Sequential.append, lambda model, new: model.insert(1, new)])
def test_a_layer_that_is_added_later(add, world):
    plain = nn.Sequential(nn.Linear(4, 6))
    model = copy.deepcopy(plain).to(world.device)
    lockstep.synchronize_batch_norm(model, world)
    for each in plain, model:
        add(each, nn.Sequential(nn.BatchNorm1d(6, affine=False, track_running_stats=False)))
    assert_normalizes_all_rows(model, plain, world)


def test_groups_that_had_layers_do_not_pile_up(world, several):
    def mappings_after_a_round():
        layer = nn.BatchNorm1d(4).to(world.device)
        lockstep.synchronize_batch_norm(layer, world.split(0))
        layer(data(device=world.device)[0])
        return Path("/proc/self/maps").read_text().count("memfd:")

    counts = [mappings_after_a_round() for _ in range(12)]
    assert counts[-1] <= counts[3] + 3, counts


def test_an_average_from_before_prepare_gets_the_statistics_of_one_process(world):
    model = mlp(nn.BatchNorm1d(6))
    expected, average = (torch.optim.swa_utils.AveragedModel(model) for _ in range(2))
    loader = torch.utils.data.DataLoader(data()[0], 7, drop_last=True)
    torch.optim.swa_utils.update_bn(loader, expected)
    _, loader = lockstep.prepare(model, loader)
    torch.optim.swa_utils.update_bn(loader, average.to(world.device))
    assert_same(average.module, expected.module)
