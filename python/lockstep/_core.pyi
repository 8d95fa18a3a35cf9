# The C++ core, as python/src binds it. Only the results, `Mask` and `Totals` are public.
# ruff: noqa: ANN401

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Final, Generic, NoReturn, Self, TypeAlias, TypeVar

import torch
from torch import Tensor, nn
from torch._C._distributed_c10d import Backend, Store

from lockstep._state import StateDict

_Result = TypeVar("_Result")
_Model: TypeAlias = nn.Module | list[Tensor]
_Path: TypeAlias = str | os.PathLike[str]
_Groups: TypeAlias = list[tuple[list[Tensor], dict[str, float]]]
_Position: TypeAlias = tuple[int, int, int, StateDict]
Nested: TypeAlias = Any
LayerDescription: TypeAlias = tuple[str, int, Callable[[], list[Tensor | None] | None]]
ParameterState: TypeAlias = tuple[Tensor, int | None, dict[str, Tensor]]

WRAPPERS: Final[list[str]]

class Report:
    """A metric's result as named numbers, with an optional breakdown. It prints as a table.

    A score without data is NaN, which prints as "undefined" and is null in JSON.
    """

    def __init__(self) -> None: ...
    def add(self, name: str, number: float | Tensor) -> Self: ...
    def set_rows(self, heading: str, labels: Sequence[str]) -> Self:
        """Starts the breakdown, with a row for each label. `heading` says what they are."""
    def add_column(self, name: str, numbers: Sequence[float]) -> Self: ...
    def to_dict(self, prefix: str = "", *, breakdown: bool = False) -> dict[str, int | float]:
        """The numbers for a logger, with `breakdown` also each row's, as "COLUMN/LABEL"."""
    def table(self) -> str: ...
    def json(self) -> str: ...
    def keys(self) -> list[str]: ...
    def __iter__(self) -> Iterator[str]: ...
    def __getitem__(self, name: str, /) -> float: ...

class F1Scores:
    """0/0 is 0 for a class that occurs, and NaN for one that does not."""

    precision: Final[float]
    recall: Final[float]
    f1: Final[float]

class ClassScores(F1Scores):
    """`support` is how often the class occurs in the truth."""

    support: Final[int]
    predicted: Final[int]
    correct: Final[int]

class BestThreshold(F1Scores):
    """The threshold with the highest F1, where a score at or above it is a prediction."""

    threshold: Final[float]

class PrecisionRecallCurve:
    """A point for each score that a positive sample has, the highest first."""

    thresholds: Final[Tensor]
    precision: Final[Tensor]
    recall: Final[Tensor]

class RankingScores:
    """Of one class. `auroc` is NaN unless both labels occur."""

    positives: Final[int]
    negatives: Final[int]
    auroc: Final[float]
    average_precision: Final[float]
    best: Final[BestThreshold]
    curve: Final[PrecisionRecallCurve]

class RegressionScores:
    """The mean absolute error, the mean squared error, its root, the largest error, and R²."""

    mae: Final[float]
    mse: Final[float]
    rmse: Final[float]
    max_error: Final[float]
    r2: Final[float]

class CalibrationBin:
    """The samples whose confidence fell in one bin."""

    samples: Final[int]
    confidence: Final[float]
    accuracy: Final[float]

class SegmentationScores:
    """Of one class; NaN where it does not occur."""

    iou: Final[float]
    dice: Final[float]
    accuracy: Final[float]
    pixels: Final[int]

class DetectionScores:
    """COCO's numbers. NaN stands for the -1 of pycocotools.

    `stats` has its 12 for boxes and masks, and `keypoint_stats` its 10 for keypoints, in its order.
    """

    ap: Final[float]
    ap50: Final[float]
    ap75: Final[float]
    ap_small: Final[float]
    ap_medium: Final[float]
    ap_large: Final[float]
    ar_small: Final[float]
    ar_medium: Final[float]
    ar_large: Final[float]
    ar50: Final[float]
    ar75: Final[float]
    ar: Final[list[float]]
    stats: Final[list[float]]
    keypoint_stats: Final[list[float]]

class DetectionCurves:
    """One category's precision-recall curves, and its best threshold at an IoU of 0.5.

    For 10 IoU thresholds and 101 recalls, `precision` is the best at that recall or beyond, and
    `scores` has the score at which the recall is reached.
    """

    precision: Final[Tensor]
    scores: Final[Tensor]
    best: Final[BestThreshold]

