"""What Lockstep is measured on, against which peers, and with what goals."""

import math
import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

from contenders import MIB, Contender, features, intel_mpi, lockstep_bench, program, whole_command
from peer_coco import LIBRARIES

HERE = Path(__file__).parent
# The Python of the build, so that both sides have the same PyTorch. This one has the other peers.
PYTHON = os.environ["LOCKSTEP_PYTHON"]
TORCHRUN = [PYTHON, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
SIZES = [2**power for power in range(3, 27)]


class Row(NamedTuple):
    """`ours` and `theirs` name timings. Their answers must agree, unless the work differs."""

    work: str
    ours: str
    peer: str
    theirs: str
    goal: float
    is_same_work: bool = True
    is_charted: bool = True
    unit: str = "s"


class Contest(NamedTuple):
    contenders: list[Contender]
    rows: list[Row]
    inputs: tuple[str, ...] = ()
    """Scripts that write what it needs beside the common inputs."""
    is_worst_first: bool = False


def size_name(size: int) -> str:
    unit = min(int(math.log2(size)) // 10, 2)
    return f"{size >> 10 * unit} {('B', 'KiB', 'MiB')[unit]}"


def collective_rows() -> list[Row]:
    peers = {"mpi": "Open MPI", "intel": "Intel MPI", "deepspeed": "DeepSpeed", "gloo": "Gloo"}

    def rows(op: str, size: int, goal: float, *against: str) -> list[Row]:
        work, name = f"{op}, {size_name(size)}", f"{op}_{size}"
        is_charted = size == 64 * MIB or (op == "all_reduce" and size in (8, 64 << 10, MIB))
        return [
            Row(work, name, peers[peer], f"{name}_{peer}", goal, True, is_charted)
            for peer in against
        ]

    sums = {8: 1 / 3, 64 << 10: 1.5, MIB: 1.5, 16 * MIB: 1.5, 64 * MIB: 2}
    others = {"all_gather": ["mpi", "intel"], "reduce_scatter": ["mpi"], "broadcast": ["mpi"]}
    return [
        row for size, goal in sums.items() for row in rows("all_reduce", size, goal, *peers)
    ] + [
        row
        for op, against in others.items()
        for size in SIZES
        if size >= MIB
        for row in rows(op, size, 1, *against)
    ]


def coco_rows(work: str, name: str, goal: float) -> list[Row]:
    return [Row(f"COCO {work}", name, peer, f"{name}_{peer}", goal) for peer in LIBRARIES]


def contests(folder: str) -> dict[str, Contest]:
    def ours(work: str, ranks: int = 2) -> Contender:
        return program("lockstep", "run", "-n", ranks, "contender", work, folder)

    def on_ranks(work: str, python: str = PYTHON) -> Contender:
        return program(python, *TORCHRUN[1:], HERE / "peer_ranks.py", work, folder)

    def alone(work: str, threads: int, python: str = sys.executable) -> Contender:
        return program(python, HERE / "peer_metrics.py", work, folder, threads=threads)

    def in_python(work: str, ranks: int = 2) -> Contender:
        script = HERE / "in_python.py"
        return program("lockstep", "run", "-n", ranks, PYTHON, script, work, folder)

    def beside_cpp(work: str, name: str, goal: float = 0.8) -> Row:
        return Row(f"Python: {work}", f"{name}_python", "C++", name, goal, True, False)

    files = (f"{folder}/bbox_{side}.json" for side in ("truth", "results"))
    score_files = "lockstep", "score", "coco", "--json", *files
    peer_coco = sys.executable, HERE / "peer_coco.py"
    unused = "DDP, finding unused"
    named = {
        "collectives": Contest(
            [lockstep_bench(), intel_mpi, on_ranks("deepspeed", sys.executable), on_ranks("gloo")],
            collective_rows(),
        ),
        "buckets": Contest(
            [ours("buckets")],
            [
                Row("gradient bucket, 16 MiB", "bucket", "Open MPI", "bucket_mpi", 3),
                Row("shared tensor, 16 MiB", "shared", "bucket", "bucket", 1 / 1.2, True, False),
            ],
        ),
        "mlp": Contest(
            [ours("mlp"), on_ranks("mlp")],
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
            [ours("unequal")],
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
            [
                ours("coco"),
                ours("shapes"),
                *(alone(iou_type, 2) for iou_type in ("bbox", "segm", "keypoints")),
                whole_command("files", *score_files, answer="ap"),
                *(
                    whole_command(f"files_{peer}", *peer_coco, peer, "bbox", folder, answer="ap")
                    for peer in LIBRARIES
                ),
            ],
            [
                *coco_rows("boxes", "bbox", 2),
                *coco_rows("masks", "segm", 1),
                *coco_rows("keypoints", "keypoints", 1),
                *coco_rows("boxes, from files", "files", 1),
            ],
            inputs=("coco_inputs.py",),
        ),
        "logits": Contest(
            [ours("logits", ranks=1), alone("logits", 1, PYTHON)],
            [
                Row("mean IoU", "iou", "torchmetrics, NCHW", "iou_peer", 25),
                Row("mean IoU", "iou", "torchmetrics, NHWC", "iou_channels_last_peer", 25),
                Row("F1", "f1", "torchmetrics", "f1_peer", 1),
                Row("F1", "f1", "a plain read", "read", 1 / 1.5, False, False),
                Row("perplexity", "perplexity", "torchmetrics", "perplexity_peer", 1),
                Row("perplexity", "perplexity", "a plain read", "read", 1 / 3, False, False),
            ],
        ),
        "python": Contest(
            [
                in_python("mlp"),
                on_ranks("mlp"),
                lockstep_bench("--op", "all_reduce", "--min-bytes", 8, "--max-bytes", 8),
                in_python("all_reduce"),
                *(side(work) for work in ("gather", "coco") for side in (ours, in_python)),
                *(side("logits", 1) for side in (ours, in_python)),
            ],
            [
                Row("Python: MLP step", "mlp_python", "DDP, static graph", "mlp_ddp", 1.4),
                beside_cpp("all_reduce, 8 B", "all_reduce", 1 / 6)._replace(theirs="all_reduce_8"),
                beside_cpp("gather of records", "gather"),
                beside_cpp("COCO boxes", "bbox"),
                beside_cpp("mean IoU", "iou"),
            ],
        ),
        "prepare": prepare(),
        "trainer": trainer(),
        "offload": offload(folder),
        "backend": Contest(
            [
                program(*TORCHRUN, HERE / "unedited.py", backend, folder)
                for backend in ("lockstep", "gloo")
            ],
            [
                Row(f"MLP step in {work}", f"{name}_on_lockstep", "Gloo", f"{name}_on_gloo", 1.25)
                for work, name in (("DDP", "ddp"), ("FSDP2", "fsdp"))
            ],
        ),
        "launch": Contest(
            [
                whole_command("launch", "lockstep", "run", "-n", 2, "true"),
                whole_command("torchrun", *TORCHRUN, "--no-python", "true"),
            ],
            [Row("launch", "launch", "torchrun", "torchrun", 5)],
        ),
        "scaling": scaling(),
    }
    if mock := os.environ.get("LOCKSTEP_MOCK"):
        named["features"] = every_feature(ours("features"), mock, named["trainer"])
    return named


def every_feature(in_cpp: Contender, mock: str, trainers: Contest) -> Contest:
    """Its rows are known once it has run. It needs the mock flavour, with its torchvision."""
    rows = list(trainers.rows)

    def add_rows(line: dict[str, Any], unit: str, name: str) -> None:
        goal = line["goal"] if unit == "s" else 0
        row = Row(line["work"], name, line["peer"], f"{name}_peer", goal, False, False, unit)
        if row not in rows:
            rows.extend([row, row._replace(work=f"C++: {row.work}", ours=f"cpp_{name}")])

    job = "lockstep", "run", "-n", 2, PYTHON, "-m", "features"
    path = f"PYTHONPATH={HERE}:{os.environ['PYTHONPATH']}"
    on_mock = "env", "-u", "CUDA_VISIBLE_DEVICES", path, mock
    sides = [features(*start, *job, describe=add_rows) for start in (("env", path), on_mock)]
    return Contest([*sides, in_cpp, *trainers.contenders], rows, is_worst_first=True)


def prepare() -> Contest:
    steps = [
        (f"{size} step{words}", f"{size}_prepared{part}", f"{size}_explicit{part}")
        for size in ("tiny", "large")
        for part, words in (("", ""), ("_alone", ", no loading"))
    ]
    loaders = [
        (f"{rows} samples, {workers} workers", f"Samples_{rows}_{workers}")
        for rows, workers in ((8, 0), (256, 0), (8, 1))
    ] + [(f"{rows} rows of tensors", f"TensorDataset_{rows}_0") for rows in (8, 256)]
    return Contest(
        [program("lockstep", "run", "-n", 2, PYTHON, HERE / "prepared.py")],
        [Row(work, ours, "explicit loop", by, 1 / 1.03, False, False) for work, ours, by in steps]
        + [Row(work, n, "DistributedSampler", f"{n}_peer", 1, False, False) for work, n in loaders],
    )


def trainer() -> Contest:
    job = "lockstep", "run", "-n", 2, PYTHON, HERE / "trainers.py"
    # glibc then returns large blocks at once. Otherwise the peak varies from run to run.
    frugal = "env", "-u", "MALLOC_MMAP_MAX_", "MALLOC_MMAP_THRESHOLD_=1048576"
    return Contest(
        [program(*job, "steps", side) for side in ("ours", "stock")]
        + [program(*frugal, *job, "memory", samples) for samples in (200, 2000)],
        [
            Row(
                f"{size} model, {tuning}",
                f"{name}_ours",
                "Trainer",
                f"{name}_stock",
                goal,
                False,
                False,
            )
            for size in ("small", "large")
            for tuning, goal in (("full", 1.25), ("lora", 1))
            for name in [f"{size}_{tuning}"]
        ]
        + [
            Row(
                "memory, 2,000 samples",
                "memory_2000",
                "200",
                "memory_200",
                1 / 1.05,
                False,
                False,
                "MiB",
            )
        ],
    )


def offload(folder: str) -> Contest:
    """The rows of the link need the mock's flavour."""
    script = PYTHON, HERE / "offloaded.py"
    frugal = "env", "-u", "MALLOC_MMAP_MAX_", "-u", "MALLOC_TRIM_THRESHOLD_"
    # The first run of `memory` only writes the weights.
    contenders = [program("lockstep", "run", "-n", 2, *script, "steps")] + [
        program(*frugal, "lockstep", "run", "-n", n, *script, "memory", folder)
        for n in (1, 1, 2, 4)
    ]
    rows = [
        Row("LoRA step, offloaded", "offloaded", "resident", "resident", 1 / 1.05, True, False),
        Row("LoRA step, offloaded", "offloaded", "FSDP2 on Gloo", "fsdp", 2, True, False),
    ] + [
        Row(
            f"host memory, {n} ranks",
            f"host_{n}",
            "the weights",
            "frozen",
            1 / 1.15,
            False,
            False,
            "MiB",
        )
        for n in (1, 2, 4)
    ]
    if mock := os.environ.get("LOCKSTEP_MOCK"):
        contenders.append(program("env", "-u", "CUDA_VISIBLE_DEVICES", mock, *script, "link"))
        rows += [
            Row(
                f"mock step, {link} link",
                link,
                "compute or copies",
                f"{link}_ideal",
                1 / 1.2,
                False,
                False,
            )
            for link in ("fast", "even", "slow")
        ]
    return Contest(contenders, rows)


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
                "Open MPI",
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
