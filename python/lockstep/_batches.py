"""Walks the tensors of a collated batch."""

# ruff: noqa: ANN401

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor


def tensors_in(value: Any) -> list[Tensor]:
    found, unseen = [], [value]
    while unseen:
        item = unseen.pop()
        if isinstance(item, list | tuple):
            unseen += item
        elif isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, Mapping):
            unseen += item.values()
        elif dataclasses.is_dataclass(item):
            unseen += (getattr(item, field.name) for field in dataclasses.fields(item))
    return found


def to_device(value: Any, device: torch.device) -> Any:
    """Keeps the containers' types. The copies are from pinned memory, so the host does not wait."""
    if isinstance(value, Tensor):
        can_pin = value.is_cpu and value.layout == torch.strided
        if can_pin and 0 in value.stride():
            value = value.contiguous()  # Pinning copies into the same strides.
        return (value.pin_memory() if can_pin else value).to(device, non_blocking=True)
    if isinstance(value, Mapping):
        moved = {key: to_device(item, device) for key, item in value.items()}
        if not isinstance(value, MutableMapping):
            return moved
        value = copy.copy(value)
        for key, item in moved.items():
            value[key] = item
        return value
    # A PackedSequence knows which of its tensors must stay on the CPU.
    move: Callable[[torch.device], Any] | None = getattr(value, "to", None)
    if callable(move):
        return move(device)
    if isinstance(value, list | tuple):
        items = [to_device(item, device) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if dataclasses.is_dataclass(value):
        value = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(value, field.name, to_device(getattr(value, field.name), device))
    return value
