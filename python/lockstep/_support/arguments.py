"""Turns what users pass into what the core takes, or raises an `ArgumentError`."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from lockstep._support.errors import (
    ArgumentError,
    type_name,
)

Array: TypeAlias = Tensor | NDArray[Any] | np.generic | Sequence[Any] | float
Model: TypeAlias = nn.Module | Iterable[Tensor]


def as_tensor(value: Array, name: str) -> Tensor:
    """Shares the memory of a NumPy array where it can. Python's floats stay doubles."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, np.ma.MaskedArray):
        raise ArgumentError(
            f"expected a plain array as {name}, got a masked one. Apply its mask first."
        )
    try:
        array = np.asarray(value)
        if array.size == 0 and isinstance(value, Sequence):
            array = array.astype(np.int64)  # An empty list has no type, and may stand for classes.
        native = array.dtype.newbyteorder("=")
        return torch.from_numpy(np.require(array, native, ["C_CONTIGUOUS", "ALIGNED", "WRITEABLE"]))
    except (TypeError, ValueError, RuntimeError):
        found = f"an array of {value.dtype}" if isinstance(value, np.ndarray) else type_name(value)
        raise ArgumentError(
            f"expected a tensor, an array or a regular list of numbers as {name}, got {found}. "
            "Convert it."
        ) from None


def as_seed(seed: int) -> int:
    return operator.index(seed) % 2**64


def as_model(model: Model) -> nn.Module | list[Tensor]:
    """A module or a list, whose tensors all have memory of their own."""
    if isinstance(model, nn.Module):
        tensors = [*model.named_parameters(), *model.named_buffers()]
    elif isinstance(model, Iterable) and not isinstance(model, Tensor | str):
        model = list(model)
        tensors = [(str(place), tensor) for place, tensor in enumerate(model)]
    else:
        raise ArgumentError(
            f"expected a torch.nn.Module or a list of tensors, got {type_name(model)}. "
            "Pass the model."
        )
    for name, tensor in tensors:
        if problem := _problem_with(tensor):
            raise ArgumentError(f"expected plain tensors with values, but '{name}' is {problem}")
    return model


def _problem_with(tensor: object) -> str:
    if not isinstance(tensor, Tensor):
        return f"{type_name(tensor)}. Pass model.parameters(), or the model."
    if isinstance(tensor, nn.UninitializedParameter | nn.UninitializedBuffer):
        return "of a lazy module that has not run yet. Run one batch through the model first."
    if tensor.is_meta:
        return "on the meta device. Load the model onto world.device."
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return f"a {type(tensor).__name__}. Pass the model before it is sharded or quantised."
    return ""
