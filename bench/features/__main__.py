"""Times the features whose names match:  lockstep run -n 2 python -m features [PATTERN]

The sides take turns within one process. Rank 0 prints a line of JSON for each feature and size. On
mock GPUs, where time means nothing, a line has what each side asked of the GPU, at the small size.
"""

import ctypes
import gc
import json
import re
import statistics
import sys
import time
import warnings
from collections.abc import Callable

import torch

from features import collectives, scores, training  # noqa: F401
from features.registry import FEATURES, Sides, device, world

ROUND_SECONDS = 0.03
COUNTERS = {
    "launches": ["kernels", "copies"],
    "host syncs": ["host_syncs"],
    "bytes": ["bytes_to_host", "bytes_from_host", "nccl_input_bytes"],
}


def seconds_of(side: Callable[[], object], calls: int) -> float:
    """For each call, on the slowest rank."""
    world.barrier()
    start = time.perf_counter()
    for _ in range(calls):
        side()
    return world.all_reduce((time.perf_counter() - start) / calls, "max")


def time_sides(sides: Sides) -> dict[str, list[float]]:
    first = [seconds_of(side, 1) for side in sides]
    calls = [int(ROUND_SECONDS / seconds) + 1 for seconds in first]
    rounds = [list(map(seconds_of, sides, calls)) for _ in range(3 if max(first) > 0.3 else 7)]
    return {"s": [statistics.median(column) for column in zip(*rounds, strict=True)]}


def count_sides(sides: Sides, calls: int) -> dict[str, list[float]]:
    count = ctypes.CDLL(None).mock_cuda_count
    count.restype = ctypes.c_int64

    def read() -> list[int]:
        return [sum(count(name.encode()) for name in names) for names in COUNTERS.values()]

    def cost_of(side: Callable[[], object]) -> list[float]:
        torch.cuda.synchronize()
        before = read()
        for _ in range(calls):
            side()
        return [(end - start) / calls for start, end in zip(before, read(), strict=True)]

    return {unit: costs for unit, *costs in zip(COUNTERS, *map(cost_of, sides), strict=True)}


def require_same_answer(work: str, ours: object, theirs: object) -> None:
    if isinstance(ours, list) and not any(map(torch.is_tensor, ours)):
        assert ours == theirs, work
    elif ours is not None:
        torch.testing.assert_close(ours, theirs, check_device=False, msg=work)


def main(pattern: str = "") -> None:
    warnings.simplefilter("ignore")
    on_mock = device.type == "cuda"
    for feature in FEATURES:
        for size in feature.sizes[: 1 if on_mock else None]:
            work = feature.work.format(f"{size:,}")
            if not re.search(pattern, work):
                continue
            sides = feature.make_sides(size)
            require_same_answer(work, *(side() for side in sides))
            # The collector would otherwise scan all of PyTorch during one side's turn.
            gc.collect()
            gc.freeze()
            # A metric scores many small batches at once, so one update would not show its cost.
            calls = 128 if ".update" in work else 1
            figures = count_sides(sides, calls) if on_mock else time_sides(sides)
            row = {"work": work, "peer": feature.peer, "goal": feature.goal, "figures": figures}
            if world.rank == 0:
                print(json.dumps(row), flush=True)
            gc.unfreeze()


main(*sys.argv[1:])
