"""The five optimizers that the core knows, and their options by the core's names."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, optim

KNOWN = (optim.SGD, optim.Adam, optim.AdamW, optim.RMSprop, optim.Adagrad)


def algorithm_of(kind: type[optim.Optimizer], groups: list[dict[str, Any]]) -> str | None:
    """None for any other optimizer, and for options that the core's version lacks."""
    decoupled = {bool(group.get("decoupled_weight_decay")) for group in groups}
    if kind not in KNOWN or len(decoupled) > 1 or any(group.get("maximize") for group in groups):
        return None
    return "AdamW" if decoupled == {True} else kind.__name__


def settings_of(options: Mapping[str, Any]) -> dict[str, float]:
    named = {**options, **dict(zip(("beta1", "beta2"), options.get("betas", ()), strict=False))}
    return {
        name: float(value)
        for name, value in named.items()
        if isinstance(value, numbers.Real) or math.prod(getattr(value, "shape", [0])) == 1
    }


def options_of(settings: Mapping[str, float], like: Mapping[str, Any]) -> dict[str, Any]:
    options: dict[str, Any] = {
        name: bool(value) if isinstance(like.get(name), bool) else value
        for name, value in settings.items()
    }
    if "beta1" in options:
        options["betas"] = options.pop("beta1"), options.pop("beta2")
    return options


def groups_of(optimizer: torch.optim.Optimizer) -> list[tuple[list[Tensor], dict[str, float]]]:
    return [(group["params"], settings_of(group)) for group in optimizer.param_groups]
