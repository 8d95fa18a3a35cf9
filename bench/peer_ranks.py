"""PyTorch's side of the contests between ranks:  torchrun peer_ranks.py WORK FOLDER"""

import os
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from protocol import (
    IMAGES,
    Tensor,
    answer_of_gather,
    dist,
    end_rank,
    load_batch,
    load_mlp,
    load_records,
    race,
    torch,
)


def race_sums(name: str, sum_in_place: Callable[[Tensor], object], most_calls: int) -> None:
    def sum_often(values: Tensor, calls: int) -> float:
        for _ in range(calls):
            sum_in_place(values)
        return 0.0

    for power in range(3, 27):
        values = torch.full((2**power // 4,), dist.get_rank() + 1.0)
        sum_in_place(values)
        if not values.eq(sum(range(dist.get_world_size() + 1))).all():
            raise SystemExit(f"{name}'s sum of {2**power} bytes is wrong")
        calls = max(1, min(most_calls, most_calls * 2**18 // 2**power))
        work = partial(sum_often, values, calls)
        race(f"all_reduce_{2**power}_{name}", work, 9, warm_ups=1, calls=calls)


def gloo(_: Path) -> None:
    race_sums("gloo", dist.all_reduce, 16)


def deepspeed(_: Path) -> None:
    """Its sum in shared memory, which it compiles on first use."""
    os.environ["LOCAL_SIZE"] = str(dist.get_world_size())
    os.environ["DS_ACCELERATOR"] = "cpu"
    os.environ["TORCH_EXTENSIONS_DIR"] = f"{sys.prefix}/extensions"
    builder = import_module("deepspeed.ops.op_builder.cpu").ShareMemCommBuilder()
    builder.load().initialize(dist.get_world_size(), dist.get_rank())
    dist.barrier()
    # It would leave its buffers behind.
    own = f"deepspeed_allreduce_buffer_*_{os.environ['MASTER_PORT']}_{dist.get_rank()}"
    for buffer in Path("/dev/shm").glob(own):
        buffer.unlink()
    race_sums("deepspeed", torch.ops.deepspeed.inference_all_reduce_.default, 256)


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

    def work() -> float:
        parts: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(parts, own)
        return answer_of_gather([record for part in parts for record in part])

    race("gather_objects", work, 3, warm_ups=1)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    works = {work.__name__: work for work in (gloo, deepspeed, mlp, gather)}
    works[sys.argv[1]](Path(sys.argv[2]))
    end_rank()
