"""Which parameters the live `DataParallel` objects share, and a check of each optimizer by that."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lockstep._errors import refuse

# By the parameters' ids. The core keeps them alive for as long as their owner lives.
_shared: weakref.WeakKeyDictionary[object, set[int]] = weakref.WeakKeyDictionary()
_checked_sizes: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()


def register(owner: object, parameters: Iterable[Tensor]) -> None:
    _shared[owner] = set(map(id, parameters))


def owners_of(parameters: Iterable[Tensor]) -> list[object]:
    ids = set(map(id, parameters))
    return [owner for owner, own in _shared.items() if own & ids]


@functools.cache
def check_optimizers() -> None:
    """From now on, an optimizer may not mix shared parameters with others, which would drift."""
    register_optimizer_step_pre_hook(_check)


def _check(optimizer: torch.optim.Optimizer, *arguments: object) -> None:
    size = sum(len(group["params"]) for group in optimizer.param_groups)
    if torch.compiler.is_compiling() or _checked_sizes.get(optimizer) == size:
        return
    shared = set().union(*_shared.values())
    trained = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
    others = [parameter for parameter in trained if id(parameter) not in shared]
    if 0 < len(others) < len(trained):
        refuse(
            None,
            f"{type(optimizer).__name__}.step",
            f"expected only parameters of a DataParallel's model, got also one of the shape "
            f"{list(others[0].shape)}, whose gradient is this rank's alone. Put it in the model, "
            "or give it an optimizer of its own if the ranks are meant to differ in it.",
        )
    _checked_sizes[optimizer] = size
