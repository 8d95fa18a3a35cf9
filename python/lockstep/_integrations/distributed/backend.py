"""Makes the back end of each process group, in a job that all of them share."""

from __future__ import annotations

import atexit
import collections
import datetime
import os
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend

import lockstep_backend
from lockstep import _core
from lockstep._comm import jobs
from lockstep._integrations.distributed import patches
from lockstep._support import runtime
from lockstep_backend import torch_internals

# Counts the groups of each list of ranks, since c10d reuses the names of destroyed groups.
_counts: collections.Counter[tuple[int, ...]] = collections.Counter()


def _job_of_world(rank: int, size: int) -> _core.World | None:
    for world in reversed(jobs.of_worlds):
        if (world.group().rank(), world.group().size()) == (rank, size):
            return world.share()
    return None


def _has_jobs_timeout(timeout: datetime.timedelta) -> bool:
    return timeout == dist.constants.default_pg_timeout and "LOCKSTEP_TIMEOUT" in os.environ


def _start_job(options: Any, timeout: float | None) -> _core.World:
    current_gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    bound = getattr(getattr(options, "process_group", None), "bound_device_id", None)
    # GPU 0 is also current where the program has yet to choose.
    gpu = bound.index if bound else current_gpu or None
    place = options.store, options.group_rank, options.group_size
    job = _core.World(place, timeout, {"share_gpus": True, "gpu": gpu}, "")
    _core.adapt_to_c10d(job, current_gpu)
    if options.group_size > 1:
        runtime.note_other_ranks()
    lockstep_backend.spare_workers()
    return job


def create(options: Any) -> Backend:
    """Takes c10d's `_DistributedBackendOptions`. Collective among the ranks of the new group."""
    patches.adapt()
    rank, size = options.group_rank, options.group_size
    if dist.is_initialized():
        rank, size = dist.get_rank(), dist.get_world_size()
    ranks = list(options.global_ranks_in_group or range(size))

    job = jobs.of_process_groups() or _job_of_world(rank, size)
    spans_world = job is not None or ranks == list(range(size))
    if job is None:
        job = _start_job(
            options, None if _has_jobs_timeout(options.timeout) else options.timeout.total_seconds()
        )
        ranks = list(range(len(ranks)))
        _counts.clear()
    return _make(job, spans_world, options.group_id, ranks, options.timeout)


def split(parent: Backend, name: str, ranks: list[int], timeout: datetime.timedelta) -> Backend:
    """For `split_group`. Collective among `ranks`, which are the job's."""
    job = _core.job_of(parent)
    assert job is not None
    return _make(job, jobs.backends[parent], name, ranks, timeout)


def _make(
    job: _core.World, spans_world: bool, name: str, ranks: list[int], timeout: datetime.timedelta
) -> Backend:
    """Takes over `job`."""
    for closed in [backend for backend in jobs.backends if not _core.is_open(backend)]:
        del jobs.backends[closed]
    _counts[tuple(ranks)] += 1
    name = f"{name} of {ranks}, number {_counts[tuple(ranks)]}"
    try:
        backend = _core.make_backend(
            job, name, ranks, timeout.total_seconds(), _has_jobs_timeout(timeout), ""
        )
    finally:
        job.close()
    jobs.backends[backend] = spans_world
    return backend


def fsdp_module() -> str:
    """The back end adds this name to the label of a call."""
    return torch_internals.fsdp_module(lambda path: runtime.describe_file(path)[0])


@atexit.register
def _close_all() -> None:
    """A back end's threads need the interpreter. The exit status then decides how the job ends."""
    for backend in reversed(jobs.backends):
        _core.job_of(backend)  # An owner that is never closed.
        _core.close_backend(backend, not hasattr(sys, "last_value"))
