"""A script's own loader, of whose batches each rank gets a part."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from lockstep._support import generators
from lockstep._support.errors import raise_locally
from lockstep._support.nested import to_device
from lockstep._training import fillers
from lockstep._training.loading.global_batches import (
    Batches,
    GlobalBatches,
    Position,
    from_rank_zero,
)
from lockstep._training.loading.indexed_batches import IndexedBatches, checksum_of

# For each loader that has had a loop: the batch at which a loop beside its newest one has ended.
_looping: weakref.WeakKeyDictionary[PreparedLoader, int | None] = weakref.WeakKeyDictionary()


def _end_zipped_loops(batches: int) -> None:
    """`zip` runs only one of its loops to the end, and drops the others, which have kept step."""
    for loader in _looping:
        if loader._open and loader._open[-1].batch - batches in (0, 1):
            _looping[loader] = loader._open[-1].batch


class PreparedLoader:
    """What `prepare` makes of a `torch.utils.data.DataLoader`, whose attributes it shows.

    A loop over it is collective. It gives this rank's part of each of the loader's batches, on the
    rank's device, or a filler where a batch has too few rows: see `is_filler`. Under `no_grad`, a
    rank without rows skips the batch instead.

    Among a checkpoint's `objects`, it goes on in mid-epoch on any number of ranks.
    """

    def __init__(
        self, batches: GlobalBatches, watch: fillers.Watch, needs_filler: Callable[[], bool]
    ) -> None:
        self._batches = batches
        self._watch = watch
        self._needs_filler = needs_filler
        self._loops = 0
        self._resumed: Position | None = None
        # The positions of the loops under way, and of the last loop if it was left early.
        self._open: list[Position] = []
        self._left: Position | None = None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._batches.loader, name)

    def __len__(self) -> int:
        return len(self._batches.loader)

    def __iter__(self) -> Iterator[Any]:
        position = self._resumed or Position(self._loops)
        self._loops = max(self._loops, position.loop + 1)
        resumed = self._resumed and dataclasses.replace(position)
        self._resumed = self._left = None
        return self._hand_out(self._batches.open(position), position, resumed)

    def _hand_out(
        self, batches: Batches, position: Position, resumed: Position | None
    ) -> Iterator[Any]:
        group = self._batches.split.group
        moves = group.device.type != "cpu"
        passes = self._watch.passes
        self._open.append(position)
        _looping[self] = None
        try:
            with fillers.WatchedLoop(self._watch) if group.size > 1 else fillers.Loop() as loop:
                for batch, is_filler in batches:
                    position.batch += 1
                    if is_filler and not torch.is_grad_enabled() and not self._needs_filler():
                        continue
                    own = to_device(batch, group.device) if moves else batch
                    loop.hand_out(own, is_filler)
                    yield own
        except BaseException:
            self._left = None if _looping.get(self) == position.batch else position
            if resumed and position.batch <= resumed.batch + 1 and self._watch.passes == passes:
                # The script has only looked at a batch.
                self._resumed = resumed
            raise
        else:
            self._left = None
            _end_zipped_loops(position.batch)
        finally:
            self._open = [other for other in self._open if other is not position]

    def balance(self, *, label: str = "") -> None:
        """Collective. As `Sampler.balance`, for a data set with indices and a `batch_size`."""
        if not isinstance(self._batches, IndexedBatches) or self.batch_size is None:
            cause = "expected a data set with indices and a batch_size."
            raise_locally("balance", f"{cause} Pass fixed `shares` to prepare.")
        self._batches.split.shares.balance(label)

    @property
    def rows_per_rank(self) -> list[int]:
        """How many rows of a batch of `batch_size` each rank gets from now on."""
        return self._batches.split.shares.rows_per_rank()

    def state_dict(self) -> dict[str, Any]:
        """Collective. The place in the loop that is under way or was left early, if any."""
        position = self._resumed or next(iter(self._open), self._left)
        if position is not None and isinstance(self._batches, IndexedBatches):
            landmark = checksum_of(position.landmark)
            position = dataclasses.replace(position, landmark=landmark)
        state: dict[str, Any] = {
            "loops": self._loops,
            "seed": self._batches.split.seed,
            "generators": generators.get_states(self._batches.own_generators),
            "position": position and vars(position),
        }
        return dict(from_rank_zero(self._batches.split.group, state))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Has the next loop go on from the saved place."""
        own = self._batches.own_generators
        if "generators" not in state or len(state["generators"]) != len(own):
            cause = "expected the state of a prepared loader that was built like this one."
            raise_locally("load_state_dict", f"{cause} Build it as it was, generators included.")
        generators.set_states(state["generators"], own)
        self._loops, self._batches.split.seed = state["loops"], state["seed"]
        self._resumed = state["position"] and Position(**state["position"])
        self._left = None
