"""A model that FSDP2 has sharded, under `prepare`, against one process."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import lockstep


@pytest.fixture(scope="module")
def world(device):
    with lockstep.World(share_gpus=True) as world:
        yield world


class Experts(nn.Module):
    """Each row chooses one of equal experts, and the last expert is never chosen."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(5, 5) for _ in range(4))

    def forward(self, x, choices):
        return torch.stack([self.experts[i](row) for i, row in zip(choices, x, strict=True)]).tanh()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(7, 5)
        self.blocks = nn.ModuleList([Experts(), Experts()])
        self.head = nn.Linear(5, 7)

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, (tokens[:, 0] % 3).tolist())
        return self.head(x)


def data(count):
    generator = torch.Generator().manual_seed(1)
    tokens, labels = torch.randint(7, (2, count, 6), generator=generator)
    lengths = torch.randint(1, 7, (count, 1), generator=generator)
    return tokens, labels.masked_fill(torch.arange(6) >= lengths, -100)


def loss_of(model, tokens, labels):
    return cross_entropy(model(tokens).flatten(0, 1), labels.flatten())


def shard(model, world, replicates=False):
    shape, names = ((world.size, 1), ("copy", "part")) if replicates else ((world.size,), ("part",))
    mesh = init_device_mesh(world.device.type, shape, mesh_dim_names=names)
    for module in *model.blocks, model:
        fully_shard(module, mesh=mesh)
    return model


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.05, weight_decay=0.3)


def assert_weights(model, expected):
    whole = {name: value.full_tensor() for name, value in model.state_dict().items()}
    assert_close(whole, dict(expected.state_dict()), rtol=0, atol=1e-9, check_device=False)


@pytest.mark.parametrize("replicates", [False, True])
def test_unequal_tokens_fillers_and_experts(replicates, world):
    model = Model()
    alone = copy.deepcopy(model)
    loader = DataLoader(TensorDataset(*data(13)), 4)
    optimizer, norms = adamw(alone), []
    for batch in loader:
        optimizer.zero_grad()
        loss_of(alone, *batch).backward()
        norms.append(nn.utils.clip_grad_norm_(alone.parameters(), 0.5).item())
        optimizer.step()

    parallel, loader = lockstep.prepare(shard(model, world, replicates), loader, world=world)
    optimizer = adamw(model)
    for batch, norm in zip(loader, norms, strict=True):
        optimizer.zero_grad()
        loss = loss_of(model, *batch)
        parallel.backward(loss * torch.nan if lockstep.is_filler() else loss)
        assert parallel.clip_grad_norm(0.5).item() == pytest.approx(norm)
        optimizer.step()
    assert_weights(model, alone)


def test_weighted_passes_add_to_the_gradients_that_are_there(world):
    model = Model()
    alone = copy.deepcopy(model)
    tokens, labels = data(4 * world.size)
    for _ in range(2):
        loss_of(alone, tokens, labels).backward()

    parallel = lockstep.DataParallel(shard(model, world), world)
    own = [each[world.rank :: world.size].to(world.device) for each in (tokens, labels)]
    for _ in range(2):
        for run, part in (parallel.accumulate, slice(1)), (parallel.backward, slice(1, 4)):
            run(loss_of(model, own[0][part], own[1][part]), (own[1][part] >= 0).sum())
    for ours, theirs in zip(model.parameters(), alone.parameters(), strict=True):
        whole = None if ours.grad is None else ours.grad.full_tensor()
        assert_close(whole, theirs.grad, rtol=0, atol=1e-12, check_device=False)


@pytest.mark.parametrize("count", [0, 1, 25])
def test_evaluation_keeps_step(count, world):
    model = Model()
    tokens, _ = data(count)
    expected = model(tokens).detach() if count else torch.zeros(0, 6, 7)
    shard(model, world)
    seen = torch.zeros_like(expected)

    def forward(rows):
        return model(tokens[rows].to(world.device)).cpu()

    lockstep.evaluate(
        model, count, world, forward, lambda rows, y: seen.index_add_(0, rows, y), max_rows=4
    )
    assert_close(world.all_reduce(seen), expected)

    def add_mean(rows, uncertainty):
        seen.index_add_(0, rows, uncertainty.mean)

    seen.zero_()
    lockstep.mc_dropout(model, count, world, forward, add_mean, draws=1, max_rows=4)
    assert_close(world.all_reduce(seen), expected.softmax(1))


def test_saving(world, folder):
    model = Model()
    alone = copy.deepcopy(model)
    with torch.no_grad():
        shard(model, world)(data(2)[0].to(world.device))
    lockstep.save_weights(folder / "model.safetensors", model, world)
    saved = pytest.importorskip("safetensors.torch").load_file(folder / "model.safetensors")
    assert_close(saved, dict(alone.state_dict()))
    with pytest.raises(lockstep.Error, match="rank 0, in save_weights"):
        lockstep.save_weights(folder / "model.safetensors" / "within", model, world)

    with pytest.raises(lockstep.Error, match=r"torch.distributed.checkpoint: get_state_dict"):
        lockstep.Checkpoints(folder, model, world)
    weights, state = get_state_dict(model, adamw(model))
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=folder / "run")
    other = shard(Model(), world)
    optimizer = adamw(other)
    weights, state = get_state_dict(other, optimizer)
    dcp.load({"model": weights, "optimizer": state}, checkpoint_id=folder / "run")
    set_state_dict(other, optimizer, model_state_dict=weights, optim_state_dict=state)
    assert_weights(other, alone)


def test_clipping_checks_its_limit_and_its_moment(world):
    model = shard(Model(), world)
    parallel = lockstep.DataParallel(model, world)
    batch = [each.to(world.device) for each in data(2)]
    parallel.accumulate(loss_of(model, *batch))
    with pytest.raises(lockstep.Error, match="the step is still open"):
        parallel.clip_grad_norm(1)
    parallel.backward(loss_of(model, *batch))
    norm = parallel.clip_grad_norm(torch.inf)
    for limit in -1, torch.nan:
        with pytest.raises(lockstep.Error, match=r"rank 0.*a limit of 0 or more"):
            parallel.clip_grad_norm(1 if world.rank else limit)
    if world.size > 1:
        with pytest.raises(lockstep.MismatchError, match=r"clip_grad_norm\(2.0\)"):
            parallel.clip_grad_norm(1 + world.rank)
    assert parallel.clip_grad_norm(torch.inf).item() == norm.item()


def test_what_would_be_wrong_is_refused(world):
    model = Model()
    too_early = adamw(model)
    shard(model, world)
    with pytest.raises(lockstep.Error, match="no loss_scaling"):
        lockstep.DataParallel(model, world, loss_scaling=lockstep.LossScaling())
    parallel = lockstep.prepare(model, world=world)
    with pytest.raises(lockstep.Error, match="Make the optimizer after fully_shard"):
        too_early.step()
    with pytest.raises(lockstep.Error, match="a pass on every rank"):
        parallel.idle()
    with pytest.raises(lockstep.Error, match=r"Write that in place of loss.backward\(\)"):
        loss_of(model, *(each.to(world.device) for each in data(2))).backward()
    if world.device.type == "cuda":
        torch.cuda.synchronize()  # FSDP2's side streams still read the model, which is now freed.
