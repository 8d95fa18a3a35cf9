"""What the stock heads of transformers make of their labels."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import Tensor, nn

IGNORED = -100


class Head:
    """Of the outermost model of transformers within peft's, the compiler's or a user's module."""

    def __init__(self, model: nn.Module) -> None:
        stock = (each for each in model.modules() if isinstance(each, transformers.PreTrainedModel))
        inner: Any = next(stock, None)
        config = getattr(inner, "config", None)
        self.is_encoder_decoder: bool = getattr(config, "is_encoder_decoder", False)
        self.is_causal: bool = (
            inner is not None and inner.can_generate() and not self.is_encoder_decoder
        )
        self.ignored_pixel: int = getattr(config, "semantic_loss_ignore_index", 255)

    def targets_of(self, labels: Tensor, inputs: Any) -> Tensor:
        """The labels that the loss predicts, with `IGNORED` for those that it leaves out."""
        if self.is_causal and labels.dim() == 2:
            shifted: Tensor = inputs.get("shift_labels", labels[:, 1:])
            return shifted
        if labels.dim() == 3 and not labels.is_floating_point():
            return labels.long().masked_fill(labels == self.ignored_pixel, IGNORED)
        return labels

    @staticmethod
    def count_objects(inputs: Any) -> int | None:
        """The boxes or masks of a batch for detection. None for any other batch."""
        if not isinstance(inputs, Mapping):
            return None
        images = inputs.get("class_labels", inputs.get("labels"))
        if not isinstance(images, list | tuple) or not images:
            return None
        classes: list[Any] = [
            each.get("class_labels") if isinstance(each, Mapping) else each for each in images
        ]
        is_detection = "class_labels" in inputs or isinstance(images[0], Mapping)
        return (
            sum(map(len, classes)) if is_detection and all(map(torch.is_tensor, classes)) else None
        )
