"""Groups of ranks, and their collectives."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import Any, Generic, TypeVar, overload

import torch
from torch import Tensor

from lockstep import _core
from lockstep._support.errors import ArgumentError, raise_locally
from lockstep._support.signatures import checked, collective

Result = TypeVar("Result", covariant=True)
Value = TypeVar("Value", Tensor, bool, int, float)
Number = TypeVar("Number", bool, int, float)


class Reduce(StrEnum):
    """How the ranks' values combine, element by element. A member's name does as well.

    `mean` needs a floating-point or complex type, and `min` and `max` a real one; they pass NaN on.
    For bool, `sum` and `max` mean "or". Half and bfloat16 add up in float, and are rounded once.
    Where one rank passes a float and another an int, all get floats.
    """

    sum = "sum"
    mean = "mean"
    min = "min"
    max = "max"
    product = "product"


class Pending(Generic[Result]):
    """A call that is under way. Leave its tensors alone until `wait` has returned.

    >>> pending = world.all_gather_async(torch.ones(2))
    >>> pending.wait()
    tensor([[1., 1.]])
    """

    def __init__(self, core: _core.Pending, target: Result | None = None) -> None:
        self._core = core
        self._target = target

    @property
    def is_ready(self) -> bool:
        """Whether the exchange has ended, in success or failure. `wait` is still needed."""
        return self._core.is_ready()

    def wait(self) -> Result:
        """Returns or raises what the blocking call would have. It does not wait for the GPU."""
        core: Any = self._core
        result: Result = core.get()
        return result if self._target is None else self._target

    get = wait


class Group:
    """Some of a job's ranks, and the collectives among them. Get one from a `World`.

    Every rank of the group makes the same calls in the same order, from one thread at a time. Each
    call is checked: if ranks differ in operation, shape, dtype, root or `label`, or an argument is
    bad on one of them, all of them raise and no tensor changes. A `label` tells apart calls that
    look alike.

    Tensors may have any strides and be on any device. A result is on the device of its argument,
    and has the same bits on every rank. Autograd does not see these calls: see `differentiable`.

    Each `_async` form returns a `Pending` at once, and pairs with either form on the other ranks.
    """

    def __init__(self, core: _core.Group) -> None:
        self._core = core

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: rank {self.rank} of {self.size}, on {self.device}>"

    def __deepcopy__(self, memo: object) -> Group:
        """A copy of a model that holds a group refers to the same group."""
        return self

    def __reduce__(self) -> str:
        raise_locally("pickle", "a group belongs to its process. Leave it out of what is pickled.")

    def _tensor_of(self, name: str, value: object, label: str) -> Any:
        """Collective for a number. Any other value is left for the core to refuse."""
        if isinstance(value, Tensor) or not isinstance(value, numbers.Real):
            return value
        dtype = torch.int64 if isinstance(value, numbers.Integral) else torch.float64
        own = torch.tensor(value, dtype=torch.bool if isinstance(value, bool) else dtype)
        return own.to(self._core.widest_type(name, own.dtype, label))

    def _in_place(self, name: str, value: Value, *arguments: Any) -> Value:
        if isinstance(value, int) and arguments[0] == "sum" and abs(value) * self.size >= 2**63:
            raise ArgumentError(f"expected a sum that fits 64 bits, got {value}. Pass a float.")
        tensor = self._tensor_of(name, value, arguments[-1])
        getattr(self._core, name)(tensor, *arguments)
        result: Value = value if tensor is value else tensor.item()
        return result

    def _stack(self, name: str, value: object, *arguments: Any) -> Any:
        tensor = self._tensor_of(name, value, arguments[-1])
        parts = getattr(self._core, name)(tensor, *arguments)
        return parts if parts is None or tensor is value else parts.tolist()

    @property
    def rank(self) -> int:
        """This process's place in the group, from 0. Ranks keep their order in every group."""
        return self._core.rank()

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._core.size()

    @property
    def device(self) -> torch.device:
        """The device that this process computes on: its GPU, or the CPU."""
        return self._core.device()

    @functools.cached_property
    def node(self) -> Group:
        """The ranks of this group on this machine. Does not communicate."""
        return Group(self._core.node())

    @collective
    def split(self, color: int, *, label: str = "") -> Group:
        """The ranks that passed the same `color`."""
        return Group(self._core.split(color, label))

    @collective
    def split_every(self, n: int, *, label: str = "") -> Group:
        """This rank's run of `n` consecutive ranks. `n` must divide `size`."""
        return Group(self._core.split_every(n, label))

    @collective
    def subgroup(self, ranks: Iterable[int], *, label: str = "") -> Group | None:
        """These `ranks` of this group; None on the others. All pass the same list."""
        core = self._core.subgroup(list(ranks), label)
        return None if core is None else Group(core)

    @collective
    def allocate_shared(
        self, shape: int | Sequence[int], dtype: torch.dtype | None = None, *, label: str = ""
    ) -> Tensor:
        """A CPU tensor of zeros, this rank's own, in memory that the machine's other ranks map.

        Where all pass theirs to this group's `all_reduce`, or the same contiguous part of it, it is
        reduced in place, without copies. In a group of several machines it is an ordinary tensor.
        """
        extents = [shape] if isinstance(shape, int) else shape
        return self._core.allocate_shared(extents, dtype or torch.get_default_dtype(), label)

    @collective
    def barrier(self, *, label: str = "") -> None:
        """Returns once every rank has called it. Does not wait for the GPU."""
        self._core.barrier(label)

    @collective
    def broadcast(self, value: Value, root: int = 0, *, label: str = "") -> Value:
        """Overwrites a tensor with the root's and returns it, or returns the root's number."""
        return self._in_place("broadcast", value, root, label)

    def all_reduce(self, value: Value, op: str = Reduce.sum, *, label: str = "") -> Value:
        """Combines every rank's tensor in place and returns it, or combines their numbers.

        >>> world.all_reduce(torch.tensor([1.0, 2.0]), "max")
        tensor([1., 2.])
        >>> world.all_reduce(3) == 3 * world.size
        True
        """
        if isinstance(value, Tensor):
            try:  # The decorator would add a quarter to the time of a small reduction.
                self._core.all_reduce(value, op, label)
                return value
            except ArgumentError:
                pass
        return self._all_reduce(value, op, label)

    @collective
    def _all_reduce(self, value: Value, op: str, label: str) -> Value:
        return self._in_place("all_reduce", value, op, label)

    @collective
    def reduce(
        self, value: Value, op: str = Reduce.sum, root: int = 0, *, label: str = ""
    ) -> Value:
        """As `all_reduce` on the root. The others keep their own value."""
        return self._in_place("reduce", value, op, root, label)

    def any(self, condition: object, *, label: str = "") -> bool:
        """Whether `condition` holds on some rank."""
        return self.all_reduce(bool(condition), Reduce.max, label=label)

    def all(self, condition: object, *, label: str = "") -> bool:
        """Whether `condition` holds on every rank."""
        return self.all_reduce(bool(condition), Reduce.min, label=label)

    @overload
    def all_gather(self, value: Tensor, *, label: str = "") -> Tensor: ...
    @overload
    def all_gather(self, value: Number, *, label: str = "") -> list[Number]: ...
    @collective
    def all_gather(self, value: object, *, label: str = "") -> Any:
        """Every rank's tensor, stacked to the shape `[size, ...]`, or a list of their numbers.

        >>> world.all_gather(world.rank)
        [0]
        """
        return self._stack("all_gather", value, label)

    @overload
    def gather(self, value: Tensor, root: int = 0, *, label: str = "") -> Tensor | None: ...
    @overload
    def gather(self, value: Number, root: int = 0, *, label: str = "") -> list[Number] | None: ...
    @collective
    def gather(self, value: object, root: int = 0, *, label: str = "") -> Any:
        """As `all_gather` on the root; None elsewhere."""
        return self._stack("gather", value, root, label)

    @collective
    def all_gather_into(self, parts: Tensor, tensor: Tensor, *, label: str = "") -> Tensor:
        """As `all_gather`, into `parts`, which it returns. `tensor` may be a part of `parts`."""
        self._core.all_gather_into(parts, tensor, label)
        return parts

    @collective
    def all_gather_ragged(self, tensor: Tensor, *, label: str = "") -> list[Tensor]:
        """Every rank's tensor, where ranks agree on the dtype and the number of dimensions only."""
        return self._core.all_gather_ragged(tensor, label)

    @collective
    def gather_ragged(self, tensor: Tensor, root: int = 0, *, label: str = "") -> list[Tensor]:
        """As `all_gather_ragged` on the root; empty elsewhere."""
        return self._core.gather_ragged(tensor, root, label)

    @collective
    def scatter(self, parts: Tensor | None, root: int = 0, *, label: str = "") -> Tensor:
        """The root's `parts[rank]`, where `parts` has the shape `[size, ...]`. Others pass None."""
        return self._core.scatter(parts, root, label)

    @collective
    def reduce_scatter(self, parts: Tensor, op: str = Reduce.sum, *, label: str = "") -> Tensor:
        """The combination of every rank's `parts[rank]`, for `parts` of the shape `[size, ...]`."""
        return self._core.reduce_scatter(parts, op, label)

    @collective
    def reduce_scatter_into(
        self, part: Tensor, parts: Tensor, op: str = Reduce.sum, *, label: str = ""
    ) -> Tensor:
        """As `reduce_scatter`, into `part`, which it returns. That may be a part of `parts`."""
        self._core.reduce_scatter_into(part, parts, op, label)
        return part

    @collective
    def all_to_all(self, parts: Tensor, *, label: str = "") -> Tensor:
        """Every rank's `parts[rank]`, stacked, where `parts` has the shape `[size, ...]`."""
        return self._core.all_to_all(parts, label)

    @collective
    def all_to_all_ragged(self, parts: Sequence[Tensor], *, label: str = "") -> list[Tensor]:
        """Every rank's `parts[rank]`. All agree in the dtype and the number of dimensions only."""
        return self._core.all_to_all_ragged(list(parts), label)

    @checked
    def send(self, tensor: Tensor, to: int, *, label: str = "") -> None:
        """Sends a tensor to the rank `to`, and returns once that has called `recv`."""
        self._core.send(tensor, to, label)

    @checked
    def recv(self, tensor: Tensor, source: int, *, label: str = "") -> Tensor:
        """Overwrites `tensor` with what `source` sends, of the same dtype and shape; returns it."""
        self._core.recv(tensor, source, label)
        return tensor

    @collective
    def barrier_async(self, *, label: str = "") -> Pending[None]:
        """Starts `barrier`."""
        return Pending(self._core.barrier_async(label))

    @collective
    def broadcast_async(self, tensor: Tensor, root: int = 0, *, label: str = "") -> Pending[Tensor]:
        """Starts `broadcast`."""
        return Pending(self._core.broadcast_async(tensor, root, label), tensor)

    @collective
    def all_reduce_async(
        self, tensor: Tensor, op: str = Reduce.sum, *, label: str = ""
    ) -> Pending[Tensor]:
        """Starts `all_reduce`."""
        return Pending(self._core.all_reduce_async(tensor, op, label), tensor)

    @collective
    def reduce_async(
        self, tensor: Tensor, op: str = Reduce.sum, root: int = 0, *, label: str = ""
    ) -> Pending[Tensor]:
        """Starts `reduce`."""
        return Pending(self._core.reduce_async(tensor, op, root, label), tensor)

    @collective
    def all_gather_async(self, tensor: Tensor, *, label: str = "") -> Pending[Tensor]:
        """Starts `all_gather`."""
        return Pending(self._core.all_gather_async(tensor, label))

    @collective
    def gather_async(
        self, tensor: Tensor, root: int = 0, *, label: str = ""
    ) -> Pending[Tensor | None]:
        """Starts `gather`."""
        return Pending(self._core.gather_async(tensor, root, label))

    @collective
    def all_gather_into_async(
        self, parts: Tensor, tensor: Tensor, *, label: str = ""
    ) -> Pending[Tensor]:
        """Starts `all_gather_into`."""
        return Pending(self._core.all_gather_into_async(parts, tensor, label), parts)

    @collective
    def all_gather_ragged_async(self, tensor: Tensor, *, label: str = "") -> Pending[list[Tensor]]:
        """Starts `all_gather_ragged`."""
        return Pending(self._core.all_gather_ragged_async(tensor, label))

    @collective
    def gather_ragged_async(
        self, tensor: Tensor, root: int = 0, *, label: str = ""
    ) -> Pending[list[Tensor]]:
        """Starts `gather_ragged`."""
        return Pending(self._core.gather_ragged_async(tensor, root, label))

    @collective
    def scatter_async(
        self, parts: Tensor | None, root: int = 0, *, label: str = ""
    ) -> Pending[Tensor]:
        """Starts `scatter`."""
        return Pending(self._core.scatter_async(parts, root, label))

    @collective
    def reduce_scatter_async(
        self, parts: Tensor, op: str = Reduce.sum, *, label: str = ""
    ) -> Pending[Tensor]:
        """Starts `reduce_scatter`."""
        return Pending(self._core.reduce_scatter_async(parts, op, label))

    @collective
    def reduce_scatter_into_async(
        self, part: Tensor, parts: Tensor, op: str = Reduce.sum, *, label: str = ""
    ) -> Pending[Tensor]:
        """Starts `reduce_scatter_into`."""
        return Pending(self._core.reduce_scatter_into_async(part, parts, op, label), part)

    @collective
    def all_to_all_async(self, parts: Tensor, *, label: str = "") -> Pending[Tensor]:
        """Starts `all_to_all`."""
        return Pending(self._core.all_to_all_async(parts, label))

    @collective
    def all_to_all_ragged_async(
        self, parts: Sequence[Tensor], *, label: str = ""
    ) -> Pending[list[Tensor]]:
        """Starts `all_to_all_ragged`."""
        return Pending(self._core.all_to_all_ragged_async(list(parts), label))

    @checked
    def send_async(self, tensor: Tensor, to: int, *, label: str = "") -> Pending[None]:
        """Starts `send`."""
        return Pending(self._core.send_async(tensor, to, label))

    @checked
    def recv_async(self, tensor: Tensor, source: int, *, label: str = "") -> Pending[Tensor]:
        """Starts `recv`."""
        return Pending(self._core.recv_async(tensor, source, label), tensor)