class Mask:
    """The pixels of one object, run-length encoded, as pycocotools has them."""

    height: Final[int]
    width: Final[int]
    area: Final[int]
    box: Final[list[float]]
    @staticmethod
    def from_rle(counts: str | bytes | Sequence[int], height: int, width: int) -> Mask:
        """From the "counts" of COCO's RLE."""
    @staticmethod
    def from_polygons(polygons: Sequence[Sequence[float]], height: int, width: int) -> Mask:
        """The union of polygons, each given as x, y, x, y, ... in pixels."""

class ClassificationResult(Report):
    """`top_k_accuracy` is NaN unless `top_k` was set."""

    samples: Final[int]
    accuracy: Final[float]
    top_k_accuracy: Final[float]
    micro: Final[F1Scores]
    macro: Final[F1Scores]
    weighted: Final[F1Scores]
    per_class: Final[list[ClassScores]]

class ConfusionMatrixResult(Report):
    """`counts[label][prediction]` is int64, on the CPU."""

    samples: Final[int]
    counts: Final[Tensor]

class CalibrationResult(Report):
    """The gap between the bins' confidence and accuracy: its mean over samples, and its largest."""

    samples: Final[int]
    expected_error: Final[float]
    maximum_error: Final[float]
    per_bin: Final[list[CalibrationBin]]

class SegmentationResult(Report):
    """The means are over the classes for which a score is defined."""

    pixels: Final[int]
    mean_iou: Final[float]
    mean_dice: Final[float]
    mean_accuracy: Final[float]
    overall_accuracy: Final[float]
    per_class: Final[list[SegmentationScores]]

class DetectionResult(Report, DetectionScores):
    """The scores are means over the categories that have objects."""

    images: Final[int]
    per_class: Final[dict[int, DetectionScores]]
    curves: Final[dict[int, DetectionCurves]]

class TaggingResult(Report):
    """`accuracy` is of tokens, and the others of entities."""

    tokens: Final[int]
    accuracy: Final[float]
    micro: Final[ClassScores]
    macro: Final[F1Scores]
    weighted: Final[F1Scores]
    per_type: Final[dict[str, ClassScores]]

class PerplexityResult(Report):
    """`loss` is the mean cross-entropy of a token, in nats."""

    tokens: Final[int]
    loss: Final[float]
    perplexity: Final[float]

class BinaryRankingResult(Report):
    """`auroc` is NaN unless both labels occur."""

    positives: Final[int]
    negatives: Final[int]
    auroc: Final[float]
    average_precision: Final[float]
    best: Final[BestThreshold]
    curve: Final[PrecisionRecallCurve]

class ClassRankingResult(Report):
    """The means are over the classes for which a score is defined. Thresholds are probabilities."""

    macro_auroc: Final[float]
    macro_average_precision: Final[float]
    weighted_auroc: Final[float]
    weighted_average_precision: Final[float]
    per_class: Final[list[RankingScores]]

class MultiLabelResult(Report):
    """`per_sample` is the mean of each sample's scores, over those that have or predict a class."""

    samples: Final[int]
    subset_accuracy: Final[float]
    hamming_loss: Final[float]
    micro: Final[F1Scores]
    macro: Final[F1Scores]
    weighted: Final[F1Scores]
    per_sample: Final[F1Scores]
    per_class: Final[list[ClassScores]]

class RegressionResult(Report, RegressionScores):
    """The scores are means over the outputs, but for `max_error`, which is the largest."""

    samples: Final[int]
    per_output: Final[list[RegressionScores]]

class SummaryResult(Report):
    """`sum` and `mean` are weighted."""

    mean: Final[float]
    sum: Final[float]
    min: Final[float]
    max: Final[float]
    weight: Final[float]

class Totals:
    """A metric's merged state, as CPU tensors by their names."""

    def __getitem__(self, name: str, /) -> Tensor: ...

def detach() -> None: ...
def announce_uncaught(
    message: str, is_ours: bool, is_early_exit: bool, show: Callable[[], None], /
) -> None: ...
def caller() -> tuple[str, int]: ...
def process_rank() -> int: ...
def announces_others() -> bool: ...
def stop_only_for(parent: int, /) -> None: ...
def is_vouched(size: int, /) -> bool: ...

