"""Keeping predictions: all of them under a budget, or the best few."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from lockstep import _core
from lockstep._comm.group import Group
from lockstep._support.arguments import Array, as_tensor
from lockstep._support.signatures import checked, collective
from lockstep._support.state import StateDict


@dataclass(frozen=True)
class Collected:
    """Predictions in data-set order, on the CPU. Both are empty where they went to a file."""

    values: Tensor | None
    """`[num_samples, ...]`, if the rows came as one tensor."""
    ragged: list[Tensor]
    """One for each sample, if they came as a list."""


class Collector:
    """Keeps a prediction for each sample of a data set, off the GPU and under a budget.

    Making one is collective.

    >>> collector = lockstep.Collector(3, world)
    >>> collector.append([2, 0, 1], torch.tensor([0.2, 0.0, 0.1]))
    >>> collector.finish().values
    tensor([0.0000, 0.1000, 0.2000])

    Args:
        max_bytes: The most that the predictions of all samples may take in memory.
        root: The one rank that gets the result in memory. By default, all get it.
        path: Streams the predictions to this `.npy` file instead, with no budget.
    """

    @collective
    def __init__(
        self,
        num_samples: int,
        group: Group,
        *,
        max_bytes: int = 2 << 30,
        root: int | None = None,
        path: str | os.PathLike[str] | None = None,
    ) -> None:
        self._core = _core.Collector(num_samples, group._core, locals(), "")

    @checked
    def append(self, rows: Array, values: Array) -> None:
        """Copies `values[i]` for the sample `rows[i]`. Those of a list may differ in length."""
        indices = as_tensor(rows, "rows")
        if isinstance(values, Sequence) and not any(map(np.isscalar, values)):
            self._core.append_ragged(indices, [as_tensor(each, "values") for each in values])
        else:
            self._core.append(indices, as_tensor(values, "values"))

    def finish(self, *, label: str = "") -> Collected:
        """Collective, and the last call. Raises on all unless each sample was appended once."""
        return Collected(**self._core.finish(label))


@dataclass(frozen=True)
class RankedSamples:
    """Best first, and of equal scores the smaller id."""

    ids: list[int]
    scores: list[float]


class TopSamples:
    """The `k` samples with the largest scores, or the `smallest`, in O(k) memory.

    >>> top = lockstep.TopSamples(k=2)
    >>> top.update([5, 6, 7], [0.5, 0.25, 1.0])
    >>> top.compute(world)
    RankedSamples(ids=[7, 5], scores=[1.0, 0.5])
    """

    @checked
    def __init__(self, *, k: int, smallest: bool = False) -> None:
        self._core = _core.TopSamples(locals())

    @checked
    def update(self, ids: Array, scores: Array) -> None:
        """Takes two of one length. It neither communicates nor waits for the GPU."""
        self._core.update(as_tensor(ids, "ids"), as_tensor(scores, "scores"))

    @collective
    def compute(self, group: Group, *, label: str = "") -> RankedSamples:
        """Collective. The same on every rank. Raises on all if a score was NaN."""
        return RankedSamples(**self._core.compute(group._core, label))

    @collective
    def state_dict(self, group: Group) -> StateDict:
        """Collective. For a checkpoint, as a metric's."""
        return self._core.save(group._core)

    @checked
    def load_state_dict(self, state: StateDict, group: Group) -> None:
        """Restores what `state_dict` gave."""
        self._core.load(state, group._core)
