"""The global batches of a loader over a stream."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from lockstep._support import generators
from lockstep._support.generators import GLOBAL, States, get_states, seed_of, set_states
from lockstep._training.loading import same_data
from lockstep._training.loading.global_batches import (
    Batches,
    GlobalBatches,
    Position,
    Split,
    from_rank_zero,
    refuse_other_order,
)

# Gives the samples that the ranks compare, from a batch of the stream's items.
Unpack = Callable[[list[Any]], list[Any]]


class _CollatePart:
    """Collates this rank's part of a global batch of samples."""

    def __init__(
        self, collate: Any, parts: list[tuple[int, int, bool]], rank: int | None, unpack: Unpack
    ) -> None:
        self.collate, self.parts, self.rank, self.unpack = collate, parts, rank, unpack
        self.calls = 0

    def __call__(self, samples: list[Any]) -> tuple[Any, bool, same_data.Columns | None]:
        columns = None if self.calls else same_data.columns_of(self.unpack(samples))
        self.calls += 1
        first, end, is_filler = self.parts[len(samples) - 1]
        worker = torch.utils.data.get_worker_info()
        if worker is None or self.rank is None:
            return self.collate(samples[first:end]), is_filler, columns
        # Ranks collate different samples, which must not put their streams' generators out of step.
        with generators.preserved():
            generators.seed_all(seed_of(worker.seed, self.rank, self.calls))
            return self.collate(samples[first:end]), is_filler, columns


class StreamedBatches(GlobalBatches):
    """Every rank reads the whole stream, under copies of rank 0's generators."""

    def __init__(
        self, loader: DataLoader[Any], split: Split, *, checks_data: bool, unpack: Unpack = list
    ) -> None:
        super().__init__(loader, split)
        self.checks_data = checks_data
        self._unpack = unpack
        self.group = split.group
        rows = range(1, (loader.batch_size or 0) + 1)
        self._parts = [split.shares.own_part(0, 0, count) for count in rows]
        self._copy = self.copy_of_loader(
            batch_size=loader.batch_size,
            drop_last=loader.drop_last,
            collate_fn=self._collator() if loader.num_workers else list,
        )

    def _collator(self) -> _CollatePart:
        rank = self.group.rank if self.group.size > 1 else None
        return _CollatePart(self.loader.collate_fn, self._parts, rank, self._unpack)

    def open(self, position: Position) -> Batches:
        if position.at_start is None:
            position.at_start = from_rank_zero(self.group, get_states(self.generators))
        set_states(position.at_start[len(GLOBAL) :], self.own_generators)
        shared = position.at_start[: len(GLOBAL)]
        with self._sharing(shared):
            loaded = iter(self._copy)
        return self._deliver(loaded, position, shared)

    @contextlib.contextmanager
    def _sharing(self, shared: States) -> Iterator[None]:
        """Draws from `shared`. Rank 0's own generators follow, until the script draws from one."""
        own = get_states()
        follows = [self.group.rank == 0 and a == b for a, b in zip(own, shared, strict=True)]
        aside = [place for place, does in enumerate(follows) if not does]
        set_aside = [GLOBAL[place] for place in aside]
        set_states([shared[place] for place in aside], set_aside)
        try:
            yield
        finally:
            shared[:] = get_states()
            set_states([own[place] for place in aside], set_aside)

    def _deliver(self, loaded: Iterator[Any], position: Position, shared: States) -> Batches:
        collate, passed = self._collator(), position.batch
        for number in itertools.count():
            if self.loader.num_workers:
                item = next(loaded, None)
            else:
                with self._sharing(shared):
                    samples = next(loaded, None)
                if samples is not None and 0 < number < passed:
                    continue  # A resume need not collate what it passes over.
                item = None if samples is None else collate(samples)
            if item is None:
                break
            batch, is_filler, columns = item
            if number == 0 and columns is not None:
                self._check_first_batch(columns, position)
            if number >= passed:
                yield batch, is_filler
        if number < passed:
            refuse_other_order()

    def _check_first_batch(self, columns: same_data.Columns, position: Position) -> None:
        if not self.checks_data:
            return
        same_data.require_same_batch(self.group, columns)
        if position.landmark is None:
            position.landmark = columns
        elif not same_data.are_one_batch(position.landmark, columns):
            refuse_other_order()
