"""What the contenders of compare.py share.

Inputs are raw arrays, in files of one folder. A contender prints a line for each piece of work:
its name, its median seconds, and its answer.
"""

import os
import statistics
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn, TypeAlias

# By name, so that type checking needs none of the peers.
torch = import_module("torch")
dist = import_module("torch.distributed")

Tensor: TypeAlias = Any
Module: TypeAlias = Any

IMAGES = 5000
ROWS = 32
SEGMENT_CLASSES = 150
WORDS = 32_005


def load(folder: Path, name: str, shape: tuple[int, ...], dtype: object = torch.float32) -> Tensor:
    return (
        torch.frombuffer(bytearray((folder / name).read_bytes()), dtype=dtype).view(shape).clone()
    )


def make_mlp() -> Module:
    nn = torch.nn
    hidden = [layer for n in (784, 2048, 2048) for layer in (nn.Linear(n, 2048), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Linear(2048, 10))


def load_mlp(folder: Path) -> Module:
    model = make_mlp()
    model.load_state_dict({k: load(folder, k, v.shape) for k, v in model.state_dict().items()})
    return model


def load_batch(folder: Path, rank: int) -> tuple[Tensor, Tensor]:
    inputs = load(folder, "inputs", (-1, ROWS, 784))
    return inputs[rank], load(folder, "classes", (-1, ROWS), torch.int64)[rank]


def load_records(
    folder: Path, kind: str, counts_name: str, images: range
) -> list[dict[str, Tensor]]:
    counts = load(folder, counts_name, (IMAGES,), torch.int64).tolist()
    fields = {
        "boxes": load(folder, f"{kind}_boxes", (IMAGES, -1, 4)),
        "scores": load(folder, "found_scores", (IMAGES, -1)),
        "labels": load(folder, f"{kind}_labels", (IMAGES, -1), torch.int64),
    }
    return [{name: each[i, : counts[i]].clone() for name, each in fields.items()} for i in images]


def answer_of_gather(records: list[dict[str, Tensor]]) -> float:
    return len(records) * float(records[0]["boxes"].numel() + records[-1]["boxes"].numel())


def slowest_in_process_group(seconds: float) -> float:
    time = torch.tensor(seconds, dtype=torch.float64)
    if dist.is_initialized():
        dist.all_reduce(time, dist.ReduceOp.MAX)
    return float(time)


def race(
    name: str,
    work: Callable[[], float],
    rounds: int,
    warm_ups: int = 3,
    calls: int = 1,
    slowest: Callable[[float], float] = slowest_in_process_group,
) -> None:
    """Times `work`, which makes `calls` calls, on the slowest rank."""
    seconds = []
    slowest(0.0)  # Each of these is also the barrier before the next round.
    for _ in range(warm_ups + rounds):
        start = time.perf_counter()
        answer = work()
        seconds.append(slowest((time.perf_counter() - start) / calls))
    if os.environ.get("RANK", "0") == "0":
        print(name, statistics.median(seconds[warm_ups:]), answer, flush=True)


def end_rank() -> NoReturn:
    """Gloo's threads can abort a process whose interpreter shuts down while DDP holds the group."""
    dist.destroy_process_group()
    os._exit(0)
