"""PyTorch's loader, driven by a `Sampler`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence, Sized
from typing import Any, NoReturn

import torch
import torch.utils.data

from lockstep import _core
from lockstep._support import generators
from lockstep._support.errors import ArgumentError, raise_locally
from lockstep._support.generators import seed_of
from lockstep._support.signatures import collective
from lockstep._training.fillers import SamplerLoop
from lockstep._training.loading import same_data
from lockstep._training.loading.fetching import fetcher_of
from lockstep._training.loading.sampler import Sampler

Samples = torch.utils.data.Dataset[Any] | Sequence[Any]


def _seed_worker(rows: list[int], seed: int) -> list[int]:
    generators.seed_all(seed)
    return rows


class Request(list[Any]):
    """A batch's indices. A worker unpickles them just before it loads them, and is seeded then."""

    seed = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_worker, (list(self), self.seed)


class _Requests:
    """The batches for PyTorch's loader, without the empty ones, which it cannot collate."""

    def __init__(self) -> None:
        self.requests: Iterator[Request] = iter(())

    def __iter__(self) -> Iterator[Request]:
        return self.requests


class LoadedEpoch:
    """The batches of one epoch, with None for a step in which this rank has no rows or filler."""

    def __init__(self, loader: DataLoader, number: int, first_batch: int) -> None:
        self._loader = loader
        self._batches = loader._sampler.epoch(number, first_batch)
        self._number = int(number)
        self._first_batch = int(first_batch)

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Any]:
        load = self._start_loading()
        with SamplerLoop() as loop:
            for rows, is_filler, is_even in self._batches._shares():
                batch = load(indices) if (indices := rows.tolist()) else None
                loop.note_share(is_filler, is_even)
                yield batch

    def _start_loading(self) -> Callable[[list[int]], Any]:
        """Returns the function that gives each batch that has rows, in turn."""
        loader, sampler = self._loader._loader, self._loader._requests
        if loader.num_workers == 0 and not loader.pin_memory:
            return functools.partial(_core.while_loading, fetcher_of(loader))
        requests = sampler.requests = self._requests()
        loaded = iter(loader)

        def take_next(_: list[int]) -> Any:
            if loader.persistent_workers and sampler.requests is not requests:
                cause = "persistent workers serve one loop at a time, and another has begun."
                raise_locally("DataLoader", f"{cause} Give that one a loader of its own.")
            return next(loaded)

        return take_next

    def _requests(self) -> Iterator[Request]:
        for batch, (rows, *_) in enumerate(self._batches._shares(), self._first_batch):
            if len(rows):
                request = Request(rows.tolist())
                request.seed = seed_of(*self._loader._sampler._stream, self._number, batch)
                yield request


class DataLoader:
    """A `torch.utils.data.DataLoader` that a `Sampler` drives. `options` are that loader's.

    Before each batch a worker's generators are seeded by the sampler's seed, the rank, the epoch
    and the batch, so a resumed run augments alike. The program's own generators are left alone.
    Making one is collective: with `check_data`, it compares some samples between the ranks.

    >>> sampler = lockstep.Sampler(3, world, global_batch_size=2)
    >>> loader = lockstep.DataLoader([10, 11, 12], sampler, num_workers=1)
    >>> list(loader.epoch(0))
    [tensor([10, 11]), tensor([12])]
    """

    @collective
    def __init__(
        self,
        dataset: Samples,
        sampler: Sampler,
        *,
        check_data: bool = True,
        **options: Any,
    ) -> None:
        group = sampler._group
        orders = {"batch_size", "batch_sampler", "drop_last", "generator", "in_order", "shuffle"}
        if taken := sorted(orders & options.keys()):
            raise ArgumentError(f"the sampler decides `{taken[0]}`. Leave it out here.")
        if isinstance(dataset, torch.utils.data.IterableDataset):
            raise ArgumentError("expected a data set with indices, got an IterableDataset.")
        if isinstance(dataset, Sized) and len(dataset) != sampler._num_samples:
            cause = f"expected the sampler's {sampler._num_samples} samples, got {len(dataset)}."
            raise ArgumentError(f"{cause} Give every rank the whole data set.")
        self._sampler = sampler
        self._requests = _Requests()
        self._loader: torch.utils.data.DataLoader[Any] = torch.utils.data.DataLoader(
            dataset,  # type: ignore[arg-type]
            batch_sampler=self._requests,
            generator=torch.Generator(),
            **options,
        )
        if check_data and group.size > 1:
            same_data.require_same_samples(group, self._loader, "DataLoader")

    def epoch(self, number: int, first_batch: int = 0) -> LoadedEpoch:
        """As `Sampler.epoch`, with a collated batch or None in place of each tensor of rows."""
        return LoadedEpoch(self, number, first_batch)

    def __iter__(self) -> NoReturn:
        raise_locally(
            "DataLoader", "each epoch has an order of its own. Loop over loader.epoch(n)."
        )
