"""Runs a script's own loader, so that each rank collates its part of each of the script's batches.

Both kinds below drive a copy of the script's loader. PyTorch then draws from rank 0's generators
just as it would in one process, so the same seed gives the same global batches.
"""

# ruff: noqa: ANN401

from __future__ import annotations

import abc
import collections
import contextlib
import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader

from lockstep import _core, _generators, _same_data
from lockstep._data_loader import Request, seed_of
from lockstep._errors import refuse
from lockstep._gather import gather_by_rank
from lockstep._generators import GLOBAL, States, get_states, set_states
from lockstep._group import Group
from lockstep._state import flatten, unflatten

# This rank's collated part of each global batch, and whether it is a filler.
Batches = Iterator[tuple[Any, bool]]

_MOST_INDICES_AHEAD = 1 << 16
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
    """And when its sampler was first asked."""
    landmark: Any = None
    """A batch by which a resumed loop knows that it has the saved order."""


def sampler_of(loader: DataLoader[Any]) -> Any:
    """What gives its batches of indices."""
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def from_rank_zero(group: Group, value: Any) -> Any:
    """Collective. For whatever a checkpoint can hold."""
    own = flatten({"value": value}) if group.rank == 0 else {}
    return unflatten(gather_by_rank(group, own)[0])["value"]


class GlobalBatches(abc.ABC):
    def __init__(
        self, loader: DataLoader[Any], group: Group, shares: _core.Shares, seed: int
    ) -> None:
        self.loader = loader
        self.group = group
        self.shares = shares
        self.seed = seed
        sampler = sampler_of(loader)
        self.own_generators = _generators.held_by(
            loader, sampler, getattr(sampler, "sampler", None), loader.dataset
        )
        self.generators = [*GLOBAL, *self.own_generators]

    @abc.abstractmethod
    def open(self, position: Position) -> Batches:
        """Collective. Goes on from `position`, and fills in what that lacks."""

    def copy_of_loader(self, dataset: Any, **options: Any) -> DataLoader[Any]:
        options |= {name: getattr(self.loader, name) for name in _WORKER_OPTIONS}
        pins = self.group.device.type == "cuda" and self.loader.num_workers > 0
        return DataLoader(dataset, pin_memory=pins, **options)


def _refuse_other_order() -> None:
    refuse(
        None,
        "a prepared loader",
        "expected the batches that the saved loop had begun with, got others, so a resume would "
        "lose some samples and repeat others. Build the loader as it was, and call its set_epoch "
        "as before; or leave it out of the checkpoint's objects to start the epoch again.",
    )


class _Requests:
    """A batch sampler whose batches come from a function."""

    def __init__(self) -> None:
        self.start: Callable[[], Iterator[Request]] = lambda: iter(())

    def __iter__(self) -> Iterator[Request]:
        return self.start()


