"""Sample indices that select rows of a NumPy array too."""

from __future__ import annotations

from typing import NoReturn

import torch
from torch import Tensor


class Rows(Tensor):
    """A 1-D int64 tensor of one element. Whatever is computed from it is a plain one.

    NumPy takes a plain tensor of one element for an integer, so `array[rows]` would lose a
    dimension on a rank that happens to have one row.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __index__(self) -> NoReturn:
        raise TypeError("rows are a list of indices. For a list, use [items[i] for i in rows].")

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.as_subclass(Tensor))

    def __deepcopy__(self, memo: object) -> Tensor:
        return as_rows(self.clone())


def as_rows(indices: Tensor) -> Tensor:
    # No more often than needed, since some of PyTorch's tools refuse subclasses.
    return indices.as_subclass(Rows) if indices.numel() == 1 else indices
