"""Training steps on GPUs, beside DDP, for the GPU kit:  lockstep run python gpu_steps.py [SHRINK]

SHRINK divides the models' sizes, for mock GPUs.
"""

import copy
import math
import os
import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn

import lockstep

Step = Callable[[], Tensor]


def mlp(shrink: int) -> tuple[nn.Module, Tensor]:
    width = 2048 // shrink**2
    hidden = [layer for n in (784, width, width) for layer in (nn.Linear(n, width), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Linear(width, 10)), torch.randn(32, 784)


def transformer(shrink: int) -> tuple[nn.Module, Tensor]:
    """BERT base's encoder, on 16 texts of 128 tokens."""
    width, tokens = 768 // shrink**2, 128 // shrink**2
    layers = [
        nn.TransformerEncoderLayer(width, 12, 4 * width, dropout=0, batch_first=True)
        for _ in range(12 // shrink)
    ]
    head = nn.Flatten(), nn.Linear(width * tokens, 10)
    return nn.Sequential(*layers, *head), torch.randn(16, tokens, width)


def make_step(way: str, model: nn.Module, inputs: Tensor, labels: Tensor) -> Step:
    optimizer: torch.optim.Optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)
    parallel = lockstep.DataParallel(model, world) if way.startswith("Lockstep") else None
    if parallel and way == "Lockstep, sharded":
        optimizer = lockstep.ShardedOptimizer(
            parallel, model.parameters(), torch.optim.AdamW, lr=1e-6
        )
    if way.startswith("DDP"):
        group = nccl if way == "DDP" else None
        model = nn.parallel.DistributedDataParallel(
            model, process_group=group, gradient_as_bucket_view=True
        )

    def step() -> Tensor:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = nn.functional.cross_entropy(model(inputs), labels)
        if parallel:
            parallel.backward(loss, len(labels))
        else:
            torch.autograd.backward(loss)
        optimizer.step()
        return loss

    return step


def seconds_of(step: Step, count: int) -> float:
    torch.cuda.synchronize()
    world.barrier()
    start = time.perf_counter()
    for _ in range(count):
        step()
    torch.cuda.synchronize()
    return world.all_reduce((time.perf_counter() - start) / count, "max")


def compare(make: Callable[[int], tuple[nn.Module, Tensor]], shrink: int) -> None:
    torch.manual_seed(0)
    model, inputs = make(shrink)
    batch = inputs.to(world.device), torch.randint(10, inputs.shape[:1]).to(world.device)
    ways = "Lockstep", "Lockstep, sharded", "DDP", "DDP on our back end", "no communication"
    steps = {way: make_step(way, copy.deepcopy(model).to(world.device), *batch) for way in ways}
    losses = {way: [step() for _ in range(3)][-1].item() for way, step in steps.items()}
    if not all(math.isclose(loss, losses["DDP"], rel_tol=0.01) for loss in losses.values()):
        sys.exit(f"{make.__name__}: expected one loss, got {losses}")
    # The ways take turns, so that a change of the GPU's clock meets them all.
    rounds, count = (5, 10 if world.size == 1 else 2) if shrink == 1 else (1, 1)
    turns = [[seconds_of(step, count) for step in steps.values()] for _ in range(rounds)]
    medians = map(statistics.median, zip(*turns, strict=True))
    times = "; ".join(f"{way} {s * 1e3:.2f} ms" for way, s in zip(ways, medians, strict=True))
    if world.rank == 0:
        print(f"figure a step of the {make.__name__}: {times}", flush=True)


if __name__ == "__main__":
    dist.init_process_group("lockstep")
    world = lockstep.World()
    # NCCL refuses two ranks on one GPU unless it takes them for two hosts.
    if world.size > torch.cuda.device_count():
        os.environ.update(NCCL_HOSTID=str(world.rank), NCCL_SOCKET_IFNAME="lo")
    nccl = dist.new_group(backend="nccl")
    for each in mlp, transformer:
        compare(each, int(sys.argv[1]) if len(sys.argv) > 1 else 1)
    dist.destroy_process_group()
