"""Deals the device batches of a trainer's loader to the ranks. See [Note: the trainer's terms].

The loader of `prepare` does the work. Its samples are *hands* here, of which each rank gets one in
each round. A hand is a rank's device batches before they are collated.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Sized
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset
from transformers.trainer_pt_utils import find_batch_size
from transformers.trainer_utils import has_length, seed_worker

from lockstep import _core
from lockstep._comm.group import Group
from lockstep._integrations.trainer.order import Order, in_chunks, source_of, take_only
from lockstep._support import generators
from lockstep._support.generators import seed_of
from lockstep._support.nested import to_device
from lockstep._support.replacing import replaced
from lockstep._training.loading import same_data
from lockstep._training.loading.fetching import fetcher_of
from lockstep._training.loading.global_batches import GlobalBatches, Position, Split
from lockstep._training.loading.indexed_batches import IndexedBatches
from lockstep._training.loading.streamed_batches import StreamedBatches

# For each device batch: its seed, whether it is a filler, and its samples or their indices.
Hand = list[tuple[int, bool, list[Any]]]


class Batch(NamedTuple):
    """One rank's device batch in one pass."""

    inputs: Any
    rows: int
    """Its samples, however the collator has arranged them."""
    indices: list[Any] | None
    """Their places in a data set that has indices."""
    is_filler: bool


def _deal(batches: Iterable[list[Any]], ranks: int, passes: int, seed: int) -> Iterator[Hand]:
    """The ranks' hands in turn."""
    for number, chunk in enumerate(in_chunks(batches, ranks * passes)):
        for rank in range(ranks):
            places = range(rank, math.ceil(len(chunk) / ranks) * ranks, ranks)
            yield [
                (
                    seed_of(seed, number * ranks * passes + place) >> 1,
                    place >= len(chunk),
                    chunk[place if place < len(chunk) else place - rank],
                )
                for place in places
            ]


