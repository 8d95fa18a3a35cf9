"""Walks a batch or a sample: tensors and other values in lists, tuples, mappings and dataclasses.

PyTorch's `pytree` takes a mapping or a dataclass that nobody has registered, such as Hugging Face's
`BatchEncoding`, for a leaf. It also takes about twice as long for a small batch.
"""

from __future__ import annotations

import copy
import dataclasses
import operator
from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor


def members_of(value: Any) -> Iterable[tuple[Any, Any]]:
    """The keys or indices of a container, each with its item. Any other value has no members."""
    if isinstance(value, list | tuple):
        return enumerate(value)
    if isinstance(value, Mapping):
        return value.items()
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    return [(field.name, getattr(value, field.name)) for field in fields]


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    return [tensor for _, item in members_of(value) for tensor in tensors_in(item)]


def to_device(value: Any, device: torch.device) -> Any:
    """Keeps the containers' types. The copies are from pinned memory, so the host does not wait."""
    if isinstance(value, Tensor):
        can_pin = value.is_cpu and value.layout == torch.strided
        if can_pin and 0 in value.stride():
            value = value.contiguous()  # Pinning copies into the same strides.
        return (value.pin_memory() if can_pin else value).to(device, non_blocking=True)
    if not isinstance(value, Mapping) and callable(getattr(value, "to", None)):
        return value.to(device)  # A PackedSequence knows which of its tensors stay on the CPU.
    moved = {key: to_device(item, device) for key, item in members_of(value)}
    if not moved:
        return value
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(moved.values())
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return moved
    value = copy.copy(value)
    assign: Any = operator.setitem if isinstance(value, Mapping) else object.__setattr__
    for key, item in moved.items():
        assign(value, key, item)
    return value
