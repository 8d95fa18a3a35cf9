import copy
import random
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler

import lockstep
from training import BATCHES, assert_same, mlp, train, train_alone

TWICE = [*BATCHES[:3], *BATCHES[:3]]
OPTIMIZERS = {
    "SGD": partial(optim.SGD, momentum=0.9),
    "AdamW": optim.AdamW,
    "maximize": partial(optim.Adam, maximize=True),
    "Adagrad": partial(optim.Adagrad, initial_accumulator_value=0.1),
    "RMSprop": optim.RMSprop,
    "NAdam": optim.NAdam,
    "Adafactor": optim.Adafactor,
}
SCHEDULERS = {
    "cycle": partial(lr_scheduler.OneCycleLR, max_lr=0.05, total_steps=7),
    "steps": partial(lr_scheduler.MultiStepLR, milestones=[1, 4]),
    "sequence": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer,
        [
            lr_scheduler.LambdaLR(optimizer, lambda step: step / 2),
            lr_scheduler.CosineAnnealingLR(optimizer, 5),
        ],
        [2],
    ),
}


class Run:
    def __init__(self, group, folder, optimizer, scheduler="steps", reverse=False, **options):
        torch.manual_seed(0)
        self.group, self.model = group, mlp(nn.BatchNorm1d(6)).to(group.device)
        self.model[0].bias.requires_grad_(False)  # Its gradient is only rounding.
        lockstep.synchronize_batch_norm(self.model, group)
        self.parallel = lockstep.DataParallel(self.model, group)
        parameters = list(self.model.parameters())[:: -1 if reverse else 1]
        if optimizer == "sharded":
            self.optimizer = lockstep.ShardedOptimizer(
                self.parallel, parameters, optim.AdamW, lr=0.01
            )
        else:
            self.optimizer = OPTIMIZERS[optimizer](parameters, lr=0.01)
        self.scheduler = SCHEDULERS[scheduler](self.optimizer)
        self.checkpoints = lockstep.Checkpoints(
            folder,
            self.model,
            group,
            optimizers=[self.optimizer],
            schedulers=[self.scheduler],
            **options,
        )

    def train(self, batches):
        return train(
            self.model, self.parallel, self.optimizer, self.group, batches, scheduler=self.scheduler
        )


def uninterrupted(optimizer, scheduler):
    torch.manual_seed(0)
    model = mlp(nn.BatchNorm1d(6))
    model[0].bias.requires_grad_(False)
    optimizer = OPTIMIZERS[optimizer](model.parameters(), lr=0.01)
    return train_alone(model, optimizer, TWICE, scheduler=SCHEDULERS[scheduler](optimizer))


@pytest.mark.parametrize(
    ("saved", "resumed", "scheduler"),
    [(name, name, "steps") for name in OPTIMIZERS]
    + [("sharded", "AdamW", "cycle"), ("AdamW", "sharded", "sequence")],
)
def test_another_number_of_ranks_goes_on_as_one_process(
    world, folder, saved, resumed, scheduler, caplog
):
    first = world.subgroup(range(max(1, world.size - 1)))
    if first:
        run = Run(first, folder, saved, scheduler)
        run.train(TWICE[:3])
        run.checkpoints.save(step=3)
        del run
    world.barrier()
    run = Run(world, folder, resumed, scheduler, reverse=True)
    assert run.checkpoints.resume() == lockstep.Progress(step=3)
    reference = uninterrupted(resumed.replace("sharded", "AdamW"), scheduler)
    assert_same(run.train(TWICE[3:]), reference, 1e-9)
    assert not caplog.messages
    assert {file.suffix for file in folder.glob("step*/*")} == {".json", ".safetensors"}


def test_random_streams_and_values_come_back(world, folder):
    def draws():
        return random.random(), np.random.rand(), torch.rand(1, device=world.device).item()

    world.seed_per_rank(5)
    assert len(set(lockstep.gather_by_rank(world, draws()))) == world.size
    run = Run(world, folder, "SGD")
    world.seed_per_rank(6)
    values = {
        "n": 2**70,
        "flag": True,
        "python/x": 1,
        "t": torch.tensor(1),
        "deep": [(None, b"\0"), {1: {2}}, Counter("aa"), float("inf")],
    }
    run.checkpoints.save_async(step=1, epoch=2, batch=3, values=values | {"array": np.eye(2)})
    expected = draws()
    assert run.checkpoints.wait() == folder / "step-00000001"
    progress = run.checkpoints.resume()
    assert draws() == expected
    assert progress.values.pop("array").tolist() == [[1, 0], [0, 1]]
    assert progress == lockstep.Progress(1, 2, 3, values)
    assert {k: type(v) for k, v in progress.values.items()} == {
        k: type(v) for k, v in values.items()
    }


class Counting(nn.Linear):
    count = 0

    def get_extra_state(self):
        return {"count": self.count}

    def set_extra_state(self, state):
        self.count = state["count"]


def test_objects_extra_state_and_added_groups(world, folder):
    def make():
        model = nn.Sequential(Counting(2, 2), nn.Linear(2, 2))
        model.register_buffer("cache", torch.rand(world.rank + 1), persistent=False)
        optimizer = optim.Adam(model[0].parameters())
        objects = {
            "loss": lockstep.Summary(),
            "scaler": torch.GradScaler("cpu"),
            "average": copy.deepcopy(model[1]),
        }
        compiled = torch.compile(model, backend="eager")
        return (
            model,
            optimizer,
            objects,
            lockstep.Checkpoints(folder, compiled, world, optimizers=[optimizer], objects=objects),
        )

    model, optimizer, objects, checkpoints = make()
    model[0].count = 7
    optimizer.add_param_group({"params": model[1].parameters(), "lr": 0.5, "name": "head"})
    objects["loss"].update(world.rank)
    objects["scaler"].set_growth_interval(5)
    checkpoints.save(step=1)
    other, optimizer, restored, checkpoints = make()
    checkpoints.resume()
    assert (other[0].count, optimizer.param_groups[1]["lr"], optimizer.param_groups[1]["name"]) == (
        7,
        0.5,
        "head",
    )
    assert restored["loss"].compute(world).sum == sum(range(world.size))
    assert restored["scaler"].get_growth_interval() == 5
    assert_same(restored["average"], objects["average"], 0)
    plain = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    lockstep.load_weights(folder / "step-00000001/model.safetensors", plain, world)
    assert plain[1].weight.equal(model[1].weight)


