"""The library's metrics. Each takes tensors on any device, NumPy arrays and lists."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import Any, TypeVar

from torch import Tensor

from lockstep import _core
from lockstep._metrics.metric import Metric, MetricState
from lockstep._support.arguments import Array
from lockstep._support.signatures import checked

Result = TypeVar("Result")


class CoreMetric(Metric[Result]):
    """A metric whose state and arithmetic are the core's."""

    def __init__(self, core: Any) -> None:
        self._core = core

    @property
    def state(self) -> MetricState:
        """What it has seen on this rank."""
        return MetricState(self._core.state())

    def finish(self, totals: _core.Totals) -> Result:
        """The result for the merged state."""
        result: Result = self._core.finish(totals)
        return result

    def _update(self, **arrays: Array) -> None:
        for name, array in arrays.items():
            if not isinstance(array, Tensor):
                arrays[name] = self.state.tensor(array, name)
        self._core.update(*arrays.values())


class Classification(CoreMetric[_core.ClassificationResult]):
    """Accuracy, precision, recall and F1, from three counts for each class.

    >>> scores = lockstep.Classification(num_classes=3)
    >>> scores.update(torch.tensor([0, 1, 1, 2]), torch.tensor([0, 1, 2, 2]))
    >>> result = scores.compute(world)
    >>> result.accuracy, result.per_class[2].recall, result.to_dict("test/")["test/accuracy"]
    (0.75, 0.5, 0.75)

    Args:
        ignore_index: Nothing is read where the label is this.
        top_k: Also counts how often the label is among this many best scores.
    """

    @checked
    def __init__(
        self, *, num_classes: int, ignore_index: int | None = -100, top_k: int | None = None
    ) -> None:
        super().__init__(_core.Classification(locals()))

    def update(self, predictions: Array, labels: Array) -> None:
        """Takes classes in the shape of `labels`, or scores with a last dimension of classes."""
        self._update(predictions=predictions, labels=labels)


class ConfusionMatrix(CoreMetric[_core.ConfusionMatrixResult]):
    """`counts[label][prediction]`, for at most 4,096 classes."""

    @checked
    def __init__(self, *, num_classes: int, ignore_index: int | None = -100) -> None:
        super().__init__(_core.ConfusionMatrix(locals()))

    def update(self, predictions: Array, labels: Array) -> None:
        """As `Classification.update`."""
        self._update(predictions=predictions, labels=labels)


class Calibration(CoreMetric[_core.CalibrationResult]):
    """How far the probability of the predicted class is from the chance that it is right.

    Args:
        num_bins: Of equal width, as in scikit-learn's `calibration_curve`.
        probabilities: Whether the scores are probabilities. Otherwise they are logits.
    """

    @checked
    def __init__(
        self, *, num_bins: int = 15, probabilities: bool = False, ignore_index: int | None = -100
    ) -> None:
        super().__init__(_core.Calibration(locals()))

    def update(self, scores: Array, labels: Array) -> None:
        """`scores` has the shape of `labels`, and the classes as one more, last dimension."""
        self._update(scores=scores, labels=labels)


class Segmentation(CoreMetric[_core.SegmentationResult]):
    """Intersection over union, pooled over all pixels, as Hugging Face's `mean_iou`.

    >>> scores = lockstep.Segmentation(num_classes=2)
    >>> scores.update(torch.tensor([[[0, 1, 1]]]), torch.tensor([[[0, 0, 1]]]))
    >>> scores.compute(world).mean_iou
    0.5

    Args:
        reduce_labels: For labels in which 0 is the background, as in ADE20K: ignores 0, and lowers
            the other labels by one.
        align_corners: As in `interpolate`, for logits at another resolution than the labels.
        label_map: Replaces labels before anything else: `{255: 1}` for masks of 0 and 255.
    """

    @checked
    def __init__(
        self,
        *,
        num_classes: int,
        ignore_index: int | None = 255,
        reduce_labels: bool = False,
        align_corners: bool = False,
        label_map: Mapping[int, int] | None = None,
    ) -> None:
        super().__init__(_core.Segmentation(locals()))

    def update(self, predictions: Array, labels: Array) -> None:
        """Takes classes in the shape of `labels`, or logits `[images, classes, ...]`.

        2-D logits may have any resolution. They count as if they had been interpolated bilinearly,
        without the memory that this would take. For two classes, one logit a pixel will do.
        """
        self._update(predictions=predictions, labels=labels)


class Perplexity(CoreMetric[_core.PerplexityResult]):
    """Token loss and perplexity, in which every token weighs the same, whatever its batch."""

    @checked
    def __init__(self, *, ignore_index: int | None = -100) -> None:
        super().__init__(_core.Perplexity(locals()))

    def update(self, logits: Array, labels: Array) -> None:
        """Nothing is shifted: for a causal model, pass `logits[:, :-1]` and `labels[:, 1:]`."""
        self._update(logits=logits, labels=labels)


class BinaryRanking(CoreMetric[_core.BinaryRankingResult]):
    """scikit-learn's `roc_auc_score` and `average_precision_score`. It keeps 9 bytes a sample."""

    @checked
    def __init__(self, *, ignore_index: int | None = -100) -> None:
        super().__init__(_core.BinaryRanking(locals()))

    def update(self, scores: Array, labels: Array) -> None:
        """`labels` are 0 or 1. `scores` have their shape, and rise with the belief in a 1."""
        self._update(scores=scores, labels=labels)


