"""Which samples each rank takes in each step."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import overload

from torch import Tensor

from lockstep import _core
from lockstep._comm.group import Group
from lockstep._support.arguments import Array, as_seed, as_tensor
from lockstep._support.rows import as_rows
from lockstep._support.signatures import checked, collective
from lockstep._training import fillers, ownership


class Epoch(Sequence[Tensor]):
    """This rank's share of each batch of one epoch: 1-D int64 tensors on the CPU.

    Only a loop over it gets fillers. An index gives this rank's own rows.
    """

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
        return as_rows(self._core.at(self._batches[index]))

    def __iter__(self) -> Iterator[Tensor]:
        with fillers.SamplerLoop() as loop:
            for rows, is_filler, is_even in self._shares():
                loop.note_share(is_filler, is_even)
                yield as_rows(rows)

    def _shares(self) -> Iterator[tuple[Tensor, bool, bool]]:
        return map(self._core.share, self._batches)


class Sampler:
    """Distributes the sample indices of each epoch, with none padded or repeated.

    The global batches depend on the options and the epoch alone, and not on the number of ranks,
    the platform or the language. Every rank gets the same number of batches, some of which may be
    empty. Making one is collective, and checks that all ranks pass the same; so is `balance`.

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
        shares: One positive number for each rank, in proportion to which a batch is split: `[2, 1]`
            suits a second card of half the speed. See also `balance`.
        max_rows_per_rank: For each rank, the most rows of a batch that it may get.
        fillers: In a loop over an epoch, a rank without rows gets a filler in place of an empty
            batch: see `is_filler`. The batch counts as one until the loop goes on, so do not fetch
            ahead.
    """

    @collective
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
        shares: Sequence[float] = (),
        max_rows_per_rank: Sequence[int] = (),
        fillers: bool = False,
    ) -> None:
        seed = as_seed(seed)
        weights = None if weights is None else as_tensor(weights, "weights")
        lengths = None if lengths is None else as_tensor(lengths, "lengths")
        self._core = _core.Sampler(num_samples, group._core, locals(), "")
        if group.size > 1:
            ownership.check_optimizers()
        self._group = group
        self._num_samples = num_samples
        self._stream = (seed, group.rank)

    @property
    def num_batches(self) -> int:
        """The number of batches in each epoch."""
        return self._core.num_batches()

    @checked
    def epoch(self, number: int, first_batch: int = 0) -> Epoch:
        """The batches of an epoch from `first_batch` on, which may be 0 to `num_batches`."""
        core = self._core.epoch(number, first_batch)
        return Epoch(core, range(core.size()))

    def balance(self, *, label: str = "") -> None:
        """Collective. Sets the shares from each rank's measured speed.

        They apply to the batches that no rank has been given yet, and the global batches stay the
        same. Call it after each step, or every so often. The first call starts to measure, and a
        change comes at most every 24 steps.
        """
        self._core.balance(label)

    @property
    def rows_per_rank(self) -> list[int]:
        """How many rows of a whole batch each rank gets from now on."""
        return self._core.rows_per_rank()
