"""The metrics beside torchmetrics, which is told not to check its input, and the loops."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import lockstep
from features.registry import Sides, device, feature, quietly, world

torchmetrics = import_module("torchmetrics")
tm = torchmetrics.classification
CLASSES = 11
UNCHECKED = {"validate_args": False}
Inputs = Callable[[int], tuple[Tensor, ...]]


def floats(*shape: int) -> Tensor:
    return torch.randn(shape, device=device)


def integers(end: int, *shape: int) -> Tensor:
    return torch.randint(end, shape, device=device)


def classes(rows: int) -> tuple[Tensor, ...]:
    return floats(rows, CLASSES), integers(CLASSES, rows)


def together(*names: str) -> Any:
    """One of our metrics gives the scores of several of theirs."""
    return torchmetrics.MetricCollection([getattr(torchmetrics, name)() for name in names])


METRICS: dict[str, tuple[Callable[[], Any], Callable[[], Any], Inputs]] = {
    "Classification": (
        partial(lockstep.Classification, num_classes=CLASSES),
        partial(tm.MulticlassF1Score, CLASSES, **UNCHECKED),
        classes,
    ),
    "ConfusionMatrix": (
        partial(lockstep.ConfusionMatrix, num_classes=CLASSES),
        partial(tm.MulticlassConfusionMatrix, CLASSES, **UNCHECKED),
        classes,
    ),
    "Calibration": (
        lockstep.Calibration,
        partial(tm.MulticlassCalibrationError, CLASSES, **UNCHECKED),
        classes,
    ),
    "MultiLabel": (
        partial(lockstep.MultiLabel, num_classes=CLASSES),
        partial(tm.MultilabelF1Score, CLASSES, **UNCHECKED),
        lambda rows: (floats(rows, CLASSES), integers(2, rows, CLASSES)),
    ),
    "BinaryRanking": (
        lockstep.BinaryRanking,
        partial(tm.BinaryAUROC, **UNCHECKED),
        lambda rows: (floats(rows), integers(2, rows)),
    ),
    "ClassRanking": (
        partial(lockstep.ClassRanking, num_classes=CLASSES),
        partial(tm.MulticlassAUROC, CLASSES, **UNCHECKED),
        classes,
    ),
    "Segmentation": (
        partial(lockstep.Segmentation, num_classes=CLASSES),
        partial(tm.MulticlassJaccardIndex, CLASSES, **UNCHECKED),
        lambda pixels: (floats(1, CLASSES, 4, pixels // 4), integers(CLASSES, 1, 4, pixels // 4)),
    ),
    "Perplexity": (
        lockstep.Perplexity,
        torchmetrics.text.Perplexity,
        lambda rows: (floats(1, rows, 301), integers(301, 1, rows)),
    ),
    "Regression": (
        lockstep.Regression,
        partial(together, "MeanAbsoluteError", "MeanSquaredError", "R2Score"),
        lambda rows: (floats(rows), floats(rows)),
    ),
    "Summary": (
        lockstep.Summary,
        partial(together, "MeanMetric", "MinMetric", "MaxMetric"),
        lambda rows: (floats(rows),),
    ),
}
KEEPS_ROWS = "Calibration", "BinaryRanking", "ClassRanking"
"""On one side at least, so that its memory would grow with the number of calls."""


def updates(name: str, rows: int) -> Sides:
    make_ours, make_theirs, make_inputs = METRICS[name]
    inputs = make_inputs(rows)

    def side(metric: Any) -> Callable[[], None]:
        rows_kept = 0

        def update() -> None:
            nonlocal rows_kept
            metric.update(*inputs)
            if name in KEEPS_ROWS and (rows_kept := rows_kept + rows) > 300_000:
                rows_kept = 0
                metric.reset()

        return update

    return side(make_ours()), side(make_theirs().to(device))


def computes(name: str, rows: int) -> Sides:
    make_ours, make_theirs, make_inputs = METRICS[name]
    ours, theirs = make_ours(), make_theirs().to(device)
    for module in theirs.modules():
        module.compute_with_cache = False
    inputs = make_inputs(rows)
    for metric in ours, theirs:
        metric.update(*inputs)
    return quietly(ours.compute, world), theirs.compute


@feature("Regression.update for one score, {} rows", "MeanSquaredError", 32, 3_001, 2)
def _(rows: int) -> Sides:
    inputs, theirs = (floats(rows), floats(rows)), torchmetrics.MeanSquaredError().to(device)
    return partial(lockstep.Regression().update, *inputs), partial(theirs.update, *inputs)


for each in METRICS:
    feature(f"{each}.update, {{}} rows", "torchmetrics", 32, 3_001, 2)(partial(updates, each))
    feature(f"{each}.compute, {{}} rows", "torchmetrics", 32, 3_001)(partial(computes, each))


@feature("Tagging, {} sentences", "seqeval", 9, 301)
def _(count: int) -> Sides:
    tags = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
    indices = integers(len(tags), 2, count, 23).tolist()
    found, true = ([[tags[i] for i in row] for row in side] for side in indices)

    def ours() -> float:
        metric = lockstep.Tagging(tags=tags)
        metric.update(found, true)
        return metric.compute(None).micro.f1

    return ours, lambda: float(import_module("seqeval.metrics").f1_score(true, found))


@feature("TopSamples.update, {} rows", "cat and topk", 32, 3_001)
def _(rows: int) -> Sides:
    ids, scores, ours = torch.arange(rows, device=device), floats(rows), lockstep.TopSamples(k=25)
    best = [ids[:25], scores[:25]]

    def by_hand() -> None:
        best[1], places = torch.cat([best[1], scores]).topk(25)
        best[0] = torch.cat([best[0], ids])[places]

    return partial(ours.update, ids, scores), by_hand


@feature("Collector, {} rows", "all_gather_object, sort", 33, 3_001)
def _(count: int) -> Sides:
    batches = [(r, floats(len(r), 10)) for r in torch.arange(world.rank, count, 2).split(32)]

    def ours() -> Tensor | None:
        collector = lockstep.Collector(count, world)
        for rows, values in batches:
            collector.append(rows, values)
        return collector.finish().values

    def by_hand() -> Tensor:
        parts: list[Any] = [None] * world.size
        kept = [(rows, values.cpu()) for rows, values in batches]
        dist.all_gather_object(parts, [torch.cat(column) for column in zip(*kept, strict=True)])
        ids, values = (torch.cat(column) for column in zip(*parts, strict=True))
        return values[ids.argsort()]

    return ours, by_hand


def classifier() -> torch.nn.Module:
    torch.manual_seed(0)
    layers = torch.nn.Linear(64, 256), torch.nn.Dropout(), torch.nn.Linear(256, CLASSES)
    return torch.nn.Sequential(*layers).to(device)


@feature("evaluate, {} samples", "a loop, torchmetrics", 33, 3_001)
def _(count: int) -> Sides:
    model, inputs, labels = classifier().eval(), floats(count, 64), integers(CLASSES, count)
    ours = lockstep.Classification(num_classes=CLASSES)
    theirs = tm.MulticlassF1Score(CLASSES, **UNCHECKED).to(device)

    def evaluate() -> None:
        lockstep.evaluate(
            model,
            count,
            world,
            lambda rows: model(inputs[rows]),
            lambda rows, logits: ours.update(logits, labels[rows]),
            show_progress=False,
        )
        ours.compute(world)

    @torch.no_grad()
    def loop() -> None:
        for rows in torch.arange(world.rank, count, world.size).split(256):
            theirs.update(model(inputs[rows]), labels[rows])
        theirs.compute()

    return evaluate, loop


@feature("mc_dropout, {} samples", "a loop over 30 draws", 9, 101)
def _(count: int) -> Sides:
    model, inputs = classifier(), floats(count, 64)

    @torch.no_grad()
    def loop() -> None:
        for rows in torch.arange(world.rank, count, world.size).split(256):
            draws = torch.stack([model(inputs[rows]).softmax(1) for _ in range(30)])
            entr = torch.special.entr
            _ = draws.var(0), entr(draws.mean(0)).sum(1) - entr(draws).sum(2).mean(0)

    callbacks = lambda rows: model(inputs[rows]), lambda rows, uncertainty: None
    return quietly(lockstep.mc_dropout, model, count, world, *callbacks, show_progress=False), loop
