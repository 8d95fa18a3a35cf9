"""Runs Lockstep and its peers in turn, on the same work and cores, and compares them."""

import argparse
import json
import math
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from chart import draw_chart

HERE = Path(__file__).parent
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
SIZES = [2**power for power in range(3, 27)]
MIB = 1 << 20
# Otherwise the layout of its heap decides whether a process faults its gradients in at every step.
KEEP_HEAP = ["env", f"MALLOC_TRIM_THRESHOLD_={1024 * MIB}", f"MALLOC_MMAP_THRESHOLD_={32 * MIB}"]


class Timing(NamedTuple):
    seconds: float
    answer: float = 0


Timings = dict[str, Timing]


class Row(NamedTuple):
    """`ours` and `theirs` name timings. Their answers must agree, unless the work differs."""

    work: str
    ours: str
    peer: str
    theirs: str
    goal: float
    is_same_work: bool = True
    is_charted: bool = True


class Contest(NamedTuple):
    contenders: list[Callable[[], Timings]]
    rows: list[Row]


def output_of(*command: object, threads: int = 1) -> str:
    variables = {"OMP_NUM_THREADS": str(threads), "CUDA_VISIBLE_DEVICES": ""}
    words = [str(word) for word in command]
    done = subprocess.run(words, env=os.environ | variables, text=True, capture_output=True)
    if done.returncode != 0:
        raise SystemExit(f"{' '.join(words)} failed:\n{done.stderr}")
    return done.stdout


def program(*command: object, threads: int = 1) -> Callable[[], Timings]:
    """A contender that prints what protocol.py describes."""

    def run() -> Timings:
        lines = re.findall(r"^(\w+) (\S+) (\S+)$", output_of(*command, threads=threads), re.M)
        return {name: Timing(float(s), float(answer)) for name, s, answer in lines}

    return run


def lockstep_bench(*flags: object, suffix: str = "") -> Callable[[], Timings]:
    """It checks the values itself."""

    def run() -> Timings:
        rows = json.loads(output_of("lockstep", "bench", "--json", *flags).splitlines()[-1])["rows"]
        return {
            f"{row['op']}_{row['bytes']}{suffix}{side}": Timing(row[key] / 1e6)
            for row in rows
            for side, key in (("", "us"), ("_mpi", "mpi_us"))
        }

    return run


def launch(name: str, *command: object) -> Callable[[], Timings]:
    def once() -> float:
        start = time.perf_counter()
        output_of(*command)
        return time.perf_counter() - start

    return lambda: {name: Timing(statistics.median(once() for _ in range(3)))}


