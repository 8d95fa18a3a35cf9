"""Turns a head's output and its labels into what a stock metric takes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lockstep._integrations.trainer.heads import IGNORED, Head
from lockstep._metrics import library
from lockstep._metrics.metric import Metric
from lockstep._metrics.torchmetrics import is_torchmetric
from lockstep._support.errors import raise_locally


@dataclass
class Outputs:
    """Of one device batch."""

    predictions: Any
    labels: Any
    inputs: Any
    head: Head
    is_generated: bool
    tokenizer: Any

    def arguments_for(self, metric: Any) -> tuple[Any, ...] | None:
        """None if there is nothing to score. A `Metric` of the user's own gets them unchanged."""
        are_tensors = torch.is_tensor(self.predictions) and torch.is_tensor(self.labels)
        is_own = isinstance(metric, Metric) and not isinstance(metric, library.CoreMetric)
        if is_own or not are_tensors or isinstance(metric, library.Segmentation):
            return self.predictions, self.labels
        if not isinstance(metric, Metric):
            return self._for_torchmetrics(metric)
        predictions, targets = self._aligned()
        if isinstance(metric, library.BinaryRanking) and predictions.shape == (*targets.shape, 2):
            predictions = predictions[..., 1] - predictions[..., 0]
        return predictions, targets

    def suggest_metric(self) -> str:
        """The code for a metric that suits this head."""
        shape: tuple[int, ...] = getattr(self.predictions, "shape", ())
        if len(shape) == 4:
            return f"lockstep.Segmentation(num_classes={shape[1]})"
        if len(shape) < 2 or not torch.is_tensor(self.labels):
            return "a lockstep.Metric of your own"
        if self.labels.is_floating_point():
            return f"lockstep.Regression(num_outputs={shape[-1]})"
        if self.head.is_causal or self.head.is_encoder_decoder:
            return "lockstep.Perplexity()"
        return f"lockstep.Classification(num_classes={shape[-1]})"

    def _aligned(self) -> tuple[Tensor, Tensor]:
        """One prediction for each target, with any classes as the last dimension."""
        predictions, labels = self.predictions, self.labels
        if self.is_generated:
            # A decoder's first token is given to it, and no label.
            tokens = predictions[:, 1:] if self.head.is_encoder_decoder else predictions
            return nn.functional.pad(tokens, (0, labels.shape[1] - tokens.shape[1])), labels
        targets = self.head.targets_of(labels, self.inputs)
        if self.head.is_causal and labels.dim() == 2:
            # Prompt tuning puts tokens of its own before the input's.
            predictions = predictions[:, -labels.shape[1] :][:, : targets.shape[1]]
        elif predictions.dim() == 4 and labels.dim() == 3:
            size = labels.shape[1:]
            upsampled = nn.functional.interpolate(predictions, size, mode="bilinear")
            predictions = upsampled.movedim(1, -1)
        is_single = predictions.shape == (*targets.shape, 1)
        return predictions.squeeze(-1) if is_single else predictions, targets

    def _for_torchmetrics(self, metric: nn.Module) -> tuple[Any, ...] | None:
        # A collection or a wrapper takes what its first member takes.
        member = next(
            each for each in metric.modules() if not any(map(is_torchmetric, each.children()))
        )
        stock = (kind.__module__ for kind in type(member).__mro__)
        domain = next(name for name in stock if name.startswith("torchmetrics.")).split(".")[1:]
        if domain[0] == "text" and domain != ["text", "perplexity"]:
            return self._decoded()
        predictions, targets = self._aligned()
        has_classes = predictions.dim() > targets.dim()
        if has_classes or (targets.dim() > 1 and not predictions.is_floating_point()):
            is_scored = targets != IGNORED
            predictions, targets = predictions[is_scored], targets[is_scored]
        if len(targets) == 0:
            return None
        if domain[0] == "text":
            return predictions[None], targets[None]
        if domain[0] != "classification" or not predictions.is_floating_point():
            return predictions, targets
        # torchmetrics would guess for each batch whether it has logits or probabilities.
        scores = predictions.to(torch.promote_types(predictions.dtype, torch.float32))
        scores = scores.softmax(-1) if has_classes else scores.sigmoid()
        is_binary = has_classes and type(member).__name__.startswith("Binary")
        return scores[:, 1] if is_binary else scores, targets.long()

    def _decoded(self) -> tuple[list[str], list[str]]:
        if not self.is_generated or self.tokenizer is None:
            raise_locally(
                "Trainer",
                "expected generated tokens and a tokenizer for a metric of text. Use a "
                "Seq2SeqTrainer with predict_with_generate=True and a processing_class, or make "
                "the text in metric_inputs.",
            )

        def decode(tokens: Tensor) -> list[str]:
            rows = [[token for token in row if token != IGNORED] for row in tokens.tolist()]
            texts: list[str] = self.tokenizer.batch_decode(rows, skip_special_tokens=True)
            return texts

        return decode(self.predictions), decode(self.labels)
