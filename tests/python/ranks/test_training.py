import copy
import gc
import pickle
import traceback
import weakref

import pytest
import torch
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import lockstep
from training import (
    BATCHES,
    assert_same,
    assert_trains_as_one_process,
    loss_of,
    mlp,
    sgd,
    share,
    train,
    train_alone,
)


class Branches(nn.Module):
    """A tied weight, a frozen one, and a layer that nothing uses."""

    def __init__(self):
        super().__init__()
        self.body, self.again, self.spare = mlp(), nn.Linear(4, 6), nn.Linear(2, 2)
        self.again.weight = self.body[0].weight
        self.again.bias.requires_grad_(False)

    def forward(self, x):
        return self.body(x) + self.again(x)[:, :3]


class Recomputed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.first, self.reentrant = nn.Linear(4, 4), reentrant
        self.rest = mlp(nn.BatchNorm1d(6))

    def forward(self, x):
        return checkpoint(self.rest, self.first(x), use_reentrant=self.reentrant)


def test_tied_frozen_and_unused_parameters(world):
    model = Branches()
    parallel = assert_trains_as_one_process(model, world)
    assert (
        lockstep.UnusedParameter("spare.bias", list(range(world.size)))
        in parallel.unused_parameters
    )
    assert model.spare.bias.grad is None


@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing_with_batch_norm(world, reentrant):
    assert_trains_as_one_process(
        Recomputed(reentrant), world, batches=[*BATCHES[:3], BATCHES[0][:2]]
    )


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
def test_compile(world, backend):
    def compile_after_first_use(model):
        return torch.compile(model, backend=backend)

    assert_trains_as_one_process(
        mlp(nn.BatchNorm1d(6)), world, compile_after_first_use, BATCHES[:3]
    )


def test_a_model_that_was_compiled_and_run_first(world):
    model = mlp(nn.BatchNorm1d(6)).to(world.device)
    compiled = torch.compile(model, backend="aot_eager")
    for rows in BATCHES[:3]:
        loss_of(compiled, rows)
    reference = copy.deepcopy(model).cpu()
    lockstep.synchronize_batch_norm(compiled, world)
    train(
        compiled,
        lockstep.DataParallel(compiled, world),
        sgd(model.parameters()),
        world,
        BATCHES[:3],
    )
    assert_same(model, train_alone(reference, sgd(reference.parameters()), BATCHES[:3]))


@pytest.mark.parametrize("is_late", [False, True])
def test_users_hooks_run_and_displace_nothing(world, is_late):
    model, seen = mlp(), []

    def add_hooks(model):
        model[0].weight.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.shape))
        model[0].bias.register_hook(lambda gradient: seen.append("tensor"))
        model[2].register_full_backward_hook(lambda *_: seen.append("module"))

    if not is_late:
        add_hooks(model.to(world.device))
    reference = mlp()
    reference.load_state_dict(model.state_dict())
    parallel = lockstep.DataParallel(model.to(world.device), world)
    if is_late:
        add_hooks(model)
    train(model, parallel, sgd(model.parameters()), world, BATCHES[:2])
    assert_same(model, train_alone(reference, sgd(reference.parameters()), BATCHES[:2]))
    assert sorted(seen, key=str) == sorted(["module", "tensor", torch.Size([6, 4])] * 2, key=str)


def test_conversion_after_synchronising(world):
    model = mlp(nn.BatchNorm1d(6)).float()
    reference = copy.deepcopy(model).double()
    lockstep.synchronize_batch_norm(model, world)
    parallel = lockstep.DataParallel(model, world)
    model.to(world.device, torch.float64)
    train(model, parallel, sgd(model.parameters()), world, BATCHES[:3])
    assert_same(model, train_alone(reference, sgd(reference.parameters()), BATCHES[:3]))


def test_pickles_and_desynchronized_copies_are_plain_models(world):
    model = mlp(nn.BatchNorm1d(6))
    parallel = assert_trains_as_one_process(model, world, batches=BATCHES[:3])
    pickled = pickle.dumps(model)
    assert b"lockstep" not in pickled
    before = copy.deepcopy(model)
    if world.rank == 0:
        twins = [copy.deepcopy(model), pickle.loads(pickled)]
        lockstep.desynchronize_batch_norm(twins[0])
        assert_same(*(train_alone(twin, sgd(twin.parameters()), BATCHES[:2]) for twin in twins), 0)
        assert not twins[0][1].running_mean.equal(model[1].running_mean)
    assert_same(model, before, 0)
    parallel.verify_replicas()


def test_a_model_is_freed_without_the_cycle_collector(world):
    model = mlp(nn.BatchNorm1d(6))
    parallel = assert_trains_as_one_process(model, world, batches=BATCHES[:1])
    layer = weakref.ref(model[1])
    gc.collect()
    del model
    assert layer() is None
    assert parallel.idle().total_weight == 0


def test_autocast(world):
    torch.set_default_dtype(torch.float32)
    model = mlp(nn.BatchNorm1d(6)).to(world.device)
    reference = copy.deepcopy(model)
    lockstep.synchronize_batch_norm(model, world)
    parallel = lockstep.DataParallel(model, world)
    rows = share(torch.arange(16), world)
    with torch.autocast(world.device.type, torch.bfloat16):
        assert model(torch.ones(2, 4, device=world.device)).dtype == torch.bfloat16
        loss, whole = loss_of(model, rows), loss_of(reference, torch.arange(16))
    parallel.backward(loss, len(rows))
    whole.backward()
    torch.testing.assert_close(model[3].weight.grad, reference[3].weight.grad, atol=0.01, rtol=0)
    torch.testing.assert_close(model[0].weight.grad, reference[0].weight.grad, atol=0.01, rtol=0)


