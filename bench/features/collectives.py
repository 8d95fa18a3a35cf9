"""The collectives of `World` and of the back end, and the gathers of Python's values."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import lockstep
from features.registry import PYTORCHS, Sides, device, feature, world

ours = dist.new_group(backend="lockstep")
FLOATS = 1_000, 838_861
"""Ten times the larger size is 32 MiB."""


class Buffers:
    """A call leaves its result in `whole` or in `part`."""

    def __init__(self, floats: int) -> None:
        each = floats // world.size
        self.source = torch.rand(world.size, each, device=device, generator=seeded())
        self.whole, self.part = self.source.clone(), self.source[0].clone()
        self.sources, self.parts = list(self.source), list(self.whole)


def seeded() -> torch.Generator:
    return torch.Generator(device).manual_seed(world.rank)


def on_root(parts: list[Tensor]) -> list[Tensor] | None:
    return parts if world.rank == 0 else None


def exchange(b: Buffers, group: Any) -> None:
    if world.rank == 0:
        dist.send(b.source, 1, group)
    elif world.rank == 1:
        dist.recv(b.whole, 0, group)


def exchange_in_world(b: Buffers) -> None:
    if world.rank == 0:
        world.send(b.source, 1)
    elif world.rank == 1:
        world.recv(b.whole, 0)


Call = Callable[[Buffers, Any], object]
IN_PYTORCH: dict[str, Call] = {
    "all_reduce": lambda b, g: dist.all_reduce(b.whole, group=g),
    "reduce": lambda b, g: dist.reduce(b.whole, 0, group=g),
    "broadcast": lambda b, g: dist.broadcast(b.whole, 0, g),
    "all_gather": lambda b, g: dist.all_gather_into_tensor(b.whole.view(-1), b.part, g),
    "all_gather, list": lambda b, g: dist.all_gather(b.parts, b.part, g),
    "gather": lambda b, g: dist.gather(b.part, on_root(b.parts), 0, g),
    "scatter": lambda b, g: dist.scatter(b.part, on_root(b.sources), 0, g),
    "reduce_scatter": lambda b, g: dist.reduce_scatter_tensor(b.part, b.source.view(-1), group=g),
    "reduce_scatter, list": lambda b, g: dist.reduce_scatter(b.part, b.sources, group=g),
    "all_to_all": lambda b, g: dist.all_to_all_single(b.whole, b.source, group=g),
    "all_to_all, list": lambda b, g: dist.all_to_all(b.parts, b.sources, g),
    "send": exchange,
}
IN_WORLD: dict[str, tuple[str, Callable[[Buffers], object]]] = {
    "all_reduce": ("all_reduce", lambda b: world.all_reduce(b.whole)),
    "all_reduce_async": ("all_reduce", lambda b: world.all_reduce_async(b.whole).wait()),
    "reduce": ("reduce", lambda b: world.reduce(b.whole)),
    "broadcast": ("broadcast", lambda b: world.broadcast(b.whole)),
    "all_gather_into": ("all_gather", lambda b: world.all_gather_into(b.whole, b.part)),
    "all_gather_ragged": ("all_gather, list", lambda b: world.all_gather_ragged(b.part)),
    "gather": ("gather", lambda b: world.gather(b.part)),
    "scatter": ("scatter", lambda b: world.scatter(b.source)),
    "reduce_scatter": ("reduce_scatter", lambda b: world.reduce_scatter(b.source)),
    "all_to_all": ("all_to_all", lambda b: world.all_to_all(b.source)),
    "all_to_all_ragged": ("all_to_all, list", lambda b: world.all_to_all_ragged(b.sources)),
    "send": ("send", exchange_in_world),
}


def on_back_ends(name: str, floats: int) -> Sides:
    def side(buffers: Buffers, group: Any) -> list[Tensor]:
        IN_PYTORCH[name](buffers, group)
        # Gloo's reduce leaves partial results on the other ranks.
        return [] if name == "reduce" and world.rank > 0 else [buffers.whole, buffers.part]

    return partial(side, Buffers(floats), ours), partial(side, Buffers(floats), None)


def in_world(name: str, floats: int) -> Sides:
    (twin, call), buffers = IN_WORLD[name], Buffers(floats)

    def side() -> None:
        call(buffers)

    return side, partial(IN_PYTORCH[twin], buffers, None)


for each in IN_PYTORCH:
    goal = 3 if each.startswith(("all_gather", "all_to_all")) else 1
    feature(f"back end: {each}, {{}} floats", PYTORCHS, *FLOATS, goal)(partial(on_back_ends, each))
for each in IN_WORLD:
    feature(f"World.{each}, {{}} floats", PYTORCHS, *FLOATS)(partial(in_world, each))


def gathers(make_item: Callable[[int], object], count: int) -> Sides:
    own = [make_item(index) for index in range(world.rank, count, world.size)]

    def pickled() -> list[object]:
        parts: list[Any] = [None] * world.size
        dist.all_gather_object(parts, own)
        return [item for part in parts for item in part]

    return partial(lockstep.gather_concatenated, world, own), pickled


ITEMS: dict[str, Callable[[int], object]] = {
    "ints": lambda index: index * 7,
    "floats": lambda index: index / 7,
    "strings": lambda index: f"the answer to question {index}",
    "small dicts": lambda index: {"id": index, "label": f"c{index % 9}", "score": index / 7},
    "lists of tokens": lambda index: list(range(index, index + 5 + index % 17)),
}
for each, make in ITEMS.items():
    feature(f"gather of {{}} {each}", "all_gather_object", 33, 20_001, 1.2)(partial(gathers, make))


@feature("gather of {} tensors", "all_gather_object", 33, 301, 1.2)
def _(count: int) -> Sides:
    own = [torch.full((i % 5, 4), i, device=device) for i in range(world.rank, count, world.size)]

    def pickled() -> list[Tensor]:
        parts: list[Any] = [None] * world.size
        # A pickled tensor would come back on its sender's GPU.
        dist.all_gather_object(parts, [tensor.cpu() for tensor in own])
        return [tensor.to(device) for part in parts for tensor in part]

    return partial(lockstep.gather_concatenated, world, own), pickled


@feature("gather_by_id of {} rows", "all_gather_object, sort", 33, 20_001)
def _(count: int) -> Sides:
    ids = torch.arange(world.rank, count, world.size)
    rows = ids.to(device).view(-1, 1).repeat(1, 10).float()

    def sorted_rows() -> Tensor:
        parts: list[Any] = [None] * world.size
        dist.all_gather_object(parts, (ids, rows.cpu()))
        all_ids, all_rows = (torch.cat(column) for column in zip(*parts, strict=True))
        return all_rows[all_ids.argsort()].to(device)

    return partial(lockstep.gather_by_id, world, ids, rows), sorted_rows