class Pending:
    def is_ready(self) -> bool: ...
    def get(self) -> Any: ...

# Its other collectives are called by name.
class Group:
    def rank(self) -> int: ...
    def size(self) -> int: ...
    def device(self) -> torch.device: ...
    def node(self) -> Group: ...
    def all_reduce(self, tensor: Tensor, op: str, label: str, /) -> None: ...
    def widest_type(self, operation: str, dtype: torch.dtype, label: str, /) -> torch.dtype: ...
    def refuse(self, operation: str, problem: str, label: str, /) -> None: ...

class World:
    def __init__(
        self,
        given: tuple[Store, int, int] | None,
        timeout: float | None,
        threads: int | None,
        share_gpus: bool,
        gpu: int | None,
        label: str,
        /,
    ) -> None: ...
    def group(self) -> Group: ...
    def nodes(self) -> tuple[int, int]: ...
    def seed_per_rank(self, seed: int, /) -> None: ...
    def profile(
        self, label: str, /
    ) -> tuple[list[list[float]], tuple[int, float, float, int | None, Any, str, str]]: ...
    def share(self) -> World: ...
    def close(self) -> None: ...

def adapt_to_c10d(job: World, current_gpu: int, /) -> None: ...
def make_backend(
    job: World, name: str, ranks: list[int], timeout: float, has_jobs_timeout: bool, label: str, /
) -> Backend: ...
def is_open(backend: Backend, /) -> bool: ...
def job_of(backend: Backend, /) -> World | None: ...
def close_backend(backend: Backend, finishes: bool, /) -> None: ...

class LongWait:
    def __init__(self, group: Group, limit: float, /) -> None: ...
    def close(self) -> None: ...

class StopSignal:
    def __init__(self, group: Group, /) -> None: ...
    def requested(self, label: str, /) -> bool: ...
    def close(self) -> None: ...

class DataParallel:
    def __init__(
        self,
        model: _Model,
        group: Group,
        bucket_bytes: int,
        bfloat16_transfer: bool,
        loss_scaling: tuple[float, int] | None,
        check_replicas: bool,
        buffers: str,
        report_loss: bool,
        label: str,
        /,
    ) -> None: ...
    def run_pass(
        self,
        loss: Tensor | None,
        weight: float | None,
        weight_tensor: Tensor | None,
        is_summed: bool,
        is_last: bool,
        problem: str,
        label: str,
        /,
    ) -> tuple[float, bool, Tensor | None]: ...
    def clip_grad_norm(self, max_norm: float, label: str, /) -> Tensor: ...
    def loss_scale(self) -> float: ...
    def verify_replicas(self, buffer_group: Group, label: str, /) -> None: ...
    def unused_parameters(self) -> list[tuple[str, list[int]]]: ...
    def find_plain_gradient(self) -> tuple[int, str]: ...
    def refuse_plain_backward(self) -> None: ...
    def resolve_drift(self, label: str, /) -> None: ...

class TermValues:
    def stop(self) -> None: ...

class LossPart:
    terms: Final[int]
    is_unread: Final[bool]

class LossReader:
    problem: Final[str]
    def __init__(self, model: nn.Module, /) -> None: ...
    def read(
        self, loss: Tensor, count: Tensor, known_counts: list[int], values: TermValues | None, /
    ) -> LossPart: ...
    @staticmethod
    def take_whole(loss: Tensor, count: Tensor, /) -> LossPart: ...

class LossTally:
    def add(self, part: LossPart, /) -> None: ...
    def compute(self, group: Group, device: torch.device, label: str, /) -> tuple[Tensor, bool]: ...

class SplitStep:
    needs_counts: Final[bool]
    is_constant: Final[bool]
    def __init__(self, group: Group, first: LossPart, label: str, /) -> None: ...
    def count(self, later: LossPart, /) -> None: ...
    def plan(self, uncounted: Tensor | None, /) -> None: ...
    def scale(self, part: LossPart, /) -> Tensor: ...
    def finish(self, gradients: list[Tensor], /) -> tuple[Tensor, bool]: ...

def share_replica(model: nn.Module, group: Group, label: str, /) -> None: ...
def while_loading(load: Callable[[Any], object], rows: object, /) -> object: ...
def is_filler() -> bool: ...

