import traceback

import numpy as np
import pytest
import torch
from torch import nn

import lockstep
from training import data, mlp


def test_each_sample_once_in_evaluation_mode(world, capsys):
    model = mlp(nn.Dropout(), nn.BatchNorm1d(6).eval()).to(world.device)
    inputs = data(device=world.device)[0]
    collector = lockstep.Collector(16, world)
    result = lockstep.evaluate(
        model, 16, world, lambda rows: model(inputs[rows]), collector.append, max_rows=3
    )
    assert [layer.training for layer in model] == [True, True, False, True, True]
    assert result == lockstep.LoopResult(3, 0)
    torch.testing.assert_close(collector.finish().values, model.eval()(inputs).detach().cpu())
    assert ("16/16" in capsys.readouterr().err) == (world.rank == 0)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, MemoryError])
def test_a_batch_that_does_not_fit_is_halved(world, folder, error):
    def forward(rows):
        if len(rows) > 2:
            raise error()
        return [np.arange(row) for row in rows.tolist()]

    collector = lockstep.Collector(30, world, path=folder / "out.npy")
    result = lockstep.evaluate(
        None, 30, world, forward, collector.append, max_rows=8, show_progress=False
    )
    assert result == lockstep.LoopResult(2, 2)
    collector.finish()
    assert np.load(folder / "out.npy").tolist() == [i for row in range(30) for i in range(row)]


def test_a_users_exception_ends_the_loop_on_every_rank(world):
    def look_up(rows):
        return {}["missing"] if 0 in rows else rows

    with pytest.raises(KeyError if world.rank == 0 else lockstep.Error, match="missing") as caught:
        lockstep.evaluate(None, 9, world, look_up, lambda *_: None, show_progress=False)
    if world.rank == 0:
        assert traceback.extract_tb(caught.tb)[-1].name == "look_up"
    else:
        assert "rank 0, in evaluate at test_evaluation.py" in str(caught.value)
    assert world.all_reduce(1) == world.size


def test_mc_dropout_folds_the_draws_that_it_made(world):
    model, inputs = mlp(nn.Dropout()).to(world.device).eval(), data(device=world.device)[0]
    draws, top, entropies = {}, lockstep.TopSamples(k=3), lockstep.Collector(16, world)

    def forward(rows):
        assert len(rows) <= 10
        logits = model(inputs[rows])
        for row, each in zip(rows.tolist(), logits.softmax(1), strict=True):
            draws.setdefault(row, []).append(each)
        return logits

    def consume(rows, uncertainty):
        stacked = torch.stack([torch.stack(draws[row]) for row in rows.tolist()])
        assert stacked.shape[1] == 4
        torch.testing.assert_close(uncertainty.variance, stacked.var(1, correction=0))
        torch.testing.assert_close(
            uncertainty.entropy, -stacked.mean(1).xlogy(stacked.mean(1)).sum(1)
        )
        assert uncertainty.variance.sum() > 0
        top.update(rows, uncertainty.entropy)
        entropies.append(rows, uncertainty.entropy)

    lockstep.mc_dropout(
        model, 16, world, forward, consume, draws=4, max_rows=10, show_progress=False
    )
    assert top.compute(world).ids == entropies.finish().values.topk(3).indices.tolist()
    assert not model.training


@pytest.mark.parametrize("loop", [lockstep.evaluate, lockstep.mc_dropout])
@pytest.mark.parametrize("name", ["0.weight", "1.running_mean"])
def test_replicas_that_differ_are_refused_unless_that_is_meant(loop, name, world, several):
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout()).to(world.device)
    model.state_dict()[name].add_(world.rank == 0)
    inputs, seen = data(device=world.device)[0], []
    arguments = model, 5, world, lambda rows: model(inputs[rows]), lambda rows, _: seen.extend(rows)
    with pytest.raises(lockstep.Error, match=f"(?s)'{name}'.*turn off `check_replicas`"):
        loop(*arguments, show_progress=False)
    loop(*arguments, show_progress=False, check_replicas=False)
    assert world.all_reduce(len(seen)) == 5


def test_an_exception_keeps_its_words(world, several):
    words = "NaN in a vector, by at::kLong and World::update"

    def forward(rows):
        if world.rank == 0:
            raise ValueError(words)

    with pytest.raises((ValueError, lockstep.Error), match=words):
        lockstep.evaluate(None, 9, world, forward, lambda *_: None, show_progress=False)
