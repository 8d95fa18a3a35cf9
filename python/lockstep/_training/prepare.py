"""Makes a script for one GPU give the same result on any number of ranks."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from lockstep import _core
from lockstep._comm.gather import gather_by_rank
from lockstep._comm.world import World, current_world
from lockstep._support import generators
from lockstep._support.arguments import as_model
from lockstep._support.errors import ArgumentError, raise_locally, type_name
from lockstep._support.generators import seed_of
from lockstep._support.sharded_models import sharded_modules
from lockstep._support.signatures import collective
from lockstep._training import fillers, ownership
from lockstep._training.batch_norm import synchronize_averages_of, synchronize_batch_norm
from lockstep._training.data_parallel import DataParallel
from lockstep._training.loading import same_data
from lockstep._training.loading.global_batches import GlobalBatches, Split, sampler_of
from lockstep._training.loading.indexed_batches import IndexedBatches
from lockstep._training.loading.prepared_loader import PreparedLoader
from lockstep._training.loading.streamed_batches import StreamedBatches
from lockstep._training.offloading.offload import Offload, offload_if


def prepare(
    model: nn.Module,
    *loaders: DataLoader[Any],
    world: World | None = None,
    shares: Sequence[float] = (),
    keep_step: bool = False,
    check_data: bool = True,
    offload: Offload = False,
    **options: Any,
) -> Any:
    """Collective. Returns a `DataParallel` for the model, and a `PreparedLoader` for each loader.

    It puts the model on this rank's device, synchronises its batch norm, and gives every rank but
    the first a random stream of its own. A loader's batch size stays that of all ranks together.
    Go on calling the model, and write `parallel.backward(loss)` for `loss.backward()`. Without
    loaders, it returns the `DataParallel` alone.

    >>> model = torch.nn.Linear(4, 3)
    >>> data = torch.utils.data.TensorDataset(torch.randn(10, 4), torch.randint(3, (10,)))
    >>> parallel, loader = lockstep.prepare(model, torch.utils.data.DataLoader(data, 4))
    >>> optimizer = torch.optim.AdamW(model.parameters())
    >>> for x, y in loader:
    ...     optimizer.zero_grad()
    ...     _ = parallel.backward(torch.nn.functional.cross_entropy(model(x), y))
    ...     optimizer.step()

    Args:
        world: By default the newest open `World`, or else a new one. It is `parallel.world`.
        shares: One positive number for each rank, in proportion to which a batch is split.
        keep_step: Gives a rank without rows a filler under `no_grad` too, for a loop that makes a
            collective call for each batch.
        check_data: Compares some samples between the ranks, and raises if they differ.
        offload: True, or a dict of `offload`'s options, keeps the frozen weights on the host.
        options: Those of `DataParallel`.
    """
    world = current_world() if world is None else world
    config_lines = _prepare(world, model, loaders, shares, offload is not False, options)
    config_lines.append(f"check_data={check_data} and offload={offload is not False}")
    own_seed = seed_of(generators.get_states([torch.default_generator]))
    seed = _require_same(world, config_lines, own_seed)

    sources: list[GlobalBatches] = []
    for number, loader in enumerate(loaders):
        parts = _core.Shares(world._core, loader.batch_size or 1, list(map(float, shares)), "")
        split = Split(world, parts, seed_of(seed, number))
        if isinstance(loader.dataset, IterableDataset):
            sources.append(StreamedBatches(loader, split, checks_data=check_data))
            continue
        sources.append(IndexedBatches(loader, split))
        if check_data and world.size > 1:
            same_data.require_same_samples(world, loader, "prepare")

    offload_if(model, world, offload)
    # FSDP2 has placed its shards already, and may keep them on the host.
    if not (is_sharded := bool(sharded_modules(model))):
        model.to(world.device)
    layers = [weakref.ref(model.get_submodule(n)) for n in synchronize_batch_norm(model, world)]
    if layers and world.size > 1:
        synchronize_averages_of(model, world)
    parallel = DataParallel(model, world, **options)
    parallel._core.refuse_local_backward()
    parallel._watch = watch = fillers.Watch(model, has_loaders=bool(loaders) and world.size > 1)
    ownership.check_optimizers()
    if world.rank > 0:
        world.seed_per_rank(seed)

    def needs_filler() -> bool:
        return (
            keep_step or is_sharded or any(getattr(layer(), "training", False) for layer in layers)
        )

    prepared = [PreparedLoader(source, watch, needs_filler) for source in sources]
    return (parallel, *prepared) if loaders else parallel


@collective
def _prepare(
    world: World,
    model: nn.Module,
    loaders: Any,
    shares: Sequence[float],
    offloads: bool,
    options: Any,
) -> list[str]:
    """Checks the arguments, now that the ranks are known. Returns what they must have in common."""
    if unknown := options.keys() - DataParallel.__init__.__annotations__.keys():
        raise ArgumentError(f"expected an option of DataParallel, got `{min(unknown)}`. Remove it.")
    as_model(model, allows_meta=offloads, allows_shards=True)
    own_shares = f"the shares {[float(share) for share in shares]}"
    return [own_shares, f"{len(loaders)} loaders", *map(_describe, loaders)]


def _describe(loader: object) -> str:
    """What the ranks' loaders must have in common. Refuses one whose batches cannot be split."""
    if not isinstance(loader, DataLoader):
        remedy = (
            "An optimizer or a scheduler needs no preparing, so leave it out."
            if hasattr(loader, "step")
            else "Pass the script's own loaders after the model, each of them once."
        )
        raise ArgumentError(
            f"expected a torch.utils.data.DataLoader, got {type_name(loader)}. {remedy}"
        )
    if type(loader).__iter__ is not DataLoader.__iter__:
        raise ArgumentError(
            f"expected PyTorch's own way of loading, got a {type(loader).__name__} with another "
            "__iter__. Pass a plain DataLoader of its data set."
        )
    sampler = sampler_of(loader)
    if loader.batch_sampler is None and not isinstance(sampler, BatchSampler):
        raise ArgumentError(
            "expected a loader that makes the batches, got one with batch_size=None, whose batches "
            "cannot be split. Have the data set give single samples, and set a batch_size."
        )
    inner = getattr(sampler, "sampler", None)
    if isinstance(inner, DistributedSampler) and inner.num_replicas > 1:
        raise ArgumentError(
            "expected a loader of the whole data set, got one with a DistributedSampler. Remove "
            "that, and give the loader the batch size of all ranks together."
        )
    try:
        size = str(len(loader.dataset))  # type: ignore[arg-type]
    except TypeError:  # A chain of streams has a __len__ that raises.
        size = "any number of"
    return (
        f"a loader of {size} samples with batch_size={loader.batch_size}, "
        f"drop_last={loader.drop_last} and num_workers={loader.num_workers}"
    )


def _require_same(world: World, config_lines: list[str], own_seed: int) -> int:
    """Collective. Returns rank 0's seed."""
    (expected, seed), *others = gather_by_rank(
        world, (config_lines, str(own_seed)), label="prepare"
    )
    for rank, (theirs, _) in enumerate(others, 1):
        for ours, line in zip(expected, theirs, strict=False):
            if ours != line:
                cause = f"expected {ours}, as on rank 0, got {line} on rank {rank}."
                raise_locally(
                    "prepare", f"{cause} Give every rank the whole data, and equal options."
                )
    return int(seed)
