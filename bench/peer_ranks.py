"""PyTorch's side of the contests between ranks:  torchrun peer_ranks.py WORK FOLDER"""

import sys
from functools import partial
from pathlib import Path
from typing import Any

from protocol import IMAGES, Tensor, dist, load_batch, load_mlp, load_records, race, torch


def all_reduce(_: Path) -> None:
    def sum_often(values: Tensor, calls: int) -> float:
        for _ in range(calls):
            dist.all_reduce(values)
        return 0.0

    for power in range(3, 27):
        values = torch.full((2**power // 4,), dist.get_rank() + 1.0)
        dist.all_reduce(values)
        if not values.eq(sum(range(dist.get_world_size() + 1))).all():
            raise SystemExit(f"Gloo's sum of {2**power} bytes is wrong")
        calls = max(1, min(20, 2**22 // 2**power))
        race(f"gloo_{2**power}", partial(sum_often, values, calls), 9, warm_ups=1, calls=calls)


def mlp(folder: Path) -> None:
    inputs, labels = load_batch(folder, dist.get_rank())

    def train(name: str, **options: bool) -> None:
        model = load_mlp(folder)
        if "find_unused_parameters" in options:
            model[0].spare = torch.nn.Linear(2048, 2048)
        parallel = torch.nn.parallel.DistributedDataParallel(
            model, gradient_as_bucket_view=True, **options
        )
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9, fused=True)

        def step() -> float:
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(parallel(inputs), labels)
            loss.backward()
            optimizer.step()
            return float(loss.detach())

        race(name, step, 31)

    train("mlp_ddp", static_graph=True)
    train("mlp_unused_ddp", find_unused_parameters=True)


def gather(folder: Path) -> None:
    images = range(dist.get_rank(), IMAGES, dist.get_world_size())
    own = load_records(folder, "found", "ragged_counts", images)

    def count_boxes() -> float:
        parts: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(parts, own)
        return sum(len(record["boxes"]) for part in parts for record in part)

    race("gather_objects", count_boxes, 3, warm_ups=1)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    {"all_reduce": all_reduce, "mlp": mlp, "gather": gather}[sys.argv[1]](Path(sys.argv[2]))
    dist.destroy_process_group()
