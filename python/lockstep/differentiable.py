"""Collectives that autograd sees.

They are checked as those of `Group` are, and so is the call that each makes in backward. A rank's
tensor gets the gradient of all ranks' losses, so a loss over the global batch trains under
`DataParallel` as it would in one process. A rank that calls `DataParallel.idle` in their place
takes part without data.

>>> x = torch.ones(2, requires_grad=True)
>>> lockstep.differentiable.all_gather(x, world).sum().backward()
>>> x.grad
tensor([1., 1.])
"""

from torch import Tensor

from lockstep._comm.group import Group, Reduce
from lockstep._support.signatures import collective

__all__ = ["all_gather", "all_gather_ragged", "all_reduce", "reduce_scatter"]


@collective
def all_gather(tensor: Tensor, group: Group, *, label: str = "") -> Tensor:
    """Every rank's tensor, stacked. It raises if a rank is idle, which has no part to stack."""
    return group._core.differentiable_all_gather(tensor, label)


@collective
def all_gather_ragged(tensor: Tensor, group: Group, *, label: str = "") -> list[Tensor]:
    """Every rank's tensor, of any shape. An idle rank's has no rows."""
    return group._core.differentiable_all_gather_ragged(tensor, label)


@collective
def all_reduce(tensor: Tensor, group: Group, op: str = Reduce.sum, *, label: str = "") -> Tensor:
    """The sum or the mean over the ranks that are not idle, in a new tensor."""
    return group._core.differentiable_all_reduce(tensor, op, label)


@collective
def reduce_scatter(parts: Tensor, group: Group, op: str = Reduce.sum, *, label: str = "") -> Tensor:
    """The same of their `parts[rank]`, where `parts` has the shape `[size, ...]`."""
    return group._core.differentiable_reduce_scatter(parts, op, label)
