"""Times Lockstep's metrics beside PyTorch with torchmetrics, on the same inputs and threads."""

import argparse
import math
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

# By name, so that type checking needs neither library.
torch = import_module("torch")
torchmetrics = import_module("torchmetrics")

CLASSES = 150
WORDS = 32_005


class Timing(NamedTuple):
    seconds: float
    answer: float


def make_inputs() -> dict[str, Any]:
    torch.manual_seed(0)
    maps = torch.nn.functional.interpolate(torch.randn(4, CLASSES, 16, 16), 128, mode="bilinear")
    masks = maps.argmax(1).repeat_interleave(4, 1).repeat_interleave(4, 2)
    logits = torch.randn(16, 200, WORDS)
    words = torch.where(
        torch.rand(16, 200) < 0.5, logits.argmax(2), torch.randint(WORDS, (16, 200))
    )
    return {"maps": maps, "masks": masks, "logits": logits, "words": words}


def measure(work: Callable[[], float], rounds: int) -> Timing:
    timings = []
    for _ in range(rounds):
        start = time.perf_counter()
        answer = float(work())
        timings.append(time.perf_counter() - start)
    return Timing(statistics.median(timings), answer)


def run_lockstep(inputs: dict[str, Any], threads: int) -> dict[str, Timing]:
    with tempfile.TemporaryDirectory() as folder:
        for name, tensor in inputs.items():
            tensor.numpy().tofile(Path(folder) / name)
        output = subprocess.check_output(["bench_metrics", folder, str(threads)], text=True)
    rows = map(str.split, output.splitlines())
    return {name: Timing(float(seconds), float(answer)) for name, seconds, answer in rows}


def run_peer(inputs: dict[str, Any]) -> dict[str, Timing]:
    scores = torchmetrics.functional.classification

    def mean_iou(layout: object) -> Callable[[], float]:
        maps = inputs["maps"].contiguous(memory_format=layout)

        def work() -> float:
            upsampled = torch.nn.functional.interpolate(maps, 512, mode="bilinear")
            # On the CPU, max is faster than argmax.
            classes = upsampled.max(1).indices
            return float(
                scores.multiclass_jaccard_index(
                    classes, inputs["masks"], CLASSES, validate_args=False
                )
            )

        return work

    def f1() -> float:
        classes = inputs["logits"].max(2).indices
        return float(
            scores.multiclass_f1_score(classes, inputs["words"], WORDS, validate_args=False)
        )

    perplexity = partial(torchmetrics.functional.text.perplexity, inputs["logits"], inputs["words"])
    return {
        "mean_iou": measure(mean_iou(torch.contiguous_format), 5),
        "mean_iou_channels_last": measure(mean_iou(torch.channels_last), 5),
        "f1": measure(f1, 1),
        "perplexity": measure(perplexity, 3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    threads = parser.parse_args().threads
    torch.set_num_threads(threads)
    inputs = make_inputs()
    ours = run_lockstep(inputs, threads)
    theirs = run_peer(inputs)

    read = ours["read"].seconds
    print(f"threads: {threads}; a plain read (sum) of the words' logits: {read * 1e3:.1f} ms")
    print(f"{'work':<24}{'Lockstep ms':>12}{'peer ms':>10}{'speed-up':>10}{'reads':>8}")
    for name, peer in theirs.items():
        own = ours[name]
        if not math.isclose(own.answer, peer.answer, rel_tol=1e-4):
            raise SystemExit(f"{name}: Lockstep says {own.answer}, and the peer {peer.answer}")
        reads = "" if name.startswith("mean_iou") else f"{own.seconds / read:.2f}"
        times = f"{own.seconds * 1e3:>12.1f}{peer.seconds * 1e3:>10.0f}"
        print(f"{name:<24}{times}{peer.seconds / own.seconds:>10.1f}{reads:>8}")


if __name__ == "__main__":
    main()
