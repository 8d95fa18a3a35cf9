"""Checks that all ranks hold the same data, by the checksums of a few samples.

Random augmentation is no difference. Samples are loaded under one seed, and a part of a sample that
still changes from one load to the next is left out.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence, Sized
from typing import Any

import numpy as np
import torch
import torch.utils.data
from torch import Tensor

from lockstep._comm.gather import gather_by_rank
from lockstep._comm.group import Group
from lockstep._support import generators
from lockstep._support.errors import raise_locally
from lockstep._support.nested import members_of

# For each part of the samples, by its path, the checksums of that part in each.
Columns = dict[str, list[int]]

_PROBED_SAMPLES = 8
# A coin that an augmentation tosses would have to fall alike this often to pass for data.
_LOADS_TO_CONFIRM = 24


def _is_list_of_integers(value: Any) -> bool:
    return isinstance(value, list | tuple) and set(map(type, value)) <= {int}


def _checksums(value: Any, path: str = "") -> Iterator[tuple[str, int]]:
    if isinstance(value, Tensor):
        value = value.detach().to_dense().cpu().resolve_conj().flatten().contiguous()
        yield path, zlib.crc32(value.view(torch.uint8).numpy().tobytes() if len(value) else b"")
    elif (members := list(members_of(value))) and not _is_list_of_integers(value):
        for key, item in members:
            yield from _checksums(item, f"{path}[{key!r}]")
    elif isinstance(value, str | bytes | int | float | list | tuple):
        yield path, zlib.crc32(ascii(value).encode())
    elif hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        array = np.asarray(value)
        if array.dtype == object:
            yield from _checksums(array.tolist(), path)
        else:
            yield path, zlib.crc32(array.tobytes())


class _Probe(torch.utils.data.Dataset[dict[str, int]]):
    """Gives the checksums of those parts of a sample that are the same in every load."""

    def __init__(self, loader: torch.utils.data.DataLoader[Any], loads: int) -> None:
        self.dataset, self.worker_init_fn = loader.dataset, loader.worker_init_fn
        self.loads = loads

    def start_worker(self, number: int) -> None:
        # The script's function expects to find its own data set there.
        object.__setattr__(torch.utils.data.get_worker_info(), "dataset", self.dataset)
        if self.worker_init_fn is not None:
            self.worker_init_fn(number)

    def __getitem__(self, index: int) -> dict[str, int]:
        first, *others = (self._load(index) for _ in range(self.loads))
        return {k: v for k, v in first.items() if all(other.get(k) == v for other in others)}

    def _load(self, index: int) -> dict[str, int]:
        with generators.preserved():
            generators.seed_all(index)
            try:
                return dict(_checksums(self.dataset[index]))
            except Exception:  # Its keys may be of another kind. The loop will say if it is broken.
                return {}


def _differences(
    group: Group, loader: torch.utils.data.DataLoader[Any], indices: Sequence[int], loads: int
) -> Iterator[tuple[int, str, int]]:
    """Collective. The index, the part and a rank, for each sample that differs from rank 0's."""
    # A data set that opens a file at its first use must not do so before its workers are forked.
    probe = _Probe(loader, loads)
    probing = torch.utils.data.DataLoader(
        probe,
        batch_size=None,
        sampler=indices,
        num_workers=min(loader.num_workers, 1),
        worker_init_fn=probe.start_worker,
        multiprocessing_context=loader.multiprocessing_context,
        generator=torch.Generator(),
    )
    with generators.preserved(generators.held_by(loader.dataset)):
        gathered = gather_by_rank(group, list(probing))
    for index, *samples in zip(indices, *gathered, strict=True):
        differences = (
            (index, path, rank)
            for rank, sample in enumerate(samples)
            for path, checksum in sample.items()
            if samples[0].get(path, checksum) != checksum
        )
        if difference := next(differences, None):
            yield difference


def require_same_samples(
    group: Group, loader: torch.utils.data.DataLoader[Any], operation: str
) -> None:
    """Collective. For a data set with indices."""
    size = len(loader.dataset) if isinstance(loader.dataset, Sized) else _PROBED_SAMPLES
    indices = sorted({size * i // _PROBED_SAMPLES for i in range(_PROBED_SAMPLES)} if size else ())
    suspects = [index for index, *_ in _differences(group, loader, indices, 1)]
    if not suspects:
        return
    for index, path, rank in _differences(group, loader, suspects[:3], _LOADS_TO_CONFIRM):
        raise_locally(
            operation,
            f"expected the same data set on every rank, got another sample{path} at index {index} "
            f"on rank {rank} than on rank 0. Give a split or a shuffle a seed, as in "
            "train_test_split(seed=0), or call torch.manual_seed with one seed on every rank "
            "just before you generate or split the data: prepare and seed_per_rank leave each rank "
            "a stream of its own. Sort any list of files. If samples differ only by random "
            "augmentation, pass check_data=False.",
        )


def columns_of(samples: Sequence[Any]) -> Columns:
    columns: Columns = {}
    for sample in samples:
        for path, checksum in _checksums(sample):
            columns.setdefault(path, []).append(checksum)
    return columns


def are_one_batch(one: Columns, other: Columns) -> bool:
    """A stream cannot be read twice, so one part that tells its samples apart has to suffice."""
    return one == other or any(
        len(set(column)) > 1 and other.get(path) == column for path, column in one.items()
    )


def require_same_batch(group: Group, own: Columns) -> None:
    """Collective. For the first batch of a stream."""
    first, *others = gather_by_rank(group, own)
    for rank, theirs in enumerate(others, 1):
        if not are_one_batch(first, theirs):
            raise_locally(
                "a prepared loader",
                f"expected every rank to read the same stream, got another first batch on rank "
                f"{rank} than on rank 0. Give every rank the whole stream, without "
                "split_dataset_by_node, and give any shuffle of its own a seed. If samples differ "
                "only by random augmentation, pass check_data=False.",
            )
