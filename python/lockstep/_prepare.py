"""Makes a script for one GPU give the same result on any number of ranks."""

# ruff: noqa: ANN401

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from lockstep import _core, _fillers, _generators, _ownership, _same_data
from lockstep._arguments import as_model, as_module
from lockstep._batch_norm import synchronize_batch_norm
from lockstep._data_loader import seed_of
from lockstep._data_parallel import DataParallel
from lockstep._errors import Refusal, refuse, refusing, type_name
from lockstep._gather import gather_by_rank
from lockstep._global_batches import GlobalBatches, Split, sampler_of
from lockstep._indexed_batches import IndexedBatches
from lockstep._prepared_loader import PreparedLoader
from lockstep._signatures import require_types
from lockstep._streamed_batches import StreamedBatches
from lockstep._world import World, current_world


def prepare(
    model: nn.Module,
    *loaders: DataLoader[Any],
    world: World | None = None,
    shares: Sequence[float] = (),
    keep_step: bool = False,
    check_data: bool = True,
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
        options: Those of `DataParallel`.
    """
    given, world = world, world if isinstance(world, World) else current_world()
    with refusing(world, "prepare"):
        require_types(prepare, {"world": given, "shares": shares}.items())
        if unknown := options.keys() - DataParallel.__init__.__annotations__.keys():
            raise Refusal(f"expected an option of DataParallel, got `{min(unknown)}`. Remove it.")
        as_model(as_module(model))
        facts = [f"the shares {[float(share) for share in shares]}", f"check_data={check_data}"]
        facts += [f"{len(loaders)} loaders", *(_describe(loader) for loader in loaders)]
    own_seed = seed_of(_generators.get_states([torch.default_generator]))
    seed = _require_same(world, facts, own_seed)

    sources: list[GlobalBatches] = []
    for number, loader in enumerate(loaders):
        parts = _core.Shares(world._core, loader.batch_size or 1, list(map(float, shares)), "")
        split = Split(world, parts, seed_of(seed, number))
        if isinstance(loader.dataset, IterableDataset):
            sources.append(StreamedBatches(loader, split, checks_data=check_data))
            continue
        sources.append(IndexedBatches(loader, split))
        if check_data and world.size > 1:
            _same_data.require_same_samples(world, loader, "prepare")

    model.to(world.device)
    layers = [weakref.ref(model.get_submodule(n)) for n in synchronize_batch_norm(model, world)]
    parallel = DataParallel(model, world, **options)
    parallel._core.refuse_plain_backward()
    parallel._watch = watch = _fillers.Watch(model, has_loaders=bool(loaders) and world.size > 1)
    _ownership.check_optimizers()
    if world.rank > 0:
        world.seed_per_rank(seed)

    def needs_filler() -> bool:
        return keep_step or any(getattr(layer(), "training", False) for layer in layers)

    prepared = [PreparedLoader(source, watch, needs_filler) for source in sources]
    return (parallel, *prepared) if loaders else parallel


def _describe(loader: object) -> str:
    """What the ranks' loaders must have in common. Refuses one whose batches cannot be split."""
    if not isinstance(loader, DataLoader):
        remedy = (
            "An optimizer or a scheduler needs no preparing, so leave it out."
            if hasattr(loader, "step")
            else "Pass the script's own loaders after the model, each of them once."
        )
        raise Refusal(f"expected a torch.utils.data.DataLoader, got {type_name(loader)}. {remedy}")
    if type(loader).__iter__ is not DataLoader.__iter__:
        raise Refusal(
            f"expected PyTorch's own way of loading, got a {type(loader).__name__} with another "
            "__iter__. Pass a plain DataLoader of its data set."
        )
    sampler = sampler_of(loader)
    if loader.batch_sampler is None and not isinstance(sampler, BatchSampler):
        raise Refusal(
            "expected a loader that makes the batches, got one with batch_size=None, whose batches "
            "cannot be split. Have the data set give single samples, and set a batch_size."
        )
    inner = getattr(sampler, "sampler", None)
    if isinstance(inner, DistributedSampler) and inner.num_replicas > 1:
        raise Refusal(
            "expected a loader of the whole data set, got one with a DistributedSampler. Remove "
            "that, and give the loader the batch size of all ranks together."
        )
    size = len(loader.dataset) if hasattr(loader.dataset, "__len__") else "any number of"
    return (
        f"a loader of {size} samples with batch_size={loader.batch_size}, "
        f"drop_last={loader.drop_last} and num_workers={loader.num_workers}"
    )


def _require_same(world: World, facts: list[str], own_seed: int) -> int:
    """Collective. Returns rank 0's seed."""
    (expected, seed), *others = gather_by_rank(world, (facts, str(own_seed)), label="prepare")
    for rank, (theirs, _) in enumerate(others, 1):
        for ours, fact in zip(expected, theirs, strict=False):
            if ours != fact:
                cause = f"expected {ours}, as on rank 0, got {fact} on rank {rank}."
                refuse(
                    None, "prepare", f"{cause} Give every rank the whole data, and equal options."
                )
    return int(seed)