class FillerMark:
    def set(self, is_filler: bool, /) -> None: ...
    def close(self) -> None: ...

class Shares:
    def __init__(
        self, group: Group, batch_size: int, shares: list[float], label: str, /
    ) -> None: ...
    def own_part(self, loop: int, batch: int, rows: int, /) -> tuple[int, int, bool]: ...
    def balance(self, label: str, /) -> None: ...
    def rows_per_rank(self) -> list[int]: ...

class Epoch:
    def share(self, index: int, /) -> tuple[Tensor, bool, bool]: ...
    def size(self) -> int: ...
    def at(self, index: int, /) -> Tensor: ...

class Sampler:
    def __init__(
        self,
        num_samples: int,
        group: Group,
        global_batch_size: int,
        shuffle: bool,
        seed: int,
        drop_last: bool,
        min_rows_per_rank: int,
        weights: Tensor | None,
        lengths: Tensor | None,
        shares: list[float],
        max_rows_per_rank: list[int],
        fillers: bool,
        label: str,
        /,
    ) -> None: ...
    def num_batches(self) -> int: ...
    def balance(self, label: str, /) -> None: ...
    def rows_per_rank(self) -> list[int]: ...
    def epoch(self, number: int, first_batch: int, /) -> Epoch: ...

class Optimizer:
    @staticmethod
    def sharded(
        parallel: DataParallel,
        algorithm: str,
        groups: _Groups,
        defaults: dict[str, float],
        whole_gradients: bool,
        label: str,
        /,
    ) -> Optimizer: ...
    @staticmethod
    def foreign(algorithm: str, /) -> Optimizer: ...
    def forget(self, parameter: Tensor, /) -> None: ...
    def quantities(self) -> list[str]: ...
    def assign(self, groups: _Groups, states: list[ParameterState], /) -> None: ...
    def contents(self) -> tuple[_Groups, list[ParameterState]]: ...
    def step(self) -> None: ...

class Checkpoints:
    def __init__(
        self,
        folder: _Path,
        model: _Model,
        group: Group,
        optimizers: list[Optimizer],
        schedulers: int,
        loss_scales: list[DataParallel],
        sampler: Sampler | None,
        keep: int,
        keep_best: tuple[str, bool] | None,
        objects: dict[str, tuple[Callable[[], StateDict], Callable[[StateDict], None]]],
        trainable_only: bool,
        label: str,
        /,
    ) -> None: ...
    def save(
        self, position: _Position, steps: list[int], in_background: bool, label: str, /
    ) -> Path | None: ...
    def resume(self, best: bool, label: str, /) -> tuple[_Position, list[int]] | None: ...
    def wait(self) -> Path | None: ...
    def close(self) -> None: ...

def load_weights(
    path: _Path,
    model: _Model,
    group: Group,
    ignore: list[str],
    rename: dict[str, str],
    adapter: str,
    label: str,
    /,
) -> None: ...
def save_weights(
    path: _Path,
    model: _Model,
    group: Group,
    prefix: str,
    config: _Path | None,
    adapter_only: bool,
    lora_alpha: float | None,
    adapter: str,
    label: str,
    /,
) -> None: ...

class NormLayer:
    def normalize(
        self,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        momentum: float,
        eps: float,
        /,
    ) -> Tensor: ...

def synchronize_batch_norm(
    layers: list[LayerDescription], group: Group, label: str, /
) -> list[NormLayer]: ...
def average_running_statistics(
    layers: list[LayerDescription], group: Group, label: str, /
) -> None: ...
def gather(
    group: Group,
    value: object,
    concatenates: bool,
    ids: Tensor | None,
    root: int | None,
    to_host: bool,
    pad_value: complex | None,
    max_bytes: int,
    keep_first: bool,
    label: str,
    /,
) -> Nested: ...

class MetricState:
    def __init__(self, name: str, settings: str, /) -> None: ...
    def declare(
        self, name: str, rule: str, dtype: torch.dtype, shape: Sequence[int], /
    ) -> None: ...
    def add(self, name: str, value: Tensor | float, /) -> None: ...
    def accumulator(self, name: str, device: torch.device, /) -> Tensor: ...
    def flag(self, bad: Tensor, values: Tensor, expected: str, remedy: str, /) -> None: ...
    def refuse(self, problem: str, /) -> NoReturn: ...
    def merge(self, other: MetricState, /) -> None: ...
    def reset(self) -> None: ...
    def save(self, group: Group, /) -> StateDict: ...
    def load(self, state: StateDict, group: Group, /) -> None: ...
    def local_totals(self) -> Totals: ...

