"""The multi-GPU layer for PyTorch.

N ranks give the answer that one process would give, in bounded memory, or every rank stops with a
message that names the cause. Start a program with `lockstep run -n 2 python train.py`, or torchrun.

>>> data = torch.utils.data.TensorDataset(torch.randn(10, 4), torch.randint(3, (10,)))
>>> loader = torch.utils.data.DataLoader(data, batch_size=4, shuffle=True)
>>> model = torch.nn.Linear(4, 3)
>>> optimizer = torch.optim.AdamW(model.parameters())
>>> parallel, loader = lockstep.prepare(model, loader)
>>> for x, y in loader:
...     optimizer.zero_grad()
...     _ = parallel.backward(torch.nn.functional.cross_entropy(model(x), y))
...     optimizer.step()
"""

from lockstep import _built_for
from lockstep._support import compatibility as _compatibility  # noqa: F401

# isort: split
from lockstep import differentiable
from lockstep._checkpoints.checkpoints import Checkpoints, KeepBest, Progress
from lockstep._checkpoints.weights import load_weights, save_weights
from lockstep._comm import default_device as _default_device  # noqa: F401
from lockstep._comm.gather import gather_by_id, gather_by_rank, gather_concatenated
from lockstep._comm.group import Group, Pending, Reduce
from lockstep._comm.profile import Bottleneck, Profile, RankProfile
from lockstep._comm.world import LongWait, StopSignal, World, rank_zero_first
from lockstep._core import (
    BestThreshold,
    BinaryRankingResult,
    CalibrationBin,
    CalibrationResult,
    ClassificationResult,
    ClassRankingResult,
    ClassScores,
    ConfusionMatrixResult,
    DetectionCurves,
    DetectionResult,
    DetectionScores,
    F1Scores,
    Mask,
    MultiLabelResult,
    PerplexityResult,
    PrecisionRecallCurve,
    RankingScores,
    RegressionResult,
    RegressionScores,
    Report,
    SegmentationResult,
    SegmentationScores,
    SummaryResult,
    TaggingResult,
    Totals,
)
from lockstep._integrations import torchmetrics as _torchmetrics_integration  # noqa: F401
from lockstep._integrations.notebooks.launch import launch
from lockstep._metrics.detection import BoxFormat, Detection, IouType
from lockstep._metrics.evaluation import LoopResult, Uncertainty, evaluate, mc_dropout
from lockstep._metrics.library import (
    BinaryRanking,
    Calibration,
    Classification,
    ClassRanking,
    ConfusionMatrix,
    MultiLabel,
    Perplexity,
    Regression,
    Segmentation,
    Summary,
    Tagging,
    TagScheme,
)
from lockstep._metrics.metric import Merge, Metric, MetricState, compute_all
from lockstep._metrics.predictions import Collected, Collector, RankedSamples, TopSamples
from lockstep._support.errors import CommunicationError, Error, MismatchError
from lockstep._support.runtime import Warning
from lockstep._training.batch_norm import (
    average_running_statistics,
    desynchronize_batch_norm,
    synchronize_batch_norm,
)
from lockstep._training.data_parallel import (
    Buffers,
    DataParallel,
    LossScaling,
    StepResult,
    UnusedParameter,
)
from lockstep._training.fillers import is_filler
from lockstep._training.loading.data_loader import DataLoader, LoadedEpoch
from lockstep._training.loading.prepared_loader import PreparedLoader
from lockstep._training.loading.sampler import Epoch, Sampler
from lockstep._training.offloading.offload import offload
from lockstep._training.prepare import prepare
from lockstep._training.sharded_optimizer import ShardedOptimizer

__version__ = _built_for.VERSION
__all__ = [
    "BestThreshold",
    "BinaryRanking",
    "BinaryRankingResult",
    "Bottleneck",
    "BoxFormat",
    "Buffers",
    "Calibration",
    "CalibrationBin",
    "CalibrationResult",
    "Checkpoints",
    "ClassRanking",
    "ClassRankingResult",
    "ClassScores",
    "Classification",
    "ClassificationResult",
    "Collected",
    "Collector",
    "CommunicationError",
    "ConfusionMatrix",
    "ConfusionMatrixResult",
    "DataLoader",
    "DataParallel",
    "Detection",
    "DetectionCurves",
    "DetectionResult",
    "DetectionScores",
    "Epoch",
    "Error",
    "F1Scores",
    "Group",
    "IouType",
    "KeepBest",
    "LoadedEpoch",
    "LongWait",
    "LoopResult",
    "LossScaling",
    "Mask",
    "Merge",
    "Metric",
    "MetricState",
    "MismatchError",
    "MultiLabel",
    "MultiLabelResult",
    "Pending",
    "Perplexity",
    "PerplexityResult",
    "PrecisionRecallCurve",
    "PreparedLoader",
    "Profile",
    "Progress",
    "RankProfile",
    "RankedSamples",
    "RankingScores",
    "Reduce",
    "Regression",
    "RegressionResult",
    "RegressionScores",
    "Report",
    "Sampler",
    "Segmentation",
    "SegmentationResult",
    "SegmentationScores",
    "ShardedOptimizer",
    "StepResult",
    "StopSignal",
    "Summary",
    "SummaryResult",
    "TagScheme",
    "Tagging",
    "TaggingResult",
    "TopSamples",
    "Totals",
    "Uncertainty",
    "UnusedParameter",
    "Warning",
    "World",
    "average_running_statistics",
    "compute_all",
    "desynchronize_batch_norm",
    "differentiable",
    "evaluate",
    "gather_by_id",
    "gather_by_rank",
    "gather_concatenated",
    "is_filler",
    "launch",
    "load_weights",
    "mc_dropout",
    "offload",
    "prepare",
    "rank_zero_first",
    "save_weights",
    "synchronize_batch_norm",
]

# Tracebacks and pickles then have the names that users write.
for _class in map(globals().get, __all__):
    if isinstance(_class, type) and (
        issubclass(_class, Exception) or "._core" in _class.__module__
    ):
        _class.__module__ = __name__
