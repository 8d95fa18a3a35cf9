"""A job's ranks, and what governs their waits and their end."""

from __future__ import annotations

import contextlib
import datetime
import math
import multiprocessing
import os
import random
from collections.abc import Iterator
from types import TracebackType
from typing import Any, Self

import numpy as np
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store

import lockstep_backend
from lockstep import _core
from lockstep._comm import jobs
from lockstep._comm.group import Group
from lockstep._comm.profile import Profile, RankProfile
from lockstep._support import runtime
from lockstep._support.arguments import as_seed
from lockstep._support.errors import ArgumentError, Error, raise_locally
from lockstep._support.signatures import checked
from lockstep_backend import torch_internals

Seconds = float | datetime.timedelta

_DEFAULT_TIMEOUT = 600

_open: list[World] = []


def _seconds(time: Seconds) -> float:
    return time.total_seconds() if isinstance(time, datetime.timedelta) else float(time)


def _place_in_process_group() -> tuple[Store, int, int] | None:
    """Ranks that no launcher has started, as by `mp.spawn`, are known to their group alone."""
    if not dist.is_initialized() or _core.was_started_by_launcher(dist.get_world_size()):
        return None
    return torch_internals.default_store(), dist.get_rank(), dist.get_world_size()


class World(Group):
    """All the ranks of a job. Making one is collective; do it once, at the top of the program.

    Under `lockstep run`, torchrun, `accelerate launch` or `srun` it joins the other ranks, and so
    it does beside a process group that exists already. A lone process or a notebook is a world of
    one. It picks this rank's GPU, and makes that the current device.

    It lasts until `close`, the end of a `with` block, or the end of the process. A process that
    ends with status 0 waits for the other ranks to finish. An uncaught exception or another status
    ends the whole job. Beside `init_process_group("lockstep")` the two share one job, which has the
    options of the first and ends with the last.

    >>> with lockstep.World() as alone:
    ...     alone.rank, alone.size
    (0, 1)

    Args:
        timeout: How long a rank waits for the others in one call before it raises. The default is
            `lockstep run --timeout` or `LOCKSTEP_TIMEOUT`, or else ten minutes.
        threads: PyTorch's thread count. The default is the one that you chose, or else this rank's
            share of the cores.
        share_gpus: Lets several ranks use one GPU, where there are more ranks than GPUs.
        gpu: The index of this rank's GPU, among those that it sees. The default is its local rank.
        store: With `rank` and `size`: joins the ranks through it, whatever has started them.
    """

    @checked
    def __init__(
        self,
        *,
        timeout: Seconds | None = None,
        threads: int | None = None,
        share_gpus: bool = False,
        gpu: int | None = None,
        store: Store | None = None,
        rank: int | None = None,
        size: int | None = None,
    ) -> None:
        if store is not None and rank is not None and size is not None:
            given: tuple[Store, int, int] | None = (store, rank, size)
        elif store is None and rank is None and size is None:
            given = _place_in_process_group()
        else:
            raise ArgumentError("expected all of store, rank and size or none, got some.")
        seconds = None if timeout is None else _seconds(timeout)
        if (
            seconds is None
            and multiprocessing.parent_process()
            and "LOCKSTEP_TIMEOUT" not in os.environ
        ):
            # The core soon gives up on ranks that no launcher has started, but `mp.spawn` is one.
            seconds = _DEFAULT_TIMEOUT
        world = jobs.of_process_groups() if store is None else None
        world = world or _core.World(given, seconds, locals(), "")
        if store is None:
            jobs.of_worlds.append(world)
        super().__init__(world.group())
        self._world: _core.World | None = world
        # A store that is written in Python has to outlive the core's use of it.
        self._store = store
        _open.append(self)
        self._node_index, self._node_count = world.nodes()
        lockstep_backend.spare_workers()
        if self.size > 1:
            runtime.note_other_ranks()
        if self.device.type == "cuda":
            # Also runs what PyTorch has put off, such as a seed, which would replace a later one.
            torch.cuda.set_device(self.device)

    @property
    def local_rank(self) -> int:
        """This process's place among the ranks on its machine."""
        return self.node.rank

    @property
    def local_size(self) -> int:
        """The number of ranks on this machine."""
        return self.node.size

    @property
    def node_index(self) -> int:
        """This machine's place among the job's machines."""
        return self._node_index

    @property
    def node_count(self) -> int:
        """The number of machines."""
        return self._node_count

    @checked
    def seed_per_rank(self, seed: int) -> None:
        """Seeds PyTorch, `random` and NumPy with a repeatable stream of this rank's own.

        Ranks then draw different dropout masks. Rank 0 gets the stream of `torch.manual_seed`, so
        a model that is built next and given to `DataParallel` starts the same at any world size.
        """
        if self._world is None:
            raise_locally("seed_per_rank", "the World is closed. Make a new one.")
        self._world.seed_per_rank(as_seed(seed))
        random.seed(torch.initial_seed())
        np.random.seed(torch.initial_seed() % 2**32)

    def profile(self, *, label: str = "") -> Profile:
        """Collective. Where the time of the newest steps went, as `lockstep run --profile` says.

        Without that option, measuring starts with the first call. It does not wait for the GPU.

        >>> world.profile().slowest_rank is None
        True
        """
        if self._world is None:
            raise_locally("profile", "the World is closed. Make a new one.")
        fields = self._world.profile(label)
        return Profile([RankProfile(**rank) for rank in fields.pop("ranks")], **fields)

    def close(self) -> None:
        """Waits for the other ranks to finish. Its groups then refuse calls."""
        world, self._world = self._world, None
        _open[:] = [other for other in _open if other is not self]
        if world in jobs.of_worlds:
            jobs.of_worlds.remove(world)
        if world is not None:
            world.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        # A rank that has failed must not wait for the others.
        if error is None:
            self.close()


