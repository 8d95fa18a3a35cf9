"""Loading, steps of training, and what they save."""

import copy
import itertools
import os
import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, TensorDataset

import lockstep
from features.registry import Sides, device, feature, quietly, world

dcp = import_module("torch.distributed.checkpoint")
state_dicts = import_module("torch.distributed.checkpoint.state_dict")
safetensors = import_module("safetensors.torch")
ROWS = 8
PARAMETERS = 97_000, 9_700_000

_own_folder = tempfile.TemporaryDirectory()
_folder = Path(lockstep.gather_by_rank(world, _own_folder.name)[0])
_numbers = itertools.count()


def new_path() -> Path:
    return _folder / str(next(_numbers))


def run_through(batches: Iterable[object]) -> None:
    for _ in batches:
        pass


class Samples(TensorDataset):
    """A data set of the script's own, of which a loader has to take one sample at a time."""


def shuffled(data: Any) -> DistributedSampler[int]:
    return DistributedSampler(data, world.size, world.rank)


def sampler_of(count: int, rows: int = ROWS) -> lockstep.Sampler:
    return lockstep.Sampler(count, world, global_batch_size=rows * world.size, shuffle=True)


def epochs(rows: int, count: int) -> Sides:
    ours = sampler_of(count, rows)
    theirs = BatchSampler(shuffled(range(count)), rows, drop_last=False)
    return lambda: run_through(ours.epoch(0)), lambda: run_through(theirs)


for each in ROWS, 64:
    name = f"an epoch of {{}} indices, {each} a batch"
    feature(name, "DistributedSampler", 101, 20_001)(partial(epochs, each))


def their_epoch(data: Samples) -> Callable[[], None]:
    loader = DataLoader(data, ROWS, sampler=shuffled(data))
    return lambda: run_through([each.to(device) for each in batch] for batch in loader)


@feature("DataLoader, {} samples", "DistributedSampler", 101, 2_001)
def _(count: int) -> Sides:
    data = Samples(torch.ones(count, 16), torch.ones(count))
    loader = lockstep.DataLoader(data, sampler_of(count))
    return (
        lambda: run_through([each.to(device) for each in batch or ()] for batch in loader.epoch(0)),
        their_epoch(data),
    )


@feature("a prepared loader, {} samples", "DistributedSampler", 101, 2_001)
def _(count: int) -> Sides:
    data = Samples(torch.ones(count, 16), torch.ones(count))
    _, loader = lockstep.prepare(nn.Linear(1, 1), DataLoader(data, ROWS * world.size, True))
    return lambda: run_through(loader), their_epoch(data)


def mlp(parameters: int) -> nn.Sequential:
    torch.manual_seed(0)
    width = round((parameters / 24) ** 0.5)
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(24))).to(device)


def loss_of(model: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    return model(inputs).square().mean()


def inputs_of(model: nn.Module) -> Tensor:
    return torch.ones(ROWS, next(model.parameters()).size(1), device=device)


def steps(parameters: int, *, is_sharded: bool) -> Sides:
    ours, theirs = mlp(parameters), mlp(parameters)
    inputs, parallel = inputs_of(ours), lockstep.DataParallel(ours, world)
    wrapped = DistributedDataParallel(theirs, gradient_as_bucket_view=True)
    adamw = torch.optim.AdamW
    optimizers = (
        [
            lockstep.ShardedOptimizer(parallel, ours.parameters(), adamw),
            ZeroRedundancyOptimizer(theirs.parameters(), adamw, fused=True),
        ]
        if is_sharded
        else [adamw(model.parameters(), fused=True) for model in (ours, theirs)]
    )

    def our_step() -> None:
        optimizers[0].zero_grad()
        parallel.backward(loss_of(ours, inputs), ROWS)
        parallel.clip_grad_norm(1.0)
        optimizers[0].step()

    def their_step() -> None:
        optimizers[1].zero_grad()
        loss_of(wrapped, inputs).backward()
        nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        optimizers[1].step()

    return our_step, their_step


@feature("a clipped step, {} weights", "DDP", 9_700, 970_000)
def _(parameters: int) -> Sides:
    return steps(parameters, is_sharded=False)


@feature("ShardedOptimizer, {} weights", "DDP with ZeRO", 9_700, 970_000)
def _(parameters: int) -> Sides:
    return steps(parameters, is_sharded=True)


@feature("MobileNetV3 with sync BN, {} images", "local batch norm", 2, 8, 0.88)
def _(images: int) -> Sides:
    torch.manual_seed(0)
    plain = import_module("torchvision.models").mobilenet_v3_small(num_classes=10).to(device)
    synchronized, inputs = copy.deepcopy(plain), torch.randn(images, 3, 32, 32, device=device)
    lockstep.synchronize_batch_norm(synchronized, world)

    def side(model: nn.Module) -> Callable[[], None]:
        optimizer = torch.optim.SGD(model.parameters(), 1e-6, fused=True)

        def step() -> None:
            optimizer.zero_grad()
            loss_of(model, inputs).backward()
            optimizer.step()

        return step

    return side(synchronized), side(plain)


@feature("load_weights, {} weights", "safetensors", *PARAMETERS)
def _(parameters: int) -> Sides:
    model, path = mlp(parameters), new_path().with_suffix(".safetensors")
    lockstep.save_weights(path, model, world)
    return (
        quietly(lockstep.load_weights, path, model, world),
        lambda: model.load_state_dict(safetensors.load_file(path)),
    )


@feature("save_weights, {} weights", "safetensors, fsync", *PARAMETERS)
def _(parameters: int) -> Sides:
    model, ours, theirs = mlp(parameters), new_path().with_suffix(".safetensors"), new_path()

    def save_file() -> None:
        if world.rank == 0:
            safetensors.save_model(model, theirs)
            with theirs.open("rb") as file:
                os.fsync(file)
        world.barrier()

    return quietly(lockstep.save_weights, ours, model, world), save_file


class Run:
    """A model with AdamW, saved on both sides."""

    def __init__(self, parameters: int) -> None:
        self.model = mlp(parameters)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), fused=True)
        loss_of(self.model, inputs_of(self.model)).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.checkpoints = lockstep.Checkpoints(
            new_path(), self.model, world, optimizers=[self.optimizer], keep=1
        )
        self.steps, self.their_folder = itertools.count(), new_path()
        self.save()
        self.save_with_dcp()

    def save(self) -> None:
        self.checkpoints.save(step=next(self.steps))

    def state(self) -> dict[str, Any]:
        parts = state_dicts.get_state_dict(self.model, self.optimizer)
        return dict(zip(("model", "optimizer"), parts, strict=True))

    def save_with_dcp(self) -> None:
        dcp.save(self.state(), checkpoint_id=self.their_folder)

    def resume_with_dcp(self) -> None:
        dcp.load(state := self.state(), checkpoint_id=self.their_folder)
        state_dicts.set_state_dict(
            self.model,
            self.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
        )


@feature("save, {} weights and AdamW", "distributed checkpoint", *PARAMETERS, 1.5)
def _(parameters: int) -> Sides:
    run = Run(parameters)
    return run.save, run.save_with_dcp


@feature("resume, {} weights and AdamW", "distributed checkpoint", *PARAMETERS, 1.2)
def _(parameters: int) -> Sides:
    run = Run(parameters)
    return quietly(run.checkpoints.resume), run.resume_with_dcp
