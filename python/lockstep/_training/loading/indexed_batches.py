"""The global batches of a loader over a data set with indices."""

from __future__ import annotations

import array
import collections
import contextlib
import functools
import itertools
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import BatchSampler, DataLoader

from lockstep import _core
from lockstep._comm.gather import gather_by_rank
from lockstep._support import generators
from lockstep._support.generators import seed_of
from lockstep._training.loading.data_loader import Request
from lockstep._training.loading.fetching import fetcher_of
from lockstep._training.loading.global_batches import (
    Batches,
    GlobalBatches,
    Position,
    Split,
    refuse_other_order,
    sampler_of,
)

# The global batches that a loader has been asked for, each with whether this rank has a filler.
Requested = collections.deque[tuple[Any, bool]]

_MOST_INDICES_AHEAD = 1 << 16
# Ranks that make different calls are shown this.
_LABEL = "a loop over a prepared loader, which all ranks must take equally far; see keep_step"


def _as_list(indices: Any) -> list[Any]:
    if type(indices) is list:
        return indices
    return indices.tolist() if hasattr(indices, "tolist") else list(indices)


def checksum_of(indices: Any) -> int:
    """The checksum of a batch of indices, or of None. An int is a checksum already."""
    if isinstance(indices, int):
        return indices
    keys = () if indices is None else _as_list(indices)
    return zlib.crc32(ascii([int(k) if hasattr(k, "__index__") else k for k in keys]).encode())


class _SharedOrder:
    """A batch sampler of this rank's parts. Rank 0 runs the script's, and sends its indices."""

    def __init__(self, loader: DataLoader[Any], split: Split, drawn_from: list[Any]) -> None:
        self._sampler = sampler_of(loader)
        self._seeds_workers = loader.num_workers > 0
        self._split = split
        self._group = split.group
        self._generators = drawn_from
        # The loop that is about to begin. While this is None, the sampler gives no batches.
        self.loop: tuple[Position, Requested] | None = None
        self.requests: Iterator[list[Any]] = iter(())

    def __iter__(self) -> Iterator[list[Any]]:
        if self.loop is not None:
            order = iter(self._sampler if self._group.rank == 0 else ())
            self.requests = self._request(order, *self.loop)
        return self.requests

    @contextlib.contextmanager
    def replaying(self, position: Position, moment: str) -> Iterator[None]:
        """Records the generators at a moment of a new loop, and returns to it in a resumed one."""
        saved = getattr(position, moment)
        if self._group.rank != 0:
            yield
        elif saved is None:
            setattr(position, moment, generators.get_states(self._generators))
            yield
        else:
            with generators.preserved():
                generators.set_states(saved, self._generators)
                yield

    def _request(
        self, order: Iterator[Any], position: Position, requested: Requested
    ) -> Iterator[list[Any]]:
        batches = self._share(order)
        with self.replaying(position, "at_first_draw"):
            passed = collections.deque(itertools.islice(batches, position.batch), 1)
        reached = checksum_of(passed[0] if passed else None)
        if position.batch and position.landmark not in (None, reached):
            refuse_other_order()
        own_part = self._split.shares.own_part
        for number, indices in enumerate(batches, position.batch):
            first, end, is_filler = own_part(position.loop, number, len(indices))
            request = _as_list(indices[first:end])
            if self._seeds_workers:
                request = Request(request)
                request.seed = seed_of(self._split.seed, self._group.rank, position.loop, number)
            requested.append((indices, is_filler))
            yield request

    def _share(self, order: Iterator[Any]) -> Iterator[Any]:
        """Collective. Rank 0's batches of indices."""
        drawn = 0
        while True:
            wanted = self._batches_to_draw(drawn)
            batches: list[Any] = list(map(_as_list, itertools.islice(order, wanted)))
            if wanted == 1:  # A sampler of the script's own may reuse its list.
                batches = [list(batch) for batch in batches]
            if self._group.size > 1:
                batches = self._send(batches)
            yield from batches
            if len(batches) < wanted:
                return
            drawn += wanted

    def _batches_to_draw(self, drawn: int) -> int:
        """A sampler of the script's own may adapt as it goes, so it is not asked ahead of time."""
        sampler = self._sampler
        if type(sampler) is not BatchSampler:
            return 1
        if not type(sampler.sampler).__module__.startswith("torch.utils.data"):
            return 1
        # A sampler draws once more at its end, which a loop that is left early never reaches.
        return max(min(_MOST_INDICES_AHEAD // sampler.batch_size, len(sampler) - drawn - 1), 1)

    def _send(self, batches: list[list[Any]]) -> list[list[Any]] | list[NDArray[np.int64]]:
        """Integers arrive as arrays, so that a rank makes objects of its own part only."""
        flat: Any = array.array("q")
        try:
            for batch in batches:
                flat.fromlist(batch)
            flat = np.asarray(flat)
        except TypeError:
            flat = list(itertools.chain.from_iterable(batches))
        ends = np.fromiter(itertools.accumulate(map(len, batches)), np.int64)
        flat, ends = gather_by_rank(self._group, (flat, ends), label=_LABEL)[0]
        if self._group.rank == 0:
            return batches
        return [flat[first:end] for first, end in itertools.pairwise([0, *ends.tolist()])]


class IndexedBatches(GlobalBatches):
    """Each rank loads only its own part of a batch."""

    def __init__(self, loader: DataLoader[Any], split: Split) -> None:
        super().__init__(loader, split)
        self._order = _SharedOrder(loader, split, self.generators)
        order: dict[str, Any] = {"batch_sampler": self._order}
        if loader.batch_sampler is None:  # The data set itself takes a list of indices.
            order = {"sampler": self._order, "batch_size": None}
        self._copy = self.copy_of_loader(collate_fn=loader.collate_fn, **order)

    def open(self, position: Position) -> Batches:
        if self.loader.persistent_workers and position.loop > 0 and self._order.loop is None:
            # The saved run drew its workers' seed in its first loop only.
            with generators.preserved(self.generators):
                iter(self._copy)
        requested: Requested = collections.deque()
        self._order.loop = position, requested
        with self._order.replaying(position, "at_start"):
            loaded: Iterator[Any] = iter(self._copy)
        if self.loader.num_workers == 0:
            load = functools.partial(_core.while_loading, fetcher_of(self.loader))
            loaded = map(load, self._order.requests)
        return self._deliver(loaded, position, requested)

    def _deliver(self, loaded: Iterator[Any], position: Position, requested: Requested) -> Batches:
        for batch in loaded:
            position.landmark, is_filler = requested.popleft()
            yield batch, is_filler
