"""An offloaded model against the same model, resident and in plain PyTorch."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import lockstep
from offloading import assert_equal, gradients, streamed_and_poisoned  # noqa: F401

WIDTH = 24
LAYER_BYTES = (WIDTH * WIDTH + WIDTH) * 4


class KeepsWeight(torch.autograd.Function):
    """As the 4-bit product of bitsandbytes does, out of sight of saved-tensor hooks."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.weight = weight.t()
        return x @ ctx.weight

    @staticmethod
    def backward(ctx, gradient):
        return gradient @ ctx.weight.t(), None


class Stack(nn.Module):
    def __init__(self, depth=7):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(depth))
        self.layers[-1].weight = self.layers[0].weight
        self.requires_grad_(False)
        self.scales = nn.Parameter(torch.rand(depth, WIDTH) + 0.5)

    def forward(self, x, order=None, way="module"):
        for i in range(len(self.layers)) if order is None else order:
            layer, x = self.layers[i], x * self.scales[i]
            if way in ("reentrant", "not reentrant"):
                x = checkpoint(layer, x, use_reentrant=way == "reentrant")
            elif way == "outside":
                x = x @ layer.weight.T[:, :] + layer.weight[3]
            else:
                x = KeepsWeight.apply(x, layer.weight) if way == "ctx" else layer(x)
            x = x.tanh()
        return x


def pair(world, model=None, **options):
    model = Stack() if model is None else model
    resident = copy.deepcopy(model).to(world.device)
    options.setdefault("max_device_bytes", LAYER_BYTES)
    assert lockstep.offload(model, world, **options) is model
    return model, resident


def rows(world, count=5):
    return torch.randn(count, WIDTH).to(world.device)


@pytest.mark.parametrize("way", ["module", "reentrant", "not reentrant", "outside", "ctx"])
@pytest.mark.parametrize("autocasts", [False, True])
def test_gradients_are_the_resident_models(way, autocasts, world):
    models = pair(world)
    for _ in range(3):
        x = rows(world)
        for model in models:
            with torch.autocast(world.device.type, torch.bfloat16, autocasts and way != "ctx"):
                loss = model(x, way=way).float().square().mean()
            loss.backward()
    assert_equal(*map(gradients, models))


def test_ranks_run_any_layers_in_any_order_under_any_budget(world):
    for budget in (1, 2.5, 4, 100):
        torch.manual_seed(0)
        models = pair(world, max_device_bytes=budget * LAYER_BYTES)
        draw = random.Random(world.rank)
        for _ in range(4 + world.rank):
            order, x = draw.choices(range(7), k=draw.randint(1, 9)), rows(world, draw.randint(1, 6))
            for model in models:
                model(x, order).sum().backward()
        assert_equal(*map(gradients, models))


def test_an_operator_may_need_more_weights_than_the_budget_holds(world):
    model, resident = pair(world)
    with torch.inference_mode():
        joined = [torch.cat([layer.weight for layer in each.layers]) for each in (model, resident)]
    assert_equal(*joined)


def test_convolutions_attention_and_recurrent_layers(world):
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.convolution = nn.Conv2d(3, 8, 3).to(memory_format=torch.channels_last)
            self.attention = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True)
            self.recurrent = nn.RNN(8, 4, batch_first=True)

        def forward(self, x):
            return self.recurrent(self.attention(self.convolution(x).flatten(2).mT))[0]

    model, resident = pair(world, Mixed().eval(), max_device_bytes=2048)
    assert not any(each.requires_grad for each in model.parameters())
    assert model.convolution.weight.stride() == resident.convolution.weight.stride()
    x = torch.randn(2, 3, 5, 5).to(world.device).requires_grad_()
    resident.requires_grad_(False)
    assert_equal(*(torch.autograd.grad(each(x).sum(), x) for each in (model, resident)))


def test_all_ranks_get_the_first_ranks_weights(world):
    if world.node.size < world.size:
        pytest.skip("machines compare their weights instead")
    expected = Stack().layers.state_dict()
    torch.manual_seed(world.rank)
    assert_equal(pair(world, Stack())[0].layers.cpu().state_dict(), expected)


def test_prepare_trains_as_one_process(world):
    model = Stack().double()
    alone = copy.deepcopy(model)
    loader = DataLoader(TensorDataset(torch.randn(11, WIDTH).double()), 5)
    optimizers = [torch.optim.Adam(each.parameters(), 0.1) for each in (model, alone)]
    for (x,) in loader:
        optimizers[1].zero_grad()
        alone(x).square().mean().backward()
        optimizers[1].step()
    parallel, loader = lockstep.prepare(
        model, loader, world=world, offload={"max_device_bytes": 2 * LAYER_BYTES}
    )
    for (x,) in loader:
        optimizers[0].zero_grad()
        parallel.backward(model(x).square().mean())
        optimizers[0].step()
    parallel.verify_replicas()
    assert_close(model.state_dict(), alone.state_dict(), rtol=0, atol=1e-11, check_device=False)

    x, total = torch.linspace(-1, 1, 7 * WIDTH).double().view(7, -1), lockstep.Summary()
    lockstep.evaluate(
        model, 7, world, lambda r: model(x[r].to(world.device)), lambda _, y: total.update(y)
    )
    assert total.compute(world).mean == pytest.approx(alone(x).mean().item())