class ClassRanking(CoreMetric[_core.ClassRankingResult]):
    """AUROC and average precision of each class against the rest, with curves and best thresholds.

    >>> scores = lockstep.ClassRanking(num_classes=3)
    >>> scores.update(torch.tensor([[2.0, 0, 0], [0, 2, 0], [0, 3, 1]]), torch.tensor([0, 1, 2]))
    >>> [each.auroc for each in scores.compute(world).per_class]
    [1.0, 0.5, 1.0]

    Args:
        multi_label: Whether a sample may have several classes. Its logits then go through a
            sigmoid each, and not through a softmax.
        probabilities: Whether the scores are probabilities. Otherwise they are logits.
        num_thresholds: Rounds each probability down to one of this many, evenly spaced from 0 to 1.
            The state is then two counts a class for each, however many samples come.
        max_bytes: Without `num_thresholds`, the state is 9 bytes a class for each sample. An update
            that takes a rank's beyond this is refused.
    """

    @checked
    def __init__(
        self,
        *,
        num_classes: int,
        multi_label: bool = False,
        probabilities: bool = False,
        num_thresholds: int | None = None,
        max_bytes: int = 1 << 30,
        ignore_index: int | None = -100,
    ) -> None:
        super().__init__(_core.ClassRanking(locals()))

    def update(self, scores: Array, labels: Array) -> None:
        """`scores` have the classes last. `labels` are classes, or with `multi_label` 0 or 1."""
        self._update(scores=scores, labels=labels)


class MultiLabel(CoreMetric[_core.MultiLabelResult]):
    """Precision, recall and F1 where a sample has any number of classes.

    >>> scores = lockstep.MultiLabel(num_classes=2)
    >>> scores.update(torch.tensor([[2.0, -1], [3, 4]]), torch.tensor([[1, 0], [0, 1]]))
    >>> result = scores.compute(world)
    >>> result.subset_accuracy, result.hamming_loss, result.micro.f1
    (0.5, 0.25, 0.8)

    Args:
        threshold: A class is predicted where its probability is at or above this.
        probabilities: Whether the scores are probabilities. Otherwise they are logits.
        ignore_index: A label with this value counts for nothing. The sample's others still do.
    """

    @checked
    def __init__(
        self,
        *,
        num_classes: int,
        threshold: float = 0.5,
        probabilities: bool = False,
        ignore_index: int | None = -100,
    ) -> None:
        super().__init__(_core.MultiLabel(locals()))

    def update(self, predictions: Array, labels: Array) -> None:
        """Both have the classes last. Labels are 0 or 1, and so are predictions but for scores."""
        self._update(predictions=predictions, labels=labels)


class Regression(CoreMetric[_core.RegressionResult]):
    """Mean absolute and squared errors, the largest error, and R², for each output.

    >>> scores = lockstep.Regression()
    >>> scores.update([1.0, 2.0, 4.0], [1.0, 2.0, 3.0])
    >>> scores.compute(world).r2
    0.5
    """

    @checked
    def __init__(self, *, num_outputs: int = 1) -> None:
        super().__init__(_core.Regression(locals()))

    def update(self, predictions: Array, targets: Array) -> None:
        """Both have one shape: `[..., num_outputs]`, or `[n]` for one output."""
        self._update(predictions=predictions, targets=targets)


class Summary(CoreMetric[_core.SummaryResult]):
    """The weighted mean, sum, minimum and maximum of losses, errors or any other values.

    >>> loss = lockstep.Summary()
    >>> loss.update(torch.tensor(2.0), weight=3)
    >>> loss.update(6.0)
    >>> loss.compute(world).mean
    3.0
    """

    def __init__(self) -> None:
        super().__init__(_core.Summary())

    def update(self, values: Array, weight: Array = 1) -> None:
        """Takes one weight for all values, or one for each. A value of weight 0 is left out."""
        if isinstance(weight, numbers.Real):
            self._core.update_alike(self.state.tensor(values, "values"), float(weight))
        else:
            self._update(values=values, weight=weight)


class TagScheme(StrEnum):
    """How tags mark where entities begin and end."""

    iob1 = "iob1"
    iob2 = "iob2"
    ioe1 = "ioe1"
    ioe2 = "ioe2"
    iobes = "iobes"
    bilou = "bilou"


class Tagging(CoreMetric[_core.TaggingResult]):
    """Precision, recall and F1 of whole entities, as seqeval's.

    >>> scores = lockstep.Tagging(tags=["O", "B-PER", "I-PER"])
    >>> scores.update([["B-PER", "I-PER", "O"]], [["B-PER", "I-PER", "B-PER"]])
    >>> scores.compute(world).per_type["PER"].recall
    0.5

    Args:
        tags: The name of each class: "O", or one of B, I, E, S, L and U with a type: "B-PER".
        strict: Counts only entities that are well formed in this `TagScheme`.
        ignore_index: Positions with this label are cut out of the sentence.
    """

    @checked
    def __init__(
        self, *, tags: Sequence[str], strict: str | None = None, ignore_index: int | None = -100
    ) -> None:
        super().__init__(_core.Tagging(locals()))

    def update(self, predictions: Array, labels: Array) -> None:
        """Takes one sentence or several: as indices of `tags`, logits, or lists of tags' names."""
        predicted, true = _sentences_of_names(predictions), _sentences_of_names(labels)
        if predicted is None or true is None:
            self._update(predictions=predictions, labels=labels)
            return
        if len(predicted) != len(true):
            self.state.refuse(
                f"expected predictions for {len(true)} sentences, got {len(predicted)}. "
                "Pass one list for each."
            )
        for sentences in zip(predicted, true, strict=True):
            self._core.update_by_names(*sentences)


def _sentences_of_names(tags: object) -> list[Sequence[str]] | None:
    def is_sentence(items: object) -> bool:
        return isinstance(items, list | tuple) and all(isinstance(tag, str) for tag in items)

    if not isinstance(tags, list | tuple):
        return None
    if is_sentence(tags):
        return [tags]
    return list(tags) if all(map(is_sentence, tags)) else None
