"""Keeps a trainer's predictions in the order of the data set: in memory, or in a file."""

from __future__ import annotations

import itertools
import operator
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers.trainer_pt_utils import nested_numpify

from lockstep._comm.gather import gather_by_rank
from lockstep._comm.group import Group
from lockstep._integrations.trainer.batches import Batch
from lockstep._integrations.trainer.heads import IGNORED
from lockstep._metrics.predictions import Collector
from lockstep._support.errors import raise_locally
from lockstep._support.memory import free_bytes
from lockstep._support.nested import tensors_in


def unpacked(value: Any, batch: Batch) -> Any:
    """Gives each sample a row again, where the collator has packed them all into one."""
    positions = batch.inputs.get("position_ids") if isinstance(batch.inputs, Mapping) else None
    if batch.rows == 1 or not isinstance(positions, Tensor) or positions.shape[:-1] != (1,):
        return value
    if isinstance(value, tuple):
        return tuple(unpacked(part, batch) for part in value)
    starts = (positions[0] == positions[0, 0]).nonzero().flatten().tolist()
    is_packed = isinstance(value, Tensor) and value.shape[:2] == positions.shape
    if not is_packed or len(starts) != batch.rows:
        return value
    rows = list(value[0].tensor_split(starts[1:]))
    return nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=IGNORED)


def _integer_indices(batch: Batch) -> list[int] | None:
    is_integer = batch.indices and all(hasattr(index, "__index__") for index in batch.indices)
    return list(map(operator.index, batch.indices or ())) if is_integer else None


def _concatenate(pieces: list[Any], places: NDArray[np.int64] | None) -> Any:
    """Pads as transformers does. Each piece is freed once it is copied."""
    first = pieces[0]
    if isinstance(first, Mapping | list | tuple):
        keys = list(first) if isinstance(first, Mapping) else range(len(first))
        if any(len(piece) != len(first) for piece in pieces):
            cause = "expected outputs and labels of one form in all batches, got other lengths."
            raise_locally("Trainer", f"{cause} Pass eval_do_concat_batches=False.")
        columns = [[piece[key] for piece in pieces] for key in keys]
        kind: Any = type(first)
        del first, pieces[:]
        joined = [_concatenate(column, places) for column in columns]
        return kind(dict(zip(keys, joined, strict=True)) if issubclass(kind, Mapping) else joined)
    if first is None:
        return None
    pieces[:] = map(np.atleast_1d, pieces)
    shapes = [piece.shape for piece in pieces]
    ends = list(itertools.accumulate(shape[0] for shape in shapes))
    result = np.empty((ends[-1], *np.max(shapes, 0)[1:]), first.dtype)
    if places is None or len(places) != len(result):
        places = np.arange(len(result))
    for end, shape in zip(reversed(ends), reversed(shapes), strict=True):
        rows = places[end - shape[0] : end]
        if shape[1:] != result.shape[1:]:
            result[rows] = np.array(IGNORED).astype(result.dtype)
        corner: Any = rows, *map(slice, shape[1:])
        result[corner] = pieces.pop()
    return result


class InMemory:
    """Gives every rank what one process's `compute_metrics` or `predict` would get."""

    def __init__(self, group: Group, num_samples: int | None) -> None:
        self._group, self._num_samples = group, num_samples
        self._free = group.all_reduce(free_bytes() // group.node.size, "min")
        self._pieces: list[Any] = []
        self._indices: list[int] = []
        self._rows = 0
        self._bytes_per_row = 0.0

    def add(self, batch: Batch, values: tuple[Any, ...], remedy: str) -> None:
        """Collective. The `remedy` ends the error if the predictions will not fit in memory."""
        size = sum(each.numel() * _stored_size(each) for each in tensors_in(values))
        rows = 0 if batch.is_filler else batch.rows
        self._require_room(gather_by_rank(self._group, (rows, size)), remedy)
        own = None if batch.is_filler else (_integer_indices(batch), values)
        for each in filter(None, gather_by_rank(self._group, own, to_host=True, max_bytes=2**62)):
            self._indices += each[0] or ()
            self._pieces.append([None if v is None else nested_numpify(v) for v in each[1]])

    def _require_room(self, rows_and_bytes: list[tuple[int, int]], remedy: str) -> None:
        for rows, size in rows_and_bytes:
            self._rows += rows
            self._bytes_per_row = max(self._bytes_per_row, size / rows if rows else 0)
        samples = max(self._num_samples or 0, self._rows)
        # Once in pieces, and once joined.
        if (needed := 2 * samples * self._bytes_per_row) > self._free:
            raise_locally(
                "Trainer",
                f"the predictions for {samples} samples would take {needed / 1e9:.3g} GB on each "
                f"rank, judging by the first {self._rows}, and {self._free / 1e9:.3g} GB are "
                f"free. {remedy}",
            )

    def finish(self, *, concatenates: bool) -> list[Any]:
        if not concatenates:
            columns = zip(*self._pieces, strict=True)
            return [None if column[0] is None else list(column) for column in columns]
        order = np.argsort(self._indices, kind="stable")
        joined: list[Any] = _concatenate(self._pieces, np.argsort(order))
        return joined


def _stored_size(tensor: Tensor) -> int:
    """NumPy lacks bfloat16."""
    return 4 if tensor.dtype == torch.bfloat16 else tensor.element_size()


class InFile:
    """Writes the array that `InMemory` would give. Its shape is known only after the last batch,
    so until then each rank keeps its batches in a file without a name."""

    def __init__(self, group: Group, path: str | os.PathLike[str]) -> None:
        Collector(0, group, path=path)  # Refuses a bad path before the model runs.
        self._group, self._path = group, path
        self._spill = tempfile.TemporaryFile(dir=Path(path).parent)  # noqa: SIM115
        self._shape: tuple[int, ...] = ()
        self._rows = self._batches = 0

    def add(self, batch: Batch, predictions: Any) -> None:
        """Collective."""
        is_fit = isinstance(predictions, Tensor) and predictions.shape[:1] == (batch.rows,)
        if not is_fit:
            self._group._core.fail_all(
                "predict",
                f"expected a tensor with a row for each of a batch's {batch.rows} samples to write "
                "to the file. Return one from preprocess_logits_for_metrics.",
                "",
            )
        counts = self._group.all_gather(0 if batch.is_filler else batch.rows)
        first = self._rows + sum(counts[: self._group.rank])
        self._rows += sum(counts)
        if batch.is_filler:
            return
        np.save(self._spill, _integer_indices(batch) or np.arange(first, first + batch.rows))
        np.save(self._spill, nested_numpify(predictions))
        self._shape = _enclosing([self._shape, predictions.shape[1:]])
        self._batches += 1

    def finish(self) -> None:
        """Collective."""
        shape = _enclosing(gather_by_rank(self._group, self._shape))
        collector = Collector(self._rows, self._group, path=self._path)
        self._spill.seek(0)
        for _ in range(self._batches):
            rows, values = np.load(self._spill), np.load(self._spill)
            padded = np.full((len(rows), *shape), np.array(IGNORED).astype(values.dtype))
            padded[tuple(map(slice, values.shape))] = values
            collector.append(rows, padded)
        collector.finish()

    def close(self) -> None:
        self._spill.close()


def _enclosing(shapes: list[tuple[int, ...]]) -> tuple[int, ...]:
    return tuple(map(max, itertools.zip_longest(*shapes, fillvalue=0)))
