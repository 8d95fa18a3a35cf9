"""Makes the back end of each process group, in a job that all of them share."""

from __future__ import annotations

import atexit
import collections
import datetime
import os
import sys
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend

import lockstep_backend
from lockstep import _core, _runtime
from lockstep._integrations import distributed

open_worlds: list[_core.World] = []
"""The jobs of the `World`s, which a process group joins in place of starting its own."""

# By whether their job has all ranks. Nothing may destroy one that is open.
_backends: dict[Backend, bool] = {}
# The groups so far, by their ranks. c10d's names come again after `destroy_process_group`.
_counts: collections.Counter[tuple[int, ...]] = collections.Counter()


def job_of_process_groups() -> _core.World | None:
    """A new owner of the job that has all ranks, if a process group is open in one."""
    jobs = (_core.job_of(backend) for backend, has_all in _backends.items() if has_all)
    return next(filter(None, jobs), None)


def _job_of_world(rank: int, size: int) -> _core.World | None:
    for world in reversed(open_worlds):
        if (world.group().rank(), world.group().size()) == (rank, size):
            return world.share()
    return None


def _has_jobs_timeout(timeout: datetime.timedelta) -> bool:
    return timeout == dist.constants.default_pg_timeout and "LOCKSTEP_TIMEOUT" in os.environ


def _start_job(options: Any, timeout: float | None) -> _core.World:  # noqa: ANN401
    current_gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    bound = getattr(getattr(options, "process_group", None), "bound_device_id", None)
    # GPU 0 is also current where the program has yet to choose.
    gpu = bound.index if bound else current_gpu or None
    place = options.store, options.group_rank, options.group_size
    job = _core.World(place, timeout, None, True, gpu, "")
    _core.adapt_to_c10d(job, current_gpu)
    if options.group_size > 1:
        _runtime.note_other_ranks()
    lockstep_backend.spare_workers()
    return job


def create(options: Any) -> Backend:  # noqa: ANN401
    """Takes c10d's `_DistributedBackendOptions`. Collective among the ranks of the new group."""
    distributed.adapt()
    rank, size = options.group_rank, options.group_size
    if dist.is_initialized():
        rank, size = dist.get_rank(), dist.get_world_size()
    ranks = list(options.global_ranks_in_group or range(size))

    job = job_of_process_groups() or _job_of_world(rank, size)
    has_all = job is not None or ranks == list(range(size))
    if job is None:
        job = _start_job(
            options, None if _has_jobs_timeout(options.timeout) else options.timeout.total_seconds()
        )
        ranks = list(range(len(ranks)))
        _counts.clear()
    return _make(job, has_all, options.group_id, ranks, options.timeout)


def split(parent: Backend, name: str, ranks: list[int], timeout: datetime.timedelta) -> Backend:
    """For `split_group`. Collective among `ranks`, which are the job's."""
    job = _core.job_of(parent)
    assert job is not None
    return _make(job, _backends[parent], name, ranks, timeout)


def _make(
    job: _core.World, has_all: bool, name: str, ranks: list[int], timeout: datetime.timedelta
) -> Backend:
    """Takes over `job`."""
    for closed in [backend for backend in _backends if not _core.is_open(backend)]:
        del _backends[closed]
    _counts[tuple(ranks)] += 1
    name = f"{name} of {ranks}, number {_counts[tuple(ranks)]}"
    try:
        backend = _core.make_backend(
            job, name, ranks, timeout.total_seconds(), _has_jobs_timeout(timeout), ""
        )
    finally:
        job.close()
    _backends[backend] = has_all
    return backend


def fsdp_module() -> str:
    """The name of the module for which FSDP2 makes the present call, if it does."""
    frame: FrameType | None = sys._getframe()
    while frame and not _runtime.describe_file(frame.f_code.co_filename)[0]:
        if frame.f_code.co_filename.endswith("_fsdp_param_group.py"):
            return getattr(frame.f_locals.get("self"), "_module_fqn", None) or ""
        frame = frame.f_back
    return ""


@atexit.register
def _close_all() -> None:
    """Their threads need the interpreter. The exit status then decides how the job ends."""
    for backend in reversed(_backends):
        _core.job_of(backend)  # An owner that is never closed.
        _core.close_backend(backend, not hasattr(sys, "last_value"))
