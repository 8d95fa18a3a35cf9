"""Metric updates on one GPU, beside torchmetrics, for the GPU kit:  gpu_scores.py [SHRINK]

SHRINK divides the inputs' sizes, for mock GPUs.
"""

import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import import_module
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

import lockstep
from protocol import SEGMENT_CLASSES, WORDS

torchmetrics = import_module("torchmetrics")
UNCHECKED = {"validate_args": False}


@dataclass
class Contest:
    name: str
    inputs: tuple[Tensor, Tensor]
    ours: Any
    field: str
    theirs: Any
    # What torchmetrics needs done to the predictions first.
    convert: Callable[[Tensor], Tensor] = lambda predictions: predictions
    calls: int = 3


def large_contests(shrink: int) -> Iterator[Contest]:
    side, words = 512 // shrink, WORDS // shrink**2
    maps = torch.randn(4, SEGMENT_CLASSES, side // 4, side // 4, device="cuda")

    def upsampled_classes(logits: Tensor) -> Tensor:
        return torch.nn.functional.interpolate(logits, side, mode="bilinear").argmax(1)

    yield Contest(
        f"mean IoU of 4 x {SEGMENT_CLASSES} x {side // 4}^2 logits, upsampled to {side}^2",
        (maps, upsampled_classes(maps + torch.randn_like(maps))),
        lockstep.Segmentation(num_classes=SEGMENT_CLASSES),
        "mean_iou",
        torchmetrics.classification.MulticlassJaccardIndex(SEGMENT_CLASSES, **UNCHECKED),
        upsampled_classes,
    )
    logits = torch.randn(16, 200, words, device="cuda")
    tokens = (logits + torch.randn_like(logits)).argmax(2)
    yield Contest(
        f"F1 of 16 x 200 x {words} logits",
        (logits, tokens),
        lockstep.Classification(num_classes=words),
        "weighted.f1",
        torchmetrics.classification.MulticlassF1Score(words, average="weighted", **UNCHECKED),
        lambda scores: scores.argmax(2),
    )
    yield Contest(
        f"perplexity of 16 x 200 x {words} logits",
        (logits, tokens),
        lockstep.Perplexity(),
        "perplexity",
        torchmetrics.text.Perplexity(),
    )


def small_contests(shrink: int) -> Iterator[Contest]:
    logits, calls = torch.randn(32, 10, device="cuda"), 200 // shrink**2 + 1
    yield Contest(
        "F1 of 32 x 10 logits",
        (logits, torch.randint(10, (32,), device="cuda")),
        lockstep.Classification(num_classes=10),
        "weighted.f1",
        torchmetrics.classification.MulticlassF1Score(10, average="weighted", **UNCHECKED),
        calls=calls,
    )
    yield Contest(
        "squared error of 32 values",
        (logits[:, 0].clone(), logits[:, 1].clone()),
        lockstep.Regression(),
        "mse",
        torchmetrics.MeanSquaredError(),
        calls=calls,
    )


def measure(update: Callable[[], object], calls: int, rounds: int) -> str:
    """The median time of a call, and the most memory that one takes beside its inputs."""
    update()
    torch.cuda.reset_peak_memory_stats()
    seconds = []
    for _ in range(rounds):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            update()
        torch.cuda.synchronize()
        seconds.append((time.perf_counter() - start) / calls)
    scratch = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    return f"{statistics.median(seconds) * 1e3:.3f} ms in {scratch / 2**20:.0f} MiB"


def run(contest: Contest, rounds: int) -> None:
    predictions, labels = contest.inputs
    peer = contest.theirs.cuda()
    ours = measure(lambda: contest.ours.update(predictions, labels), contest.calls, rounds)
    theirs = measure(
        lambda: peer.update(contest.convert(predictions), labels), contest.calls, rounds
    )
    answers = attrgetter(contest.field)(contest.ours.compute()), float(peer.compute())
    if not math.isclose(*answers, rel_tol=1e-3):
        sys.exit(f"{contest.name}: expected one answer, got {answers}")
    print(f"figure {contest.name}: {ours}, torchmetrics {theirs}", flush=True)


if __name__ == "__main__":
    divisor = int(sys.argv[1]) if len(sys.argv) > 1 else 1
    torch.manual_seed(0)
    for contests in large_contests, small_contests:
        for each in contests(divisor):
            run(each, rounds=9 if divisor == 1 else 1)
