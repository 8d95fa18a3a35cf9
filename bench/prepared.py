"""`prepare` beside the explicit loop and DistributedSampler:  lockstep run python prepared.py

The sides take turns within one process, since they differ by less than two processes do.
"""

import copy
import statistics
import time
from collections.abc import Callable

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import lockstep
from protocol import ROWS, make_mlp

world = lockstep.World()


def race_in_turns(sides: dict[str, Callable[[], int]], rounds: int) -> None:
    """Each side returns how many steps it took."""
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(rounds + 1):
        for name, work in sides.items():
            world.barrier()
            start = time.perf_counter()
            steps = work()
            seconds[name].append(world.all_reduce((time.perf_counter() - start) / steps, "max"))
    for name, times in seconds.items() if world.rank == 0 else ():
        print(name, statistics.median(times[1:]), 0, flush=True)


class Samples(TensorDataset):
    """A data set of the script's own, of which a loader has to take one sample at a time."""


def data_for(batches: int, width: int, kind: type[TensorDataset] = Samples) -> TensorDataset:
    torch.manual_seed(0)
    rows = batches * ROWS * world.size
    return kind(torch.randn(rows, width), torch.randint(10, (rows,)))


def steps(size: str, model: nn.Module, data: TensorDataset, rounds: int) -> None:
    other, batch_size = copy.deepcopy(model), ROWS * world.size
    optimizers = [torch.optim.SGD(m.parameters(), lr=1e-3, fused=True) for m in (model, other)]
    prepared, loader = lockstep.prepare(model, DataLoader(data, batch_size, shuffle=True))
    explicit = lockstep.DataParallel(other, world)
    sampler = lockstep.Sampler(len(data), world, global_batch_size=batch_size, shuffle=True)
    own_loader = lockstep.DataLoader(data, sampler)
    ready = next(iter(loader))

    def with_prepare(batches: list[torch.Tensor]) -> int:
        for x, y in batches:
            optimizers[0].zero_grad()
            prepared.backward(nn.functional.cross_entropy(model(x), y))
            optimizers[0].step()
        return len(batches)

    def by_hand(batches: lockstep.LoadedEpoch | list[torch.Tensor]) -> int:
        for x, y in batches:
            optimizers[1].zero_grad()
            explicit.backward(nn.functional.cross_entropy(other(x), y), len(y))
            optimizers[1].step()
        return len(batches)

    sides = {
        f"{size}_prepared": lambda: with_prepare(loader),
        f"{size}_explicit": lambda: by_hand(own_loader.epoch(0)),
        f"{size}_prepared_alone": lambda: with_prepare([ready] * len(loader)),
        f"{size}_explicit_alone": lambda: by_hand([ready] * len(loader)),
    }
    race_in_turns(sides, rounds)


def loading(rows: int, workers: int, kind: type[TensorDataset] = Samples) -> None:
    data = data_for(500 * rows // ROWS, 16, kind)
    whole = DataLoader(data, rows * world.size, shuffle=True, num_workers=workers)
    _, ours = lockstep.prepare(nn.Linear(1, 1), whole)
    sampler: DistributedSampler[int] = DistributedSampler(data, world.size, world.rank)
    theirs = DataLoader(data, rows, sampler=sampler, num_workers=workers)
    name = f"{kind.__name__}_{rows}_{workers}"
    sides = {name: lambda: sum(1 for _ in ours), f"{name}_peer": lambda: sum(1 for _ in theirs)}
    race_in_turns(sides, 9 if workers or rows > ROWS else 31)


if __name__ == "__main__":
    tiny = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 10))
    steps("tiny", tiny, data_for(100, 16), 31)
    steps("large", make_mlp(), data_for(3, 784), 15)
    for each in (8, 0), (256, 0), (8, 1):
        loading(*each)
    for count in 8, 256:
        loading(count, 0, TensorDataset)