def test_accumulation_clipping_and_the_reported_loss(world):
    model = mlp()
    reference = copy.deepcopy(model)
    whole = loss_of(reference, torch.arange(16))
    whole.backward()
    norm = nn.utils.clip_grad_norm_(reference.parameters(), 0.1)
    options = {"report_loss": True, "loss_scaling": lockstep.LossScaling(8), "buffers": "local"}
    parallel = lockstep.DataParallel(model.to(world.device), world, **options)
    *earlier, last = share(torch.arange(16), world).tensor_split(world.rank + 2)
    for rows in earlier:
        parallel.accumulate_sum(loss_of(model, rows) * len(rows), torch.tensor(len(rows)))
    step = parallel.backward(loss_of(model, last), len(last))
    assert (step.total_weight, step.overflowed, parallel.loss_scale) == (16, False, 8)
    torch.testing.assert_close(
        [step.mean_loss, parallel.clip_grad_norm(0.1), model[0].bias.grad],
        [whole.detach(), norm, reference[0].bias.grad],
        check_device=False,
    )


def test_a_users_exception_in_backward_keeps_its_type_and_traceback(world):
    class Diverged(ArithmeticError):
        pass

    def explode(gradient):
        raise Diverged("too large")

    model = mlp().to(world.device)
    parallel = lockstep.DataParallel(model, world)
    loss = loss_of(model, BATCHES[0])
    if world.rank == 0:
        loss.register_hook(explode)
    with pytest.raises(
        Diverged if world.rank == 0 else lockstep.Error, match="too large"
    ) as caught:
        parallel.backward(loss, 7)
    if world.rank == 0:
        assert traceback.extract_tb(caught.tb)[-1].name == "explode"
    else:
        assert (caught.value.type, caught.value.ranks) == ("Diverged", (0,))
        assert "raised at test_training.py:" in str(caught.value)
    assert parallel.backward(loss_of(model, BATCHES[0]), 7).total_weight == 7 * world.size


@pytest.mark.parametrize(
    ("loss", "weight", "cause"),
    [(0.5, 1, "a tensor as the loss"), (None, "1", "a number as the weight")],
)
def test_a_bad_pass_in_mid_step_raises_on_all(world, loss, weight, cause):
    model = mlp().to(world.device)
    parallel = lockstep.DataParallel(model, world)
    parallel.accumulate(loss_of(model, BATCHES[0]), 7)
    good = loss_of(model, BATCHES[1])
    with pytest.raises(lockstep.Error, match=f"rank 0, in .*backward.*expected {cause}"):
        parallel.backward(*((loss or good, weight) if world.rank == 0 else (good, 5)))
    assert model[0].weight.grad is None


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: nn.LazyLinear(2), "'weight' is of a lazy module"),
        (lambda: nn.Linear(2, 2, device="meta"), "on the meta device"),
        (lambda: "model", "got a value of the type str"),
        (lambda: nn.DataParallel(nn.Identity(), [0]), "PyTorch's DataParallel"),
    ],
)
def test_what_cannot_work_is_refused_by_name(world, make, cause):
    with pytest.raises(lockstep.Error, match=f"rank 0, in DataParallel.*{cause}"):
        lockstep.DataParallel(make() if world.rank == 0 else mlp(), world)


def test_an_optimizer_that_calls_a_closure(world):
    def fit(model, backward):
        optimizer = optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")
        optimizer.step(lambda: optimizer.zero_grad() or backward().detach())
        return model

    model = mlp()
    reference = copy.deepcopy(model)
    fit(reference, lambda: (loss := loss_of(reference, BATCHES[0]), loss.backward())[0])
    parallel = lockstep.DataParallel(model.to(world.device), world, report_loss=True)
    rows = share(BATCHES[0], world)
    fit(model, lambda: parallel.backward(loss_of(model, rows), len(rows)).mean_loss)
    assert_same(model, reference, 1e-9)


def test_a_trained_tensor_outside_the_model_is_refused(world, several):
    model, temperature = mlp().to(world.device), nn.Parameter(torch.ones(()))
    parallel = lockstep.DataParallel(model, world)
    parallel.backward(loss_of(model, BATCHES[0]), 7)
    sgd([temperature]).step()
    with pytest.raises(lockstep.Error, match=r"SGD.step: .* one of the shape \[\]"):
        sgd([*model.parameters(), temperature]).step()
    other = mlp().to(world.device)
    _unchecked = lockstep.DataParallel(other, world, check_replicas=False)
    with pytest.raises(lockstep.Error, match=r"SGD.step: .* one of the shape \[\]"):
        sgd([*other.parameters(), temperature]).step()


def test_a_tensor_outside_the_model_that_is_unfrozen_later(world, several):
    model, scale = nn.Linear(2, 1).to(world.device), torch.ones(1, device=world.device)
    parallel = lockstep.DataParallel(model, world)
    optimizer = optim.SGD([*model.parameters(), scale], 0.1)

    def step():
        parallel.backward((model(scale.new_ones(3, 2)) * scale).mean(), 3)
        optimizer.step()

    step()
    scale.requires_grad_()
    with pytest.raises(lockstep.Error, match=r"also one of the shape \[1\]"):
        step()
