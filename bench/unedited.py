"""Plain DDP and FSDP2 scripts, on a back end:  torchrun unedited.py BACKEND FOLDER"""

import sys
from importlib import import_module
from pathlib import Path

from protocol import Module, dist, end_rank, load_batch, load_mlp, race, torch


def train(name: str, model: Module) -> None:
    inputs, labels = load_batch(folder, dist.get_rank())
    # FSDP2's tensors have no fused SGD.
    fastest = {"fused" if name == "ddp" else "foreach": True}
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9, **fastest)

    def step() -> float:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()
        return float(loss.detach())

    race(f"{name}_on_{backend}", step, 21)


def shard(model: Module) -> Module:
    fully_shard = import_module("torch.distributed.fsdp").fully_shard
    for layer in model[::2]:
        fully_shard(layer)
    return fully_shard(model)


if __name__ == "__main__":
    backend, folder = sys.argv[1], Path(sys.argv[2])
    dist.init_process_group(backend)
    ddp = torch.nn.parallel.DistributedDataParallel
    train("ddp", ddp(load_mlp(folder), gradient_as_bucket_view=True))
    train("fsdp", shard(load_mlp(folder)))
    end_rank()