def test_the_best_is_kept(world, folder):
    run = Run(world, folder, "SGD", keep=1, keep_best=lockstep.KeepBest("loss", lowest=True))
    for step, loss in enumerate([3.0, np.float32(1), torch.tensor(2.0)]):
        run.checkpoints.save(step=step, values={"loss": loss})
    assert (run.checkpoints.resume_best().step, run.checkpoints.resume().step) == (1, 2)


def test_what_does_not_fit_is_refused_and_changes_nothing(world, folder):
    run = Run(world, folder, "NAdam")
    with pytest.raises(lockstep.Error, match=r"the type object at 'a'\[0\].*holds no pickle"):
        run.checkpoints.save(step=1, values={"a": [object()]} if world.rank == 0 else {})
    run.train(TWICE[:1])
    run.checkpoints.save(step=1)
    for other, cause in (
        (Run(world, folder, "Adafactor"), "got torch.NAdam"),
        (Run(world, folder, "NAdam", "cycle"), "got that of a MultiStepLR"),
    ):
        before = copy.deepcopy(other.model)
        with pytest.raises(lockstep.Error, match=cause):
            other.checkpoints.resume()
        assert_same(other.model, before, 0)


def test_a_damaged_checkpoint_is_skipped_with_a_logged_message(world, folder, caplog):
    run = Run(world, folder, "SGD")
    run.checkpoints.save(step=1)
    newest = run.checkpoints.save(step=2)
    if world.rank == 0:
        (newest / "model.safetensors").write_bytes(b"")
    assert run.checkpoints.resume().step == 1
    logged = [record.name for record in caplog.records if "Resuming from" in record.getMessage()]
    assert logged == (["lockstep"] if world.rank == 0 else [])


def test_a_loss_scale_and_a_hooks_state_come_back(world, folder, recwarn):
    def make(scale):
        model = mlp().to(world.device)
        parallel = lockstep.DataParallel(model, world, loss_scaling=lockstep.LossScaling(scale))
        optimizer = optim.AdamW(model.parameters())
        train(model, parallel, optimizer, world, BATCHES[:1])
        return (
            parallel,
            optimizer,
            partial(lockstep.Checkpoints, folder, model, world, optimizers=[optimizer]),
        )

    parallel, optimizer, checkpoints = make(4)
    checkpoints()
    assert sum("`loss_scales`" in str(warning.message) for warning in recwarn) == (world.rank == 0)
    next(iter(optimizer.state.values()))["average"] = torch.ones(2)
    checkpoints(loss_scales=[parallel]).save(step=1)
    parallel, optimizer, checkpoints = make(64)
    checkpoints(loss_scales=[parallel]).resume()
    assert parallel.loss_scale == 4
    assert next(iter(optimizer.state.values()))["average"].tolist() == [1, 1]


def test_the_remedy_for_other_names_is_python(world, folder):
    def model(body, head):
        layers = torch.nn.Linear(2, 3), torch.nn.Linear(3, head)
        return torch.nn.ModuleDict({body: layers[0], "head": layers[1], "same": torch.nn.PReLU()})

    saved, other = model("bert", 4), model("encoder", 5)
    lockstep.save_weights(folder / "w.safetensors", saved, world)
    with pytest.raises(lockstep.Error, match=r"ignore=.*rename=") as caught:
        lockstep.load_weights(folder / "w.safetensors", other, world)
    options = eval(f"dict({caught.value.cause.split('`')[1]})")
    lockstep.load_weights(folder / "w.safetensors", other, world, **options)
    assert other.encoder.weight.equal(saved.bert.weight)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_weights_are_read_into_place_in_pieces(world, folder, dtype):
    def model():
        return nn.Sequential(nn.Linear(1013, 301), nn.Conv2d(3, 5, 2))

    saved, other = model(), model().to(world.device, dtype, memory_format=torch.channels_last)
    lockstep.save_weights(folder / "w.safetensors", saved, world)
    places = [(each.data_ptr(), each.stride()) for each in other.parameters()]
    stale = other[0](torch.ones(1013, dtype=dtype, device=world.device, requires_grad=True)).sum()
    lockstep.load_weights(folder / "w.safetensors", other, world)
    assert_same(other, saved.to(dtype), 0)
    assert [(each.data_ptr(), each.stride()) for each in other.parameters()] == places
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_a_transient_buffer_is_saved_once_it_has_changed(world, folder):
    def start(mask):
        model = nn.Linear(2, 2).to(world.device)
        for name, value in ("count", 0.0), ("mask", mask):
            model.register_buffer(name, torch.tensor(value, device=world.device), persistent=False)
        return model, lockstep.Checkpoints(folder, model, world)

    model, checkpoints = start(mask=1.0)
    model.count.data.add_(3 + world.rank)
    checkpoints.save(step=1)
    model, checkpoints = start(mask=2.0)
    checkpoints.resume()
    assert (model.count.item(), model.mask.item()) == (3 + world.rank, 2)
