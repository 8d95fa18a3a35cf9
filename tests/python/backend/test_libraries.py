"""What is built on torch.distributed, against one process on the whole data."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import lockstep

ROWS = 12


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(7, 7) for _ in range(3))

    def forward(self, values, skipped=None):
        for number, layer in enumerate(self.layers):
            values = values if number == skipped else layer(values).tanh()
        return values.square().mean()


@pytest.fixture
def batches(device):
    return torch.randn(3, ROWS, 7).to(device)


@pytest.fixture
def model(device):
    return Layers().to(device)


def train(model, optimizer, batches):
    for batch in batches:
        optimizer.zero_grad()
        model(batch).backward()
        optimizer.step()


def adam(model):
    return torch.optim.Adam(model.parameters(), lr=0.1)


@pytest.fixture
def expected(model, batches):
    alone = copy.deepcopy(model)
    train(alone, adam(alone), batches)
    return alone.state_dict()


@pytest.fixture
def share(batches, rank, size):
    return batches[:, rank::size]


def assert_weights(model, expected):
    whole = {
        name: value.full_tensor() if isinstance(value, DTensor) else value
        for name, value in model.state_dict().items()
    }
    assert_close(whole, expected, rtol=0, atol=1e-9)


def shard(model, mesh):
    for module in *model.layers, model:
        fully_shard(module, mesh=mesh)
    return model


def test_ddp(model, share, expected):
    parallel = DistributedDataParallel(model, bucket_cap_mb=1e-4, find_unused_parameters=True)
    train(parallel, adam(model), share)
    assert_weights(model, expected)


def test_ddp_with_a_hook_that_calls_from_callbacks(model, share, size):
    parallel = DistributedDataParallel(model, bucket_cap_mb=1e-4)
    # Its error feedback frees a tensor that its callback's stream still reads, on any back end.
    state = powerSGD_hook.PowerSGDState(
        None, start_powerSGD_iter=2, min_compression_rate=1, use_error_feedback=False
    )
    parallel.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    train(parallel, adam(model), share.repeat(3, 1, 1))
    own, weights = model.layers[0].weight.detach().cpu(), [None] * size
    dist.all_gather_object(weights, own)
    assert state.compression_stats()[0] > 1
    assert_close(weights, [own] * size, rtol=0, atol=0)


def test_ddp_with_uneven_inputs(model, share, rank, size):
    parallel = DistributedDataParallel(model)
    with parallel.join():
        train(parallel, torch.optim.SGD(model.parameters(), lr=0.1), share[: rank + 1])
    own, weights = model.layers[0].weight.detach().cpu(), [None] * size
    dist.all_gather_object(weights, own)
    assert_close(weights, [own] * size)


def test_zero_redundancy_optimizer(model, share, expected):
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.1)
    train(DistributedDataParallel(model), optimizer, share)
    optimizer.consolidate_state_dict()
    assert_weights(model, expected)


@pytest.mark.parametrize("replicates", [False, True])
def test_fsdp2(replicates, model, share, expected, device, size):
    shape, names = ((size, 1), ("replicate", "shard")) if replicates else ((size,), ("shard",))
    shard(model, init_device_mesh(device.type, shape, mesh_dim_names=names))
    train(model, adam(model), share)
    assert_weights(model, expected)


def test_fsdp2_names_the_modules_that_ranks_disagree_on(model, share, device, rank, size, several):
    shard(model, init_device_mesh(device.type, (size,)))
    with pytest.raises(lockstep.MismatchError, match=r'(?s)"layers.1" of.*"layers.0" of'):
        model(share[0], skipped=0 if rank == 0 else 1)
    if device.type == "cuda":
        torch.cuda.synchronize()  # FSDP2's side streams still read the model, which is now freed.


@pytest.mark.parametrize("in_background", [False, True])
def test_distributed_checkpoints(in_background, model, share, expected, device, folder, size):
    if in_background and device.type == "cuda":
        pytest.skip("PyTorch's saving thread opens a context on GPU 0, on any back end")
    shard(model, init_device_mesh(device.type, (size,)))
    train(model, adam(model), share)
    if in_background:
        saving = dcp.async_save(get_model_state_dict(model), checkpoint_id=folder)
        train(model, adam(model), share.repeat(5, 1, 1))
        saving.result()
    else:
        dcp.save(get_model_state_dict(model), checkpoint_id=folder)
    loaded = Layers().to(device).state_dict()
    dcp.load(loaded, checkpoint_id=folder)
    assert_close(loaded, expected, rtol=0, atol=1e-9)


def test_device_mesh(device, size):
    mesh = init_device_mesh(device.type, (1, size), mesh_dim_names=("data", "model"))["model"]
    left, right = torch.randn(5, 7).to(device), torch.randn(7, 4).to(device)
    product = distribute_tensor(left, mesh, [Shard(1)]) @ distribute_tensor(right, mesh, [Shard(0)])
    moved = product.redistribute(mesh, [Shard(0)]).redistribute(mesh, [Shard(1)])
    assert_close(moved.full_tensor(), left @ right)


def test_torchmetrics(rank, size):
    torchmetrics = pytest.importorskip("torchmetrics")
    scores, labels = torch.rand(25), torch.randint(2, (25,))
    # It keeps lists, here on the CPU and of different lengths.
    metric = torchmetrics.AUROC("binary")
    metric.update(scores[rank::size], labels[rank::size])
    assert_close(metric.compute(), torchmetrics.functional.auroc(scores, labels, "binary"))


def test_mean_average_precision_of_unequal_shares(rank, size):
    pytest.importorskip("torchvision")
    detection = pytest.importorskip("torchmetrics.detection.mean_ap")
    boxes = torch.rand(2, 7, 3, 4) + torch.tensor([0, 0, 3, 3])
    labels = torch.randint(2, (7, 3))
    found = [{"boxes": boxes[0, i], "labels": labels[i], "scores": torch.rand(3)} for i in range(7)]
    truth = [{"boxes": boxes[1, i], "labels": labels[i]} for i in range(7)]
    split, whole = (
        detection.MeanAveragePrecision(sync_on_compute=is_on) for is_on in (True, False)
    )
    split.update(found[rank::size], truth[rank::size])
    whole.update(found, truth)
    assert_close(split.compute(), whole.compute())


def test_checkpoints_refuse_a_model_that_is_sharded_later(model, device, folder, size):
    with lockstep.World() as world:
        checkpoints = lockstep.Checkpoints(folder, model, world)
        shard(model, init_device_mesh(device.type, (size,)))
        with pytest.raises(lockstep.Error, match="is a DTensor"):
            checkpoints.save(step=1)


def test_accelerate(model, batches, expected, device, size, unshared):
    accelerate = pytest.importorskip("accelerate")
    accelerator = accelerate.Accelerator(cpu=device.type == "cpu")
    loader = torch.utils.data.DataLoader(batches.flatten(0, 1).cpu(), batch_size=ROWS // size)
    parallel, optimizer, loader = accelerator.prepare(model, adam(model), loader)
    train(parallel, optimizer, loader)
    assert (accelerator.num_processes, dist.get_backend()) == (size, "lockstep")
    assert_weights(model, expected)


def test_lightning(model, batches, expected, device, size, unshared):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return self.model(batch)

        def configure_optimizers(self):
            return adam(self)

    rows = batches.flatten(0, 1).cpu()
    sampler = torch.utils.data.DistributedSampler(rows, shuffle=False)
    lightning.Trainer(
        accelerator=device.type,
        devices=size,
        strategy=lightning.pytorch.strategies.DDPStrategy(process_group_backend="lockstep"),
        max_epochs=1,
        barebones=True,
    ).fit(Task(), torch.utils.data.DataLoader(rows, ROWS // size, sampler=sampler))
    assert_weights(model.to(device), expected)


@pytest.mark.parametrize("is_sharded", [False, True])
def test_our_samplers_unequal_shares_are_refused(is_sharded, model, batches, device, size, several):
    if is_sharded:
        parallel = shard(model, init_device_mesh(device.type, (size,)))
    else:
        parallel = DistributedDataParallel(model)
    with lockstep.World() as world:
        even, uneven = (lockstep.Sampler(n, world, global_batch_size=n) for n in (ROWS, ROWS - 1))
        train(parallel, adam(model), (batches[0, rows] for rows in even.epoch(0)))
        with pytest.raises(lockstep.Error, match="unequal shares of this batch"):
            train(parallel, adam(model), (batches[0, rows] for rows in uneven.epoch(0)))