class IndexedBatches(GlobalBatches):
    """Rank 0 runs the script's sampler, and sends its indices to the others."""

    def __init__(self, loader: DataLoader[Any], *arguments: Any) -> None:
        super().__init__(loader, *arguments)
        self._requests = _Requests()
        # Without a batch sampler, the data set itself takes a list of indices.
        is_collated = loader.batch_sampler is not None
        self._sampler = sampler_of(loader)
        order = {"batch_sampler" if is_collated else "sampler": self._requests}
        self._copy = self.copy_of_loader(
            loader.dataset,
            collate_fn=loader.collate_fn,
            batch_size=1 if is_collated else None,
            **order,
        )

    def open(self, position: Position) -> Batches:
        if self.loader.persistent_workers and position.loop > 0 and self._copy._iterator is None:
            # The saved run drew its workers' seed in its first loop only.
            with _generators.preserved(self.generators):
                iter(self._copy)
        requested: collections.deque[tuple[Sequence[Any], bool]] = collections.deque()
        self._requests.start = lambda: self._request(
            iter(self._sampler if self.group.rank == 0 else ()), position, requested
        )
        with self._replaying(position, "at_start"):
            loaded = iter(self._copy)
        return self._deliver(loaded, position, requested)

    @contextlib.contextmanager
    def _replaying(self, position: Position, moment: str) -> Iterator[None]:
        """Records the generators at a moment of a new loop, and returns to it in a resumed one."""
        saved = getattr(position, moment)
        if saved is None or self.group.rank != 0:
            if self.group.rank == 0:
                setattr(position, moment, get_states(self.generators))
            yield
            return
        with _generators.preserved():
            set_states(saved, self.generators)
            yield

    def _request(
        self, order: Iterator[Any], position: Position, requested: collections.deque[Any]
    ) -> Iterator[Request]:
        batches = self._share(order)
        with self._replaying(position, "at_first_draw"):
            passed = collections.deque(itertools.islice(batches, position.batch), 1)
        if position.batch and self.checksum_of(*passed or [None]) != position.landmark:
            _refuse_other_order()
        is_seeded = self.loader.num_workers > 0
        for number, indices in enumerate(batches, position.batch):
            first, end, is_filler = self.shares.own_part(position.loop, number, len(indices))
            request = Request(indices[first:end])
            if is_seeded:
                request.seed = seed_of(self.seed, self.group.rank, position.loop, number)
            requested.append((indices, is_filler))
            yield request

    def _deliver(
        self, loaded: Iterator[Any], position: Position, requested: collections.deque[Any]
    ) -> Batches:
        for batch in loaded:
            position.landmark, is_filler = requested.popleft()
            yield batch, is_filler

    @staticmethod
    def checksum_of(indices: Any) -> int:
        return indices if isinstance(indices, int) else zlib.crc32(ascii(indices).encode())

    def _share(self, order: Iterator[Any]) -> Iterator[list[Any]]:
        """Collective. Rank 0's batches of indices."""
        drawn = 0
        while True:
            wanted = self._batches_to_draw(drawn)
            batches = [
                batch.tolist() if hasattr(batch, "tolist") else list(batch)
                for batch in itertools.islice(order, wanted)
            ]
            if self.group.size > 1:
                batches = self._send(batches)
            yield from batches
            if len(batches) < wanted:
                return
            drawn += wanted

    def _batches_to_draw(self, drawn: int) -> int:
        """A sampler of the script's own may adapt as it goes, so it is not asked ahead of time."""
        sampler = self._sampler
        if type(sampler) is not BatchSampler or not type(sampler.sampler).__module__.startswith(
            "torch.utils.data"
        ):
            return 1
        # A sampler draws once more at its end, which a loop that is left early never reaches.
        return max(min(_MOST_INDICES_AHEAD // sampler.batch_size, len(sampler) - drawn - 1), 1)

    def _send(self, batches: list[list[Any]]) -> list[list[Any]]:
        flat: Any = list(itertools.chain.from_iterable(batches))
        if set(map(type, flat)) == {int}:
            flat = np.array(flat)
        ends = np.cumsum([len(batch) for batch in batches], dtype=np.int64)
        flat, ends = gather_by_rank(self.group, (flat, ends), label="a loader's next batches")[0]
        if self.group.rank == 0:
            return batches
        flat = flat if isinstance(flat, list) else flat.tolist()
        return [flat[first:end] for first, end in itertools.pairwise([0, *ends.tolist()])]


class _CollatePart:
    """Collates this rank's part of a global batch of samples."""

    def __init__(self, collate: Any, parts: list[tuple[int, int, bool]], rank: int | None) -> None:
        self.collate, self.parts, self.rank = collate, parts, rank
        self.calls = 0

    def __call__(self, samples: list[Any]) -> tuple[Any, bool, _same_data.Columns | None]:
        columns = None if self.calls else _same_data.columns_of(samples)
        self.calls += 1
        first, end, is_filler = self.parts[len(samples) - 1]
        worker = torch.utils.data.get_worker_info()
        if worker is None or self.rank is None:
            return self.collate(samples[first:end]), is_filler, columns
        # Ranks collate different samples, which must not put their streams' generators out of step.
        with _generators.preserved():
            _generators.seed_all(seed_of(worker.seed, self.rank, self.calls))
            return self.collate(samples[first:end]), is_filler, columns


class StreamedBatches(GlobalBatches):
    """Every rank reads the whole stream, under copies of rank 0's generators."""

    checks_data = True

    def __init__(self, loader: DataLoader[Any], *arguments: Any) -> None:
        super().__init__(loader, *arguments)
        rows = range(1, (loader.batch_size or 0) + 1)
        self._parts = [self.shares.own_part(0, 0, count) for count in rows]
        self._copy = self.copy_of_loader(
            loader.dataset,
            batch_size=loader.batch_size,
            drop_last=loader.drop_last,
            collate_fn=self._collator() if loader.num_workers else list,
        )

    def _collator(self) -> _CollatePart:
        rank = self.group.rank if self.group.size > 1 else None
        return _CollatePart(self.loader.collate_fn, self._parts, rank)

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
        generators = [GLOBAL[place] for place in aside]
        set_states([shared[place] for place in aside], generators)
        try:
            yield
        finally:
            shared[:] = get_states()
            set_states([own[place] for place in aside], generators)

    def _deliver(self, loaded: Iterator[Any], position: Position, shared: States) -> Batches:
        collate, passed = self._collator(), position.batch
        for number in itertools.count():
            if self.loader.num_workers:
                item = next(loaded, None)
            else:
                with self._sharing(shared):
                    samples = next(loaded, None)
                is_needed = samples is not None and (number == 0 or number >= passed)
                item = collate(samples) if is_needed else samples and (None, False, None)
            if item is None:
                break
            batch, is_filler, columns = item
            if number == 0 and columns is not None:
                self._check_first_batch(columns, position)
            if number >= passed:
                yield batch, is_filler
        if number < passed:
            _refuse_other_order()

    def _check_first_batch(self, columns: _same_data.Columns, position: Position) -> None:
        if not self.checks_data:
            return
        _same_data.require_same_batch(self.group, columns)
        if position.landmark is None:
            position.landmark = columns
        elif not _same_data.are_one_batch(position.landmark, columns):
            _refuse_other_order()
