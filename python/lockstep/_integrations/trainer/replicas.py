"""What the ranks' copies of a model share while it is trained, and what each has of its own."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, Literal

import torch
from torch import nn

from lockstep._comm.gather import gather_by_rank
from lockstep._comm.world import World
from lockstep._support.generators import seed_of
from lockstep._training.batch_norm import desynchronize_batch_norm, synchronize_batch_norm
from lockstep._training.data_parallel import Buffers, DataParallel


@contextlib.contextmanager
def replicated(
    model: nn.Module, world: World, args: Any, sync_batch_norm: bool | Literal["node"]
) -> Iterator[DataParallel | None]:
    """Collective. A lone process needs no `DataParallel`, and may spread its model over GPUs."""
    if world.size == 1:
        yield None
        return
    group = world.node if sync_batch_norm == "node" else world
    buffers = Buffers.checked if group.size == world.size else Buffers.local
    if args.ddp_broadcast_buffers or not sync_batch_norm:
        buffers = Buffers.local if args.ddp_broadcast_buffers is False else Buffers.broadcast
    options = {"bucket_bytes": args.ddp_bucket_cap_mb << 20} if args.ddp_bucket_cap_mb else {}
    try:
        if sync_batch_norm:
            synchronize_batch_norm(model, group)
        yield DataParallel(model, world, buffers=buffers, **options)
    finally:
        if sync_batch_norm:
            desynchronize_batch_norm(model)


def separate_random_streams(world: World, step: int) -> None:
    """Collective. Reseeds each rank whose stream is that of a lower one, for its own dropout masks.

    transformers seeds all ranks alike, and its checkpoints hold such streams too.
    """
    seeds = gather_by_rank(world, str(torch.initial_seed()))
    if seeds[world.rank] in seeds[: world.rank]:
        world.seed_per_rank(seed_of(seeds[0], step, torch.get_rng_state().numpy().tobytes()))
