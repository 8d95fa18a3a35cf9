"""A trainer's `metrics`, and the names of their results in its log."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lockstep._comm.group import Group
from lockstep._core import Report
from lockstep._metrics import torchmetrics
from lockstep._metrics.metric import Metric, compute_all
from lockstep._support.errors import raise_locally, type_name


class Scores:
    def __init__(
        self, metrics: Any, inputs: Callable[[Any, Any], tuple[Any, ...]] | None, per_class: bool
    ) -> None:
        self.inputs = inputs
        self._per_class = per_class
        self._has_names = isinstance(metrics, Mapping)
        listed = metrics if isinstance(metrics, Sequence) else [metrics]
        self._named: list[tuple[str, Any]] = (
            list(metrics.items())
            if isinstance(metrics, Mapping)
            else [(type(metric).__name__.lower(), metric) for metric in listed]
        )
        self.metrics = [metric for _, metric in self._named]
        for metric in self.metrics:
            if not isinstance(metric, Metric) and not torchmetrics.is_torchmetric(metric):
                cause = f"expected Lockstep's metrics or torchmetrics', got {type_name(metric)}."
                raise_locally("Trainer", f"{cause} Pass a function as compute_metrics.")

    def reset(self, device: torch.device) -> None:
        for metric in self.metrics:
            (metric if isinstance(metric, Metric) else metric.to(device)).reset()

    def compute(self, group: Group, taken: Mapping[str, float]) -> dict[str, float]:
        """Collective. A score whose name is `taken`, as `Perplexity`'s loss, gets its metric's."""
        scores: dict[str, float] = {}
        for (name, _), result in zip(self._named, compute_all(group, self.metrics), strict=True):
            for given, number in self._numbers_of(name, result).items():
                key = f"{name}_{given}" if given in taken else given
                if key in scores and repr(scores[key]) != repr(number):
                    cause = f"expected different names, got two of '{key}'."
                    raise_locally("Trainer", f"{cause} Pass the metrics as a dict.")
                scores[key] = number
        return scores

    def _numbers_of(self, name: str, result: Any) -> dict[str, float]:
        prefix = f"{name}_" if self._has_names else ""
        if isinstance(result, Report):
            return result.to_dict(prefix, breakdown=self._per_class)
        if not isinstance(result, Mapping):
            return _flatten(name, result)
        parts = (_flatten(f"{prefix}{key}", value) for key, value in result.items())
        return {key: number for part in parts for key, number in part.items()}


def _flatten(name: str, value: Any) -> dict[str, float]:
    """A tensor with a score for each class becomes "NAME/0", "NAME/1" and so on."""
    if isinstance(value, numbers.Real) or (isinstance(value, Tensor) and value.numel() == 1):
        return {name: float(value)}
    if not isinstance(value, Tensor | list | tuple):
        raise_locally(
            "Trainer",
            f"expected a Report, a dict, a tensor or a number from the metric {name}, got "
            f"{type_name(value)}. Return one of those from its finish.",
        )
    items = value.tolist() if isinstance(value, Tensor) else value
    parts = (_flatten(f"{name}/{index}", item) for index, item in enumerate(items))
    return {key: number for part in parts for key, number in part.items()}