def group_totals(group: Group, states: list[MetricState], label: str, /) -> list[Totals]: ...

# What the classes below have in common, beside an `update` each.
class Metric(Generic[_Result]):
    def state(self) -> MetricState: ...
    def finish(self, totals: Totals, /) -> _Result: ...

class Classification(Metric[ClassificationResult]):
    def __init__(
        self, num_classes: int, ignore_index: int | None, top_k: int | None, /
    ) -> None: ...

class ConfusionMatrix(Metric[ConfusionMatrixResult]):
    def __init__(self, num_classes: int, ignore_index: int | None, /) -> None: ...

class Calibration(Metric[CalibrationResult]):
    def __init__(self, num_bins: int, probabilities: bool, ignore_index: int | None, /) -> None: ...

class Segmentation(Metric[SegmentationResult]):
    def __init__(
        self,
        num_classes: int,
        ignore_index: int | None,
        reduce_labels: bool,
        align_corners: bool,
        label_map: dict[int, int],
        /,
    ) -> None: ...

class Perplexity(Metric[PerplexityResult]):
    def __init__(self, ignore_index: int | None, /) -> None: ...

class BinaryRanking(Metric[BinaryRankingResult]):
    def __init__(self, ignore_index: int | None, /) -> None: ...

class ClassRanking(Metric[ClassRankingResult]):
    def __init__(
        self,
        num_classes: int,
        multi_label: bool,
        probabilities: bool,
        num_thresholds: int | None,
        max_bytes: int,
        ignore_index: int | None,
        /,
    ) -> None: ...

class MultiLabel(Metric[MultiLabelResult]):
    def __init__(
        self, num_classes: int, threshold: float, probabilities: bool, ignore_index: int | None, /
    ) -> None: ...

class Regression(Metric[RegressionResult]):
    def __init__(self, num_outputs: int, /) -> None: ...

class Summary(Metric[SummaryResult]):
    def __init__(self) -> None: ...

class Tagging(Metric[TaggingResult]):
    def __init__(
        self, tags: list[str], strict: str | None, ignore_index: int | None, /
    ) -> None: ...

class Detection(Metric[DetectionResult]):
    def __init__(
        self,
        box_format: str,
        max_detections: Sequence[int],
        categories: dict[int, str],
        iou_type: str,
        max_poses: int,
        sigmas: Sequence[float] | None,
        /,
    ) -> None: ...

class TopSamples:
    def __init__(self, k: int, smallest: bool, /) -> None: ...
    def update(self, ids: Tensor, scores: Tensor, /) -> None: ...
    def compute(self, group: Group, label: str, /) -> tuple[list[int], list[float]]: ...
    def save(self, group: Group, /) -> StateDict: ...
    def load(self, state: StateDict, group: Group, /) -> None: ...

def evaluate(
    model: nn.Module | None,
    num_samples: int,
    group: Group,
    max_rows: int,
    balance: bool,
    check_replicas: bool,
    on_progress: Callable[[int], None],
    forward: Callable[[Tensor], None],
    consume: Callable[[Tensor], None],
    label: str,
    /,
) -> tuple[int, int]: ...
def mc_dropout(
    model: nn.Module | None,
    num_samples: int,
    group: Group,
    draws: int,
    max_rows: int,
    seed: int,
    probabilities: bool,
    check_replicas: bool,
    on_progress: Callable[[int], None],
    forward: Callable[[Tensor], Tensor],
    consume: Callable[[Tensor, list[Tensor]], None],
    label: str,
    /,
) -> tuple[int, int]: ...

class Collector:
    def __init__(
        self,
        num_samples: int,
        group: Group,
        max_bytes: int,
        root: int | None,
        path: _Path | None,
        label: str,
        /,
    ) -> None: ...
    def append(self, rows: Tensor, values: Tensor, /) -> None: ...
    def append_ragged(self, rows: Tensor, values: list[Tensor], /) -> None: ...
    def finish(self, label: str, /) -> tuple[Tensor | None, list[Tensor]]: ...