@pytest.mark.parametrize("trainable_only", [False, True])
def test_checkpoints_and_saved_weights(trainable_only, world, folder):
    model, resident = pair(world)
    run = lockstep.Checkpoints(folder / "run", model, world, trainable_only=trainable_only)
    run.save(step=1)
    run.save_async(step=2)
    run.wait()
    with torch.no_grad():
        model.scales.zero_()
    assert run.resume().step == 2
    lockstep.save_weights(folder / "model.safetensors", model, world)
    saved = pytest.importorskip("safetensors.torch").load_file(folder / "model.safetensors")
    assert_equal(saved, dict(resident.state_dict()))

    torch.save(model.state_dict(), folder / f"{world.rank}.pt")
    model.load_state_dict(torch.load(folder / f"{world.rank}.pt"))
    assert_equal(copy.deepcopy(model).state_dict(), resident.state_dict())

    other = pair(world)[0]
    with pytest.raises(lockstep.Error, match=r"'layers.0.weight' was offloaded with.*`weights`"):
        lockstep.load_weights(folder / "model.safetensors", other, world)
    other = pair(world, weights=folder / "model.safetensors")[0]
    assert_equal(other.state_dict(), resident.state_dict())


@pytest.mark.parametrize("budget", [LAYER_BYTES, None])
def test_a_write_is_named_and_changes_nothing(budget, world):
    model, resident = pair(world, max_device_bytes=budget)
    weight = model.layers[2].weight
    for write in (
        lambda: weight.data.add_(1),
        lambda: weight[0].zero_(),
        lambda: weight.copy_(-weight),
    ):
        with pytest.raises(RuntimeError, match=r"'layers.2.weight' to stay as it is.*`exclude`"):
            write()
    weight.requires_grad_()
    with pytest.raises(RuntimeError, match=r"'layers.2.weight' to stay frozen"):
        model(rows(world))
    assert_equal(model.state_dict(), resident.state_dict())

    model = pair(world, exclude="layers.2.")[0]
    assert model.layers[2].weight.zero_().data_ptr() != 0
    with pytest.raises(lockstep.Error, match=r"in `exclude`, got 'layer.2'"):
        pair(world, exclude=["layer.2"])


def test_a_request_for_an_address_is_named(world):
    model, resident = pair(world)
    with pytest.raises(RuntimeError, match=r"weight 'layers.1.weight' to be read.*custom_op"):
        model.layers[1].weight.t().data_ptr()
    x = rows(world)
    assert_equal(model(x), resident(x))


def test_what_cannot_fit_is_refused_on_every_rank(world):
    model = Stack()
    budget = 100 if world.rank == world.size - 1 else None
    with pytest.raises(
        lockstep.Error, match=r"at least 2304, which 'layers.0.weight' takes, got 100"
    ):
        lockstep.offload(model, world, max_device_bytes=budget)
    model.layers[0].weight.zero_()

    with torch.device("meta"):
        huge = nn.Sequential(*(nn.Linear(1 << 20, 1 << 20, bias=False) for _ in range(2)))
        with pytest.raises(lockstep.Error, match="on the meta device, got no `weights`"):
            lockstep.offload(huge, world)
    vast = nn.Linear(1, 1, bias=False)
    vast.weight = nn.Parameter(torch.zeros(1, 1).expand(1 << 20, 1 << 20))
    with pytest.raises(lockstep.Error, match=r"expected 4398.05 GB of free host memory.*got \d"):
        lockstep.offload(vast, world)
    with pytest.raises(lockstep.Error, match=r"trains all of them.*fully_shard"):
        lockstep.prepare(nn.Linear(2, 2), world=world, offload=True)


def test_a_collective_call_reads_an_offloaded_weight_and_cannot_write_it(world, several):
    model, resident = pair(world)
    weight, expected = model.layers[0].weight.data, resident.layers[0].weight.detach()
    assert_equal(world.all_gather(weight)[-1], expected)
    assert_equal(world.all_gather_async(weight).wait()[-1], expected)
    with pytest.raises(lockstep.Error, match="to stay as it is"):
        world.all_reduce(weight)
    assert_equal(weight.clone(), expected)
