"""Which parameters the live `DataParallel` objects share, and checks of each optimizer by that."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lockstep._support.arguments import is_shard
from lockstep._support.errors import raise_locally
from lockstep._support.live_objects import instances_of
from lockstep._training.fillers import sampler_loops


class _Checked:
    """What is known of an optimizer while it has `size` parameters."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        listed = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self.size = len(listed)
        owners = owners_of(listed)
        if any(owner._watch for owner in owners):
            _move_state(optimizer, listed)
        # Maps each owner of the parameters to its count of steps, as of the optimizer's last step.
        self.owners = weakref.WeakKeyDictionary({o: 0 for o in owners if o._checks_replicas})
        # An optimizer that wraps another may leave the parts of a gradient to that one.
        wraps = any(isinstance(each, torch.optim.Optimizer) for each in vars(optimizer).values())
        takes_parts = wraps or hasattr(optimizer, "_takes_parts")
        self.ids_needing_whole = set() if takes_parts else set(map(id, listed))
        shared = set().union(*_shared.values())
        is_checked = owners and any(owner._checks_replicas for owner in _shared)
        # The parameters that no `DataParallel` has. Any may be unfrozen later.
        self.outsiders = [each for each in listed if is_checked and id(each) not in shared]
        shapes = {shard.shape for o in _shared if o._sharded for shard in o._sharded.shards}
        is_unsharded = all(not is_shard(each) and each.shape in shapes for each in listed)
        self.is_from_before_sharding = is_unsharded and not owners
        self.is_of_pytorchs_wrapper: bool | None = None


# Maps each `DataParallel`, an owner, to the ids of its parameters, which the core keeps alive.
_shared: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()
_checked: weakref.WeakKeyDictionary[object, _Checked] = weakref.WeakKeyDictionary()


def register(owner: object, parameters: Iterable[Tensor]) -> None:
    _shared[owner] = set(map(id, parameters))
    _checked.clear()


def owners_of(parameters: Iterable[Tensor]) -> list[Any]:
    ids = set(map(id, parameters))
    return [owner for owner, own in _shared.items() if own & ids]


@functools.cache
def check_optimizers() -> None:
    """From now on, an optimizer may not step with gradients that are not the global batch's."""
    register_optimizer_step_pre_hook(_check)


def _check(optimizer: torch.optim.Optimizer, *arguments: object) -> None:
    if torch.compiler.is_compiling():
        return
    size = sum(len(group["params"]) for group in optimizer.param_groups)
    known = _checked.get(optimizer)
    if known is None or known.size != size:
        known = _checked[optimizer] = _Checked(optimizer)
    for parameter in known.outsiders:
        if parameter.requires_grad:
            _refuse_step(
                optimizer,
                f"expected only parameters of a DataParallel's model, got also one of the shape "
                f"{list(parameter.shape)}, whose gradient is this rank's alone. Put it in the "
                "model, or give it an optimizer of its own if the ranks are meant to differ in it.",
            )
    if known.is_from_before_sharding and all(each.grad is None for each in _trained_by(optimizer)):
        _refuse_step(
            optimizer,
            "expected the sharded model's parameters, got those from before fully_shard, which get "
            "no gradient. Make the optimizer after fully_shard.",
        )
    for owner, steps_before in known.owners.items():
        steps, name = owner._core.find_local_gradient()
        known.owners[owner] = steps
        if name and steps == steps_before:
            _refuse_step(
                optimizer,
                f"'{name}' has its gradient from a plain backward(), which no other rank sees. "
                "Write parallel.backward(loss) in place of loss.backward().",
            )
        if known.ids_needing_whole:
            _require_whole_gradients(optimizer, owner, known.ids_needing_whole)
    if not known.owners and not all(loop.is_even for loop in sampler_loops):
        if known.is_of_pytorchs_wrapper is None:
            known.is_of_pytorchs_wrapper = _is_of_pytorchs_wrapper(_trained_by(optimizer))
        if known.is_of_pytorchs_wrapper:
            _refuse_step(
                optimizer,
                "the Sampler gave the ranks unequal shares of this batch, which DDP and FSDP2 "
                "weigh alike. Use lockstep.DataParallel in their place, or give the Sampler "
                "drop_last and a global_batch_size that the number of ranks divides.",
            )


def _require_whole_gradients(optimizer: torch.optim.Optimizer, owner: Any, ids: set[int]) -> None:
    for name, parameter in owner._core.parameters_in_parts():
        if id(parameter) in ids:
            _refuse_step(
                optimizer,
                f"expected the whole gradient of '{name}', got the part that backward made for "
                "a ShardedOptimizer. Delete that optimizer and its scheduler before backward.",
            )


def _refuse_step(optimizer: torch.optim.Optimizer, cause: str) -> None:
    raise_locally(f"{type(optimizer).__name__}.step", cause)


def _trained_by(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]


def _move_state(optimizer: torch.optim.Optimizer, parameters: list[Tensor]) -> None:
    """State that was made before `prepare` moved the model, as Adagrad's is, has to follow it."""
    for parameter in parameters:
        state = optimizer.state.get(parameter, {})
        for name, value in state.items():
            if isinstance(value, Tensor) and name != "step" and value.shape == parameter.shape:
                state[name] = value.to(parameter.device)


def _is_of_pytorchs_wrapper(parameters: list[Tensor]) -> bool:
    wrappers = instances_of(nn.parallel.DistributedDataParallel)
    wrapped = {id(parameter) for wrapper in wrappers for parameter in wrapper.parameters()}
    return any(id(each) in wrapped or is_shard(each) for each in parameters)
