"""What the contenders of compare.py share.

Inputs are raw arrays, in files of one folder. A contender prints a line for each piece of work:
its name, its median seconds, and its answer.
"""

import statistics
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any, TypeAlias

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


def race(
    name: str, work: Callable[[], float], rounds: int, warm_ups: int = 3, calls: int = 1
) -> None:
    """Times `work`, which makes `calls` calls, on the slowest rank."""
    on_ranks = dist.is_initialized()
    seconds = []
    for _ in range(warm_ups + rounds):
        if on_ranks:
            dist.barrier()
        start = time.perf_counter()
        answer = work()
        seconds.append((time.perf_counter() - start) / calls)
    slowest = torch.tensor(seconds[warm_ups:], dtype=torch.float64)
    if on_ranks:
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
    if not on_ranks or dist.get_rank() == 0:
        print(name, statistics.median(slowest.tolist()), answer, flush=True)
