"""Runs a script's own loader, so that each rank collates its part of each of the script's batches.

Each kind of data set has a subclass, which drives a copy of the script's loader. PyTorch then draws
from rank 0's generators just as it would in one process, so a seed gives the same global batches.
"""

from __future__ import annotations

import abc
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

from torch.utils.data import DataLoader

from lockstep import _core
from lockstep._comm.gather import gather_by_rank
from lockstep._comm.group import Group
from lockstep._support import generators
from lockstep._support.errors import raise_locally
from lockstep._support.generators import States
from lockstep._support.state import flatten, unflatten
from lockstep._training.loading.worker_batches import PackedBatch

# This rank's collated part of each global batch, and whether it is a filler.
Batches = Iterator[tuple[Any, bool]]

_WORKER_OPTIONS = (
    "num_workers",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
    "persistent_workers",
)


@dataclass
class Position:
    """How far a loop has come, and all that it takes to get there again."""

    loop: int = 0
    """The loops that were begun before it."""
    batch: int = 0
    at_start: States | None = None
    """Rank 0's generators when the loop began."""
    at_first_draw: States | None = None
    """Rank 0's generators when the loop first drew from its sampler."""
    landmark: Any = None
    """A batch by which a resumed loop knows that it has the saved order."""


def sampler_of(loader: DataLoader[Any]) -> Any:
    """The object that gives the loader its batches of indices."""
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def from_rank_zero(group: Group, value: Any) -> Any:
    """Collective. For whatever a checkpoint can hold."""
    own = flatten({"value": value}) if group.rank == 0 else {}
    return unflatten(gather_by_rank(group, own)[0])["value"]


@dataclass
class Split:
    """How a loader's batches are divided among the ranks."""

    group: Group
    shares: _core.Shares
    seed: int
    """Seeds the workers' generators. It is the same on every rank."""


class GlobalBatches(abc.ABC):
    def __init__(self, loader: DataLoader[Any], split: Split) -> None:
        self.loader = loader
        self.split = split
        sampler = sampler_of(loader)
        self.own_generators = generators.held_by(
            loader, sampler, getattr(sampler, "sampler", None), loader.dataset
        )
        self.generators = [*generators.GLOBAL, *self.own_generators]

    @abc.abstractmethod
    def open(self, position: Position) -> Batches:
        """Collective. Goes on from `position`, and fills in what that lacks."""

    def copy_of_loader(self, **options: Any) -> DataLoader[Any]:
        options |= {name: getattr(self.loader, name) for name in _WORKER_OPTIONS}
        if self.loader.num_workers > 0:
            options["collate_fn"] = functools.partial(PackedBatch, options["collate_fn"])
            options["pin_memory"] = self.split.group.device.type == "cuda"
        return DataLoader(self.loader.dataset, **options)


def refuse_other_order() -> NoReturn:
    raise_locally(
        "a prepared loader",
        "expected the batches that the saved loop had begun with, got others, so a resume would "
        "lose some samples and repeat others. Build the loader as it was, and call its set_epoch "
        "as before; or leave it out of the checkpoint's objects to start the epoch again.",
    )