class _Hands(torch.utils.data.Dataset[Any]):
    """Loads hands. A device batch has a seed of its own, so it is alike on whichever rank."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.loader = loader

    def start_worker(self, number: int) -> None:
        # The script's function expects to find its own data set there.
        object.__setattr__(torch.utils.data.get_worker_info(), "dataset", self.loader.dataset)
        start = self.loader.worker_init_fn
        # That of transformers seeds by rank, which would give each rank another stream.
        if start is not None and getattr(start, "func", start) is not seed_worker:
            start(number)

    def __getitem__(self, hand: Any) -> Any:
        return hand

    def load(self, hands: list[Hand]) -> list[Batch]:
        batches = []
        collator = getattr(self.loader.collate_fn, "data_collator", self.loader.collate_fn)
        # A stream's own generator gives its order.
        dataset = None if isinstance(self, IterableDataset) else self.loader.dataset
        # With a seed, a collator of transformers makes a generator for each process when it likes.
        unseeded = hasattr(collator, "create_rng") and replaced(collator, seed=None, generator=None)
        with unseeded or contextlib.nullcontext(), generators.preserved():
            own = generators.held_by(collator, dataset)
            for seed, is_filler, samples in hands[0]:
                generators.seed_all(seed)
                generators.seed_each(own, seed)
                batches.append(self.load_batch(samples, is_filler))
        return batches

    def load_batch(self, samples: list[Any], is_filler: bool) -> Batch:
        return Batch(fetcher_of(self.loader)(samples), len(samples), samples, is_filler)


class _StreamOfHands(_Hands, IterableDataset[Any]):
    """A hand spans a whole step, so that workers take turns by steps, however those are split."""

    def __init__(self, loader: DataLoader[Any], order: Order, ranks: int, passes: int) -> None:
        super().__init__(loader)
        self.order, self.ranks, self.passes = order, ranks, passes

    def __iter__(self) -> Iterator[Any]:
        worker = torch.utils.data.get_worker_info()
        seed = seed_of(self.order.epoch_seed, worker and worker.id)
        return _deal(self.order, self.ranks, self.passes, seed)

    def load_batch(self, samples: list[Any], is_filler: bool) -> Batch:
        inputs = self.loader.collate_fn(samples)
        is_ready_made = self.loader.collate_fn is take_only
        rows = (find_batch_size(inputs) or 1) if is_ready_made else len(samples)
        return Batch(inputs, rows, None, is_filler)


def _samples_in(hands: list[Hand]) -> list[Any]:
    return [sample for hand in hands for _, _, samples in hand for sample in samples]


class _Rounds:
    """The batch sampler of the hands."""

    def __init__(self, order: Order, ranks: int) -> None:
        self.order, self.ranks = order, ranks

    def __iter__(self) -> Iterator[list[Any]]:
        return in_chunks(_deal(self.order, self.ranks, 1, self.order.epoch_seed), self.ranks)


class DealtBatches:
    """This rank's device batches. Making one is collective, and so is a loop over one."""

    def __init__(
        self, given: Any, group: Group, args: Any, *, is_training: bool, checks_data: bool
    ) -> None:
        loader = source_of(given)
        self.dataset = getattr(getattr(given, "script_loader", given), "dataset", None)
        self.passes = args.gradient_accumulation_steps if is_training else 1
        self.order = Order(loader, group.size, self.passes, args, is_training=is_training)
        self._group, self._device = group, args.device
        split = Split(group, _core.Shares(group._core, group.size, [], ""), self.order.seed)
        workers = loader.num_workers
        options: dict[str, Any] = {
            "timeout": loader.timeout,
            "multiprocessing_context": loader.multiprocessing_context,
            # PyTorch would otherwise draw the workers' seed from the script's stream.
            "generator": torch.Generator(),
        }
        hands: _Hands
        if self.order.is_stream:
            hands = _StreamOfHands(loader, self.order, group.size, self.passes)
            # Several workers would take turns, and predictions come in the stream's own order.
            options["num_workers"] = workers if is_training else min(workers, 1)
            options["prefetch_factor"] = workers and -(
                -(loader.prefetch_factor or 1) // self.passes
            )
            options["batch_size"] = group.size
        else:
            if checks_data and group.size > 1:
                same_data.require_same_samples(group, loader, "Trainer")
            hands = _Hands(loader)
            options["num_workers"], options["prefetch_factor"] = workers, loader.prefetch_factor
            options["persistent_workers"] = loader.persistent_workers and is_training
            options["batch_sampler"] = _Rounds(self.order, group.size)
        options["prefetch_factor"] = options["prefetch_factor"] or None
        dealer = DataLoader(
            hands, collate_fn=hands.load, worker_init_fn=hands.start_worker, **options
        )
        self._hands: GlobalBatches = (
            StreamedBatches(dealer, split, checks_data=checks_data, unpack=_samples_in)
            if self.order.is_stream
            else IndexedBatches(dealer, split)
        )

    @property
    def num_samples(self) -> int | None:
        dataset: Sized = self.dataset  # type: ignore[assignment]
        return len(dataset) if has_length(dataset) else None

    def __len__(self) -> int:
        """The steps of an epoch. Raises a TypeError for a stream without a length."""
        return math.ceil(len(self.order) / (self._group.size * self.passes))

    def steps(self, epoch: int = 0, first: int = 0) -> Iterator[list[Batch]]:
        """The batches of each step. Only a data set with indices can begin at a later step."""
        self.order.set_epoch(epoch)
        position = Position(epoch, first * self.passes)
        if self.order.is_stream:
            self._hands.own_generators[0].manual_seed(self.order.epoch_seed)
            own = generators.get_states(self._hands.own_generators)
            position.at_start = [*generators.states_of_seed(self.order.epoch_seed), *own]
        hands = (hand for hand, _ in self._hands.open(position))
        for chunk in in_chunks(hands, 1 if self.order.is_stream else self.passes):
            yield [self._place(batch) for batch in itertools.chain(*chunk)]

    def _place(self, batch: Batch) -> Batch:
        if self._device.type == "cpu":
            return batch
        return batch._replace(inputs=to_device(batch.inputs, self._device))
