"""A metric: state with a merge rule."""

from __future__ import annotations

import abc
from collections.abc import Collection, Mapping, Sequence
from enum import StrEnum
from types import EllipsisType
from typing import Any, Generic, NoReturn, TypeVar, overload

import torch
from torch import Tensor, nn

from lockstep import _core
from lockstep._comm.group import Group
from lockstep._core import Totals
from lockstep._metrics import torchmetrics
from lockstep._support import runtime
from lockstep._support.arguments import Array, as_tensor
from lockstep._support.errors import ArgumentError, raise_locally, type_name
from lockstep._support.signatures import checked, collective
from lockstep._support.state import StateDict

Result = TypeVar("Result", covariant=True)


class Merge(StrEnum):
    """How the values of one piece of state combine: across updates, metrics and ranks alike."""

    sum = "sum"
    min = "min"
    max = "max"
    concatenate = "concatenate"


class MetricState:
    """What a metric has seen on this rank. Nothing here communicates or waits for a GPU."""

    def __init__(self, core: _core.MetricState) -> None:
        self._core = core

    @checked
    def declare(self, name: str, rule: str, dtype: torch.dtype, shape: Sequence[int] = ()) -> None:
        """Adds a piece of state, which starts empty.

        A sum, minimum or maximum is int64 or float64. To concatenate, `shape` is that of a row.
        """
        self._core.declare(name, rule, dtype, shape)

    def add(self, name: str, value: Array) -> None:
        """Merges in a value of the declared shape, or any number of rows to concatenate."""
        self._core.add(name, value if isinstance(value, int | float) else self.tensor(value, name))

    def accumulator(self, name: str, device: torch.device | str) -> Tensor:
        """The part of a sum, minimum or maximum that is on `device`, to be updated in place."""
        return self._core.accumulator(name, torch.device(device))

    def flag(self, bad: Tensor, values: Tensor, expected: str, remedy: str) -> None:
        """Makes `compute` raise if `bad` is true anywhere, with one of `values` from there."""
        self._core.flag(bad, values, expected, remedy)

    def refuse(self, problem: str) -> NoReturn:
        """Raises `problem` now. Since the update is lost, `compute` raises it too, on all ranks."""
        self._core.refuse(problem)

    def tensor(self, value: Array, name: str) -> Tensor:
        """A tensor, an array or a list as a tensor. Anything else is refused, by `name`."""
        try:
            return as_tensor(value, name)
        except ArgumentError as error:
            problem = error.cause
        self.refuse(problem)


class Metric(abc.ABC, Generic[Result]):
    """State with a merge rule. `update` is local, and `compute(group)` is exact for any split.

    An update with a wrong shape or dtype raises at once. Bad values, such as a NaN, are counted.
    After either, `compute` raises until `reset`.

    Your own declares its state, adds to it in an `update`, and turns the totals into a result:

    >>> class MeanError(lockstep.Metric[float]):
    ...     def __init__(self):
    ...         super().__init__()
    ...         self.state.declare("error", "sum", torch.float64)
    ...         self.state.declare("count", "sum", torch.int64)
    ...
    ...     def update(self, predictions, targets):
    ...         self.state.add("error", (predictions - targets).abs().sum())
    ...         self.state.add("count", targets.numel())
    ...
    ...     def finish(self, totals):
    ...         return float(totals["error"] / totals["count"])
    >>> metric = MeanError()
    >>> metric.update(torch.tensor([1.0, 4.0]), torch.tensor([1.0, 3.0]))
    >>> metric.compute(world)
    0.5

    Args:
        name: By default, that of the class.
        settings: Lists the options that must be the same on all ranks.
    """

    @checked
    def __init__(self, name: str = "", settings: str = "") -> None:
        self._state = _core.MetricState(name or type(self).__name__, settings)

    @property
    def state(self) -> MetricState:
        """What it has seen on this rank."""
        return MetricState(self._state)

    @abc.abstractmethod
    def finish(self, totals: Totals) -> Result:
        """The result for the merged state."""

    @collective
    def compute(self, group: Group | EllipsisType | None = ..., *, label: str = "") -> Result:
        """The result over all ranks of `group`, the same on each, or for None that of this rank.

        With a group it is collective, and ranks that never updated take part. It leaves the state
        as it was.
        """
        core = self.state._core
        if group is ... and runtime.has_other_ranks:
            raise_locally(
                f"{type(self).__name__}.compute",
                "expected a group, got none, which would score this rank's samples only. Call "
                "compute(world), or compute(None) if that is meant.",
            )
        if group is None or group is ...:
            return self.finish(core.local_totals())
        return self.finish(_core.group_totals(group._core, [core], label)[0])

    @checked
    def merge(self, other: Metric[Any]) -> None:
        """Adds what `other` has seen. Raises unless it is the same metric with the same options."""
        self.state._core.merge(other.state._core)

    def reset(self) -> None:
        """Forgets all updates and their faults."""
        self.state._core.reset()

    @collective
    def state_dict(self, group: Group) -> StateDict:
        """Collective. What all ranks have seen, merged, for a checkpoint."""
        return self.state._core.save(group._core)

    @checked
    def load_state_dict(self, state: StateDict, group: Group) -> None:
        """Gives all of that to rank 0, so that `compute` goes on from it on any number of ranks."""
        self.state._core.load(state, group._core)


@overload
def compute_all(
    group: Group, metrics: Mapping[str, Metric[Any] | nn.Module], *, label: str = ""
) -> dict[str, Any]: ...
@overload
def compute_all(
    group: Group, metrics: Sequence[Metric[Any] | nn.Module], *, label: str = ""
) -> list[Any]: ...
@overload
def compute_all(group: Group, metrics: nn.Module, *, label: str = "") -> Any: ...
@collective
def compute_all(group: Group, metrics: Any, *, label: str = "") -> Any:
    """Collective. The results of several metrics, which for Lockstep's own take one exchange.

    It also takes any metric or collection of torchmetrics, alone or among the others. The result
    is what its `compute` would give had it seen the updates of all ranks, and its state is kept.

    >>> loss = lockstep.Summary()
    >>> loss.update(0.25)
    >>> lockstep.compute_all(world, {"loss": loss})["loss"].mean
    0.25
    """
    if isinstance(metrics, Metric) or torchmetrics.is_torchmetric(metrics):
        return compute_all(group, [metrics], label=label)[0]
    if isinstance(metrics, Mapping):
        names = sorted(metrics, key=str)
        results = compute_all(group, [metrics[name] for name in names], label=label)
        return {name: results[names.index(name)] for name in metrics}
    for item in metrics if isinstance(metrics, Collection) else [metrics]:
        if not isinstance(item, Metric) and not torchmetrics.is_torchmetric(item):
            raise ArgumentError(
                "expected Metrics, Lockstep's or torchmetrics', as metrics, got "
                f"{type_name(item)}. Pass them in a list or a dict."
            )
    states = [metric.state._core for metric in metrics if isinstance(metric, Metric)]
    totals = iter(_core.group_totals(group._core, states, label))
    return [
        metric.finish(next(totals))
        if isinstance(metric, Metric)
        else torchmetrics.compute(metric, group, label)
        for metric in metrics
    ]
