"""Which samples each rank takes in each step, and a loader of them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence, Sized
from typing import Any, overload

import torch
import torch.utils.data
from torch import Tensor

from lockstep import _core
from lockstep._arguments import Array, as_tensor
from lockstep._errors import Refusal, refuse, refusing
from lockstep._group import Group


class Epoch(Sequence[Tensor]):
    """This rank's share of each batch of one epoch: 1-D int64 tensors on the CPU."""

    def __init__(self, core: _core.Epoch, batches: range) -> None:
        self._core = core
        self._batches = batches

    def __len__(self) -> int:
        return len(self._batches)

    @overload
    def __getitem__(self, index: int) -> Tensor: ...
    @overload
    def __getitem__(self, index: slice) -> Epoch: ...
    def __getitem__(self, index: int | slice) -> Tensor | Epoch:
        if isinstance(index, slice):
            return Epoch(self._core, self._batches[index])
        return self._core.at(self._batches[index])


class Sampler:
    """Distributes the sample indices of each epoch, with none padded or repeated.

    The global batches depend on the options and the epoch alone, and not on the number of ranks,
    the platform or the language. Every rank gets the same number of batches, some of which may be
    empty. Making one is collective, and checks that all ranks pass the same; nothing else is.

    >>> sampler = lockstep.Sampler(5, world, global_batch_size=2)
    >>> list(sampler.epoch(0))
    [tensor([0, 1]), tensor([2, 3]), tensor([4])]

    Args:
        global_batch_size: The rows of one step, over all ranks. It need not divide evenly.
        drop_last: Leaves out an epoch's last global batch if it is short.
        min_rows_per_rank: A batch is spread over fewer ranks rather than give one less than this.
        weights: One number for each sample. An epoch is then `num_samples` draws with replacement,
            in which a sample's chance is in proportion to its weight.
        lengths: One number for each sample. Samples of similar length then share a batch.
    """

    def __init__(
        self,
        num_samples: int,
        group: Group,
        *,
        global_batch_size: int,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        min_rows_per_rank: int = 1,
        weights: Array | None = None,
        lengths: Array | None = None,
    ) -> None:
        with refusing(group, "Sampler"):
            if isinstance(num_samples, Sized):
                raise Refusal("expected a number of samples, got a collection. Pass its len().")
            self._core = _core.Sampler(
                num_samples,
                group._core,
                global_batch_size,
                shuffle,
                seed % 2**64,
                drop_last,
                min_rows_per_rank,
                None if weights is None else as_tensor(weights, "weights"),
                None if lengths is None else as_tensor(lengths, "lengths"),
                "",
            )
        self._num_samples = num_samples
        self._stream = (seed, group.rank)

    @property
    def num_batches(self) -> int:
        """The number of batches in each epoch."""
        return self._core.num_batches()

    def epoch(self, number: int, first_batch: int = 0) -> Epoch:
        """The batches of an epoch from `first_batch` on, which may be 0 to `num_batches`."""
        core = self._core.epoch(number, first_batch)
        return Epoch(core, range(core.size()))


class _Requests:
    """An epoch's batches for PyTorch's loader, without the empty ones, which it cannot collate."""

    batches: Sequence[Tensor] = ()

    def __iter__(self) -> Iterator[list[int]]:
        return (rows.tolist() for rows in self.batches if len(rows))


class LoadedEpoch:
    """The batches of one epoch, with None for a step in which this rank has no rows."""

    def __init__(self, loader: DataLoader, number: int, first_batch: int) -> None:
        self._loader = loader
        self._batches = loader._sampler.epoch(number, first_batch)
        self._seed = hash((*loader._sampler._stream, number, first_batch))

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Any]:
        self._loader._requests.batches = self._batches
        self._loader._generator.manual_seed(self._seed)
        loaded = iter(self._loader._loader)
        for rows in self._batches:
            yield next(loaded) if len(rows) else None


class DataLoader:
    """A `torch.utils.data.DataLoader` that a `Sampler` drives. `options` are that loader's.

    Workers are seeded by the sampler's seed, the rank and the epoch, and PyTorch's own generator is
    left alone.

    >>> sampler = lockstep.Sampler(3, world, global_batch_size=2)
    >>> loader = lockstep.DataLoader([10, 11, 12], sampler, num_workers=1)
    >>> list(loader.epoch(0))
    [tensor([10, 11]), tensor([12])]
    """

    def __init__(
        self,
        dataset: torch.utils.data.Dataset[Any] | Sequence[Any],
        sampler: Sampler,
        **options: Any,  # noqa: ANN401
    ) -> None:
        orders = {"batch_size", "batch_sampler", "drop_last", "generator", "in_order", "shuffle"}
        if taken := sorted(orders & options.keys()):
            refuse(None, "DataLoader", f"the sampler decides `{taken[0]}`. Leave it out here.")
        if isinstance(dataset, torch.utils.data.IterableDataset):
            refuse(None, "DataLoader", "expected a data set with indices, got an IterableDataset.")
        if isinstance(dataset, Sized) and len(dataset) != sampler._num_samples:
            cause = f"expected the sampler's {sampler._num_samples} samples, got {len(dataset)}."
            refuse(None, "DataLoader", f"{cause} Give every rank the whole data set.")
        self._sampler = sampler
        self._requests = _Requests()
        self._generator = torch.Generator()
        self._loader: torch.utils.data.DataLoader[Any] = torch.utils.data.DataLoader(
            dataset,  # type: ignore[arg-type]
            batch_sampler=self._requests,
            generator=self._generator,
            **options,
        )

    def epoch(self, number: int, first_batch: int = 0) -> LoadedEpoch:
        """As `Sampler.epoch`, with a collated batch or None in place of each tensor of rows."""
        return LoadedEpoch(self, number, first_batch)
