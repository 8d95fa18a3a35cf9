"""Loads a batch in the rank's own process.

The bookkeeping of PyTorch's iterator takes as long as a small batch does, so loaders without
workers do without it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset, default_collate


def fetcher_of(loader: DataLoader[Any]) -> Callable[[list[Any]], Any]:
    """The function from indices to the batch that the loader would make of them."""
    fetch = _plain_fetcher_of(loader)

    def fetch_or_raise(rows: list[Any]) -> Any:
        try:
            return fetch(rows)
        except StopIteration as error:
            # A loop would take it for the end of the epoch.
            raise RuntimeError("the data set or its collator raised StopIteration") from error

    return fetch_or_raise


def _plain_fetcher_of(loader: DataLoader[Any]) -> Callable[[list[Any]], Any]:
    dataset: Any = loader.dataset
    collate = loader.collate_fn
    if loader.batch_sampler is None:
        return lambda rows: collate(dataset[rows])
    if type(dataset) is TensorDataset and collate is default_collate:
        return functools.partial(_rows_of, dataset)
    if fetch := getattr(dataset, "__getitems__", None):
        return lambda rows: collate(fetch(rows))
    return lambda rows: collate([dataset[row] for row in rows])


def _rows_of(dataset: TensorDataset, rows: list[int]) -> list[Tensor]:
    index = torch.from_numpy(np.array(rows))
    return [tensor[index].contiguous() for tensor in dataset.tensors]
