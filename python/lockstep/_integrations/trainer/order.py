"""Which samples each device batch holds. That depends only on the seed and the epoch."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import accelerate
from accelerate.data_loader import SeedableRandomSampler
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
)
from transformers.trainer_pt_utils import LengthGroupedSampler

from lockstep._support import generators
from lockstep._support.errors import raise_locally
from lockstep._support.generators import seed_of
from lockstep._support.replacing import replaced

Item = TypeVar("Item")


def in_chunks(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    iterator = iter(items)
    while chunk := list(itertools.islice(iterator, size)):
        yield chunk


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """Notes which loader of the script's each of accelerate's stands for."""

    def prepare_data_loader(self, loader: Any, *arguments: Any, **options: Any) -> Any:
        # accelerate cannot fill up batches that have no fixed size, and would refuse them.
        has_size = getattr(loader.batch_sampler, "batch_size", None) is not None
        with replaced(self.dataloader_config, even_batches=self.even_batches and has_size):
            prepared = super().prepare_data_loader(loader, *arguments, **options)
        vars(prepared).setdefault("script_loader", loader)
        return prepared


def take_only(batches: list[Item]) -> Item:
    return batches[0]


class _ReadyMade(IterableDataset[Any]):
    def __init__(self, batches: Any) -> None:
        self.batches = batches

    def __iter__(self) -> Iterator[Any]:
        yield from self.batches

    def __len__(self) -> int:
        return len(self.batches)


def source_of(given: Any) -> DataLoader[Any]:
    """The script's own loader. One that does not collate by itself becomes a stream of batches."""
    loader = getattr(given, "script_loader", given)
    batch_sampler = getattr(loader, "batch_sampler", None)
    for sampler in (getattr(loader, "sampler", None), getattr(batch_sampler, "sampler", None)):
        if isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1:
            cause = "expected a loader of the whole data set, got one with a DistributedSampler."
            raise_locally("Trainer", f"{cause} Remove that: the trainer deals out the batches.")
    if batch_sampler is not None and type(loader).__iter__ is DataLoader.__iter__:
        plain: DataLoader[Any] = loader
        return plain
    return DataLoader(_ReadyMade(loader), collate_fn=take_only)


class _Rebalanced:
    """The batches that transformers' `BatchRebalanceSampler` gives all ranks, without repeats."""

    def __init__(self, sampler: Any) -> None:
        self.sampler = copy.copy(sampler)
        self.sampler.grad_accum *= sampler.dp_size
        self.sampler.dp_size, self.sampler.rank = 1, 0

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[list[int]]:
        seen: set[int] = set()
        for batch in self.sampler:
            if new := [index for index in batch if index not in seen]:
                seen.update(new)
                yield new


class Order:
    """The device batches of an epoch: lists of indices, or of a stream's samples."""

    def __init__(
        self, loader: DataLoader[Any], ranks: int, passes: int, args: Any, *, is_training: bool
    ) -> None:
        self.seed: int = args.seed if args.data_seed is None else args.data_seed
        self.is_stream = isinstance(loader.dataset, IterableDataset)
        self._dataset: Any = loader.dataset
        self._is_training = is_training
        self._epoch = -1
        self._per_step = ranks * passes
        batches: Any = loader.batch_sampler
        self._drops_last = is_training and getattr(batches, "drop_last", False)
        if type(batches) is BatchSampler:
            rows = batches.batch_size
            if args.accelerator_config.split_batches:
                rows = max(rows // ranks, 1)
            sampler: Any = loader.sampler if loader.batch_size else batches.sampler
            sampler = self._dataset if self.is_stream else self._adapt(sampler, ranks, args)
            batches = BatchSampler(sampler, rows, self._drops_last)
        elif type(batches).__name__ == "BatchRebalanceSampler":
            batches, self._drops_last = _Rebalanced(batches), False
        self._batches = batches

    def _adapt(self, sampler: Any, ranks: int, args: Any) -> Any:
        if isinstance(sampler, RandomSampler) and args.accelerator_config.use_seedable_sampler:
            # The order of the stock trainer, so that its checkpoints go on where they were.
            data, count = sampler.data_source, sampler._num_samples
            return SeedableRandomSampler(data, sampler.replacement, count, data_seed=self.seed)
        if isinstance(sampler, LengthGroupedSampler) and self._is_training:
            sampler = copy.copy(sampler)
            sampler.batch_size *= ranks  # transformers groups the samples of one rank's step.
        return sampler

    @property
    def epoch_seed(self) -> int:
        return seed_of(self.seed, self._epoch, self._is_training)

    def set_epoch(self, epoch: int) -> None:
        sampler = getattr(self._batches, "sampler", None)
        owners: list[Any] = [self._batches, sampler, self._dataset]
        followers = [each for each in owners if hasattr(each, "set_epoch")]
        if not self.is_stream and generators.held_by(*owners[:2]) and sampler not in followers:
            # A resumed run has to bring the sampler's own generator to where it was.
            while self._epoch + 1 < epoch:
                self._epoch += 1
                sum(1 for _ in self)
        self._epoch = epoch
        for each in followers if self._is_training else ():
            each.set_epoch(epoch)

    def __len__(self) -> int:
        count = len(self._batches)
        return math.floor(count / self._per_step) * self._per_step if self._drops_last else count

    def __iter__(self) -> Iterator[list[Any]]:
        for step in self._steps():
            if len(step) == self._per_step or not self._drops_last:
                yield from step

    def _steps(self) -> Iterator[list[list[Any]]]:
        def draw() -> Iterator[list[list[Any]]]:
            # A sampler of the script's own may reuse its list.
            yield from in_chunks(map(list, self._batches), self._per_step)

        # The script's random stream depends on how dropout was split, so a sampler gets another.
        return draw() if self.is_stream else generators.apart(draw(), self.epoch_seed)