def current_world(**options: Any) -> World:
    """The newest open `World`, or else a new one with these options."""
    return _open[-1] if _open else World(**options)


@contextlib.contextmanager
def failing_together(group: Group, operation: str) -> Iterator[None]:
    """The other ranks learn of an exception in the block in their next collective call."""
    try:
        yield
    except Exception as error:
        with contextlib.suppress(Error):
            group._core.fail_all(operation, runtime.summarize(error), "")
        raise


@contextlib.contextmanager
@checked
def rank_zero_first(group: Group | None = None) -> Iterator[None]:
    """Collective. Rank 0 runs the block, and then the others do, for as long as that takes.

    It is for downloading and preprocessing, of which the others then find the cached result. If
    the block raises on a rank, the others raise too. The default group is the `World` that
    `prepare` would take. For machines that share no files, pass `world.node`.

    >>> with lockstep.rank_zero_first(world):
    ...     pass  # Download the data set.
    """
    group = group or current_world()
    with LongWait(group, math.inf):
        if group.rank != 0:
            group.barrier(label="rank_zero_first")
        with failing_together(group, "rank_zero_first"):
            yield
        if group.rank == 0:
            group.barrier(label="rank_zero_first")
        group.barrier(label="rank_zero_first")


class LongWait:
    """Within its `with` block, this rank's waits neither warn nor time out before `limit`.

    >>> with lockstep.LongWait(world, limit=2 * 3600):
    ...     if world.rank == 0:
    ...         pass  # Prepare the data set.
    ...     world.barrier()
    """

    @checked
    def __init__(self, group: Group, limit: Seconds) -> None:
        self._group = group
        self._limit = _seconds(limit)

    def __enter__(self) -> Self:
        self._core: _core.LongWait | None = _core.LongWait(self._group._core, self._limit)
        return self

    def __exit__(self, *exception: object) -> None:
        self._core = None


class StopSignal:
    """While it lives, SIGTERM and a first Ctrl-C do not end this process, but ask the job to stop.

    Whoever sends SIGTERM usually sends SIGKILL a little later, so ask in every step.

    >>> with lockstep.StopSignal(world) as stop:
    ...     stop.requested()
    False
    """

    @checked
    def __init__(self, group: Group) -> None:
        self._core: _core.StopSignal | None = _core.StopSignal(group._core)

    def requested(self, *, label: str = "") -> bool:
        """Collective. Whether any rank has had either, which all learn in the same call."""
        if self._core is None:
            raise_locally("StopSignal.requested", "its `with` block has ended. Ask within it.")
        return self._core.requested(label)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._core = None
