"""Turns what users pass into what the core takes, or raises an `ArgumentError`."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from lockstep import _core
from lockstep._support.errors import ArgumentError, type_name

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


def unwrapped(name: str) -> str:
    """A name within a model, without what `torch.compile` and checkpointing add to it."""
    return ".".join(part for part in name.split(".") if part not in _core.WRAPPERS)


def is_shard(tensor: Tensor) -> bool:
    """Whether it is a `DTensor`, whose module takes a second to import."""
    return hasattr(tensor, "device_mesh")


def as_model(
    model: Model, *, allows_meta: bool = False, allows_shards: bool = False
) -> nn.Module | list[Tensor]:
    """A module or a list, whose tensors by default all have memory of their own."""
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
        if allows_shards and is_shard(tensor):
            tensor = tensor.to_local()  # type: ignore[attr-defined]
        if problem := _problem_with(tensor, allows_meta):
            raise ArgumentError(f"expected plain tensors with values, but '{name}' is {problem}")
    return model


def _problem_with(tensor: object, allows_meta: bool) -> str:
    if not isinstance(tensor, Tensor):
        return f"{type_name(tensor)}. Pass model.parameters(), or the model."
    if isinstance(tensor, nn.UninitializedParameter | nn.UninitializedBuffer):
        return "of a lazy module that has not run yet. Run one batch through the model first."
    if tensor.is_meta and not allows_meta:
        return "on the meta device. Load the model, or fill it by offload with its `weights`."
    if is_shard(tensor):
        return (
            "a DTensor. Load weights before fully_shard, and keep a sharded run with "
            "torch.distributed.checkpoint: get_state_dict and save, then load and set_state_dict."
        )
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return f"a {type(tensor).__name__}. Pass the model before it is quantised."
    return ""
