"""How a feature is described, and what the descriptions share."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch.distributed as dist

import lockstep

Sides: TypeAlias = tuple[Callable[[], Any], Callable[[], Any]]
"""Our call and the peer's. If ours returns anything, the peer's must return the same."""


class Feature(NamedTuple):
    work: str
    """With a place for the size."""
    peer: str
    sizes: tuple[int, ...]
    goal: float
    make_sides: Callable[[int], Sides]


FEATURES: list[Feature] = []

world = lockstep.World()
device = world.device
# The peers communicate through PyTorch's own back end for the device.
dist.init_process_group("gloo" if device.type == "cpu" else "cpu:gloo,cuda:nccl")
PYTORCHS = "Gloo" if device.type == "cpu" else "NCCL"


def feature(
    work: str, peer: str, small: int, large: int, goal: float = 1
) -> Callable[[Callable[[int], Sides]], None]:
    """Registers the function that makes both sides for `small`, `large` and ten times `large`."""
    return lambda make: FEATURES.append(Feature(work, peer, (small, large, 10 * large), goal, make))


def quietly(call: Callable[..., object], *arguments: Any, **options: Any) -> Callable[[], None]:
    """A side whose result is not compared."""

    def side() -> None:
        call(*arguments, **options)

    return side