def size_name(size: int) -> str:
    unit = min(int(math.log2(size)) // 10, 2)
    return f"{size >> 10 * unit} {('B', 'KiB', 'MiB')[unit]}"


def collective_rows() -> list[Row]:
    def row(op: str, size: int, peer: str, goal: float) -> Row:
        theirs = f"gloo_{size}" if peer == "Gloo" else f"{op}_{size}_mpi"
        is_charted = op == "all_reduce" and size in (8, 64 * MIB)
        return Row(f"{op}, {size_name(size)}", f"{op}_{size}", peer, theirs, goal, True, is_charted)

    return [
        *(row("all_reduce", size, "Gloo", 5) for size in SIZES),
        row("all_reduce", 8, "MPI", 1 / 3),
        *(row("all_reduce", size, "MPI", 1.5) for size in SIZES if size >= 64 << 10),
        *(
            row(op, size, "MPI", 1)
            for op in ("all_gather", "reduce_scatter", "broadcast")
            for size in SIZES
            if size >= MIB
        ),
    ]


def contests(folder: str) -> dict[str, Contest]:
    def ours(work: str, ranks: int = 2) -> Callable[[], Timings]:
        return program("lockstep", "run", "-n", ranks, "contender", work, folder)

    def on_ranks(work: str) -> Callable[[], Timings]:
        return program(*TORCHRUN, HERE / "peer_ranks.py", work, folder)

    def alone(work: str, threads: int) -> Callable[[], Timings]:
        return program(sys.executable, HERE / "peer_metrics.py", work, folder, threads=threads)

    def in_python(work: str, ranks: int = 2, *before: str) -> Callable[[], Timings]:
        script = HERE / "in_python.py"
        return program(
            *before, "lockstep", "run", "-n", ranks, sys.executable, script, work, folder
        )

    def beside_cpp(work: str, name: str, goal: float = 0.8) -> Row:
        return Row(f"Python: {work}", f"{name}_python", "C++", name, goal, True, False)

    unused = "DDP, finding unused"
    return {
        "collectives": Contest([lockstep_bench(), on_ranks("all_reduce")], collective_rows()),
        "buckets": Contest(
            [ours("buckets")], [Row("gradient bucket, 16 MiB", "bucket", "MPI", "bucket_mpi", 3)]
        ),
        "mlp": Contest(
            [
                program(*KEEP_HEAP, "lockstep", "run", "-n", 2, "contender", "mlp", folder),
                program(*KEEP_HEAP, *TORCHRUN, HERE / "peer_ranks.py", "mlp", folder),
            ],
            [
                Row("MLP step", "mlp", "DDP, static graph", "mlp_ddp", 1.4),
                Row("MLP step", "mlp", "no communication", "mlp_alone", 1 / 1.1, False, False),
                Row("MLP step, unused layer", "mlp_unused", unused, "mlp_unused_ddp", 1.4),
            ],
        ),
        "cnn": Contest(
            [ours("cnn")],
            [Row("CNN step, sync BN", "cnn", "plain BN", "cnn_plain", 1 / 1.15, True, False)],
        ),
        "unequal": Contest(
            [program(*KEEP_HEAP, "lockstep", "run", "-n", 2, "contender", "unequal", folder)],
            [Row("step, one rank at half speed", "balanced", "equal shares", "equal_shares", 1.35)],
        ),
        "profile": Contest(
            [ours("profile")],
            [Row("CNN step, profiled", "profiled", "not", "unprofiled", 1 / 1.02, False, False)],
        ),
        "optimizer": Contest(
            [ours("optimizer", ranks) for ranks in (1, 2)],
            [
                Row(
                    f"AdamW on 5,000 tensors, world of {n}",
                    f"sharded_on_{n}",
                    "LibTorch's",
                    f"stock_on_{n}",
                    1,
                    True,
                    False,
                )
                for n in (1, 2)
            ],
        ),
        "drift": Contest(
            [ours("drift")],
            [
                Row(f"drift check, {m} MLP", f"{m}_check", "a step", f"{m}_step", 100, False, False)
                for m in ("large", "small")
            ],
        ),
        "checkpoints": Contest(
            [ours("resume"), ours("resume", 16), ours("keep")],
            [
                Row("resume on 16 ranks", "resume_on_16", "on 2", "resume_on_2", 0.8, True, False),
                Row(
                    "save, 2,000 kept", "save_keeping_2000", "2", "save_keeping_2", 0.8, True, False
                ),
            ],
        ),
        "gather": Contest(
            [ours("gather"), on_ranks("gather")],
            [Row("gather of records", "gather", "all_gather_object", "gather_objects", 10)],
        ),
        "coco": Contest(
            [ours("coco"), alone("hotcoco", 2), alone("faster", 2), alone("pycocotools", 2)],
            [
                Row("COCO mAP", "coco", "hotcoco", "coco_hotcoco", 1),
                Row("COCO mAP", "coco", "faster-coco-eval", "coco_faster", 1),
                Row("COCO mAP", "coco", "pycocotools", "coco_pycocotools", 30),
            ],
        ),
        "logits": Contest(
            [ours("logits", ranks=1), alone("logits", 1)],
            [
                Row("mean IoU", "iou", "torchmetrics, NCHW", "iou_peer", 10, True, False),
                Row("mean IoU", "iou", "torchmetrics, NHWC", "iou_channels_last_peer", 10),
                Row("F1", "f1", "torchmetrics", "f1_peer", 1),
                Row("F1", "f1", "a plain read", "read", 1 / 1.5, False, False),
                Row("perplexity", "perplexity", "torchmetrics", "perplexity_peer", 1),
                Row("perplexity", "perplexity", "a plain read", "read", 1 / 3, False, False),
            ],
        ),
        "python": Contest(
            [
                in_python("mlp", 2, *KEEP_HEAP),
                program(*KEEP_HEAP, *TORCHRUN, HERE / "peer_ranks.py", "mlp", folder),
                lockstep_bench("--op", "all_reduce", "--min-bytes", 8, "--max-bytes", 8),
                in_python("all_reduce"),
                *(side(work) for work in ("gather", "coco") for side in (ours, in_python)),
                *(side("logits", 1) for side in (ours, in_python)),
            ],
            [
                Row("Python: MLP step", "mlp_python", "DDP, static graph", "mlp_ddp", 1.4),
                beside_cpp("all_reduce, 8 B", "all_reduce", 1 / 6)._replace(theirs="all_reduce_8"),
                beside_cpp("gather of records", "gather"),
                beside_cpp("COCO mAP", "coco"),
                beside_cpp("mean IoU", "iou"),
            ],
        ),
        "backend": Contest(
            [
                program(*KEEP_HEAP, *TORCHRUN, HERE / "unedited.py", backend, folder)
                for backend in ("lockstep", "gloo")
            ],
            [
                Row(f"MLP step in {work}", f"{name}_on_lockstep", "Gloo", f"{name}_on_gloo", 1.25)
                for work, name in (("DDP", "ddp"), ("FSDP2", "fsdp"))
            ],
        ),
        "launch": Contest(
            [
                launch("launch", "lockstep", "run", "-n", 2, "true"),
                launch("torchrun", *TORCHRUN, "--no-python", "true"),
            ],
            [Row("launch", "launch", "torchrun", "torchrun", 5)],
        ),
        "scaling": scaling(),
    }


def scaling() -> Contest:
    """Larger worlds have no goal: they share the same two cores."""
    worlds = (2, 4, 8)
    flags = ("--op", "all_reduce", "--max-bytes", "16M")
    return Contest(
        [lockstep_bench("-n", ranks, *flags, suffix=f"_on_{ranks}") for ranks in worlds],
        [
            Row(
                f"all_reduce, {size_name(size)}, {n} ranks",
                name,
                "MPI",
                f"{name}_mpi",
                0,
                True,
                False,
            )
            for size in (8, MIB, 16 * MIB)
            for n in worlds
            for name in [f"all_reduce_{size}_on_{n}"]
        ],
    )


def summarize(timings: list[Timing]) -> tuple[float, str]:
    """The median, and that with half the range."""
    seconds = [timing.seconds for timing in timings]
    median = statistics.median(seconds)
    scale, unit = (1, "s") if median > 0.999 else (1e3, "ms") if median > 999e-6 else (1e6, "µs")
    spread = (max(seconds) - min(seconds)) / 2 / median
    return median, f"{median * scale:.3g} {unit} ±{spread:3.0%}"


def hold(contest: Contest, turns: int) -> list[tuple[Row, float]]:
    """Prints the contest's rows, and returns their ratios."""
    timings: dict[str, list[Timing]] = defaultdict(list)
    for _ in range(turns):
        for contender in contest.contenders:
            for name, timing in contender().items():
                timings[name].append(timing)

    ratios = []
    for row in contest.rows:
        answers = timings[row.ours][0].answer, timings[row.theirs][0].answer
        if row.is_same_work and not math.isclose(*answers, rel_tol=1e-3):
            raise SystemExit(f"{row.work}: Lockstep says {answers[0]}, and {row.peer} {answers[1]}")
        ours, our_text = summarize(timings[row.ours])
        theirs, their_text = summarize(timings[row.theirs])
        ratio = theirs / ours
        goal = f"{row.goal:6.2f}{'' if ratio >= row.goal else '  missed'}" if row.goal else ""
        print(f"{row.work:<30}{our_text:>15}  {row.peer:<24}{their_text:>15}{ratio:9.2f}{goal}")
        ratios.append((row, ratio))
    sys.stdout.flush()
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("contests", nargs="*", choices=contests(""), help="default: all of them")
    parser.add_argument("--turns", type=int, default=3, help="how often each contender runs")
    parser.add_argument("--chart", type=Path, help="where to draw the ratios, as SVG")
    options = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])

    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        output_of(sys.executable, HERE / "inputs.py", folder)
        print(f"{'work':<30}{'Lockstep':>15}  {'peer':<24}{'its time':>15}{'ratio':>9}{'goal':>6}")
        for name, contest in contests(folder).items():
            # The peers' PyTorch can load the package of the cpu flavour only.
            is_default = (
                name not in ("python", "backend") or os.environ.get("LOCKSTEP_FLAVOR") == "cpu"
            )
            if name in options.contests or (is_default and not options.contests):
                ratios += hold(contest, options.turns)
    if options.chart:
        bars = [(row.work, row.peer, ratio) for row, ratio in ratios if row.is_charted]
        options.chart.write_text(draw_chart(bars))


if __name__ == "__main__":
    main()
