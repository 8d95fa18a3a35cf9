"""Makes a plain `compute()` of torchmetrics merge the ranks' states as `compute_all` does.

Beside a `World` alone it would score one rank's samples, and on the back end some of its metrics
need equally many on each rank.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Iterator
from typing import Any

from lockstep import _core
from lockstep._comm import jobs
from lockstep._comm.group import Group
from lockstep._metrics import torchmetrics
from lockstep_backend.imports import when_imported

_merges = contextvars.ContextVar("merges", default=True)


@contextlib.contextmanager
def unmerged() -> Iterator[None]:
    """Within it, each rank's `compute()` scores only what that rank has seen."""
    before = _merges.set(False)
    try:
        yield
    finally:
        _merges.reset(before)


def _share_job() -> _core.World | None:
    """A new owner of the job that spans the world; None where Lockstep has no such job."""
    return jobs.of_worlds[-1].share() if jobs.of_worlds else jobs.of_process_groups()


def _adapt(module: Any) -> None:
    plain = module.Metric.sync

    @functools.wraps(plain)
    def sync(
        metric: Any,
        dist_sync_fn: Any = None,
        process_group: Any = None,
        should_sync: bool = True,
        distributed_available: Any = None,
    ) -> None:
        should_sync = should_sync and _merges.get()
        is_default = (
            dist_sync_fn is process_group is distributed_available is None
            and metric.process_group is None
            and metric.distributed_available_fn is module.jit_distributed_available
        )
        if should_sync and is_default and not metric._is_synced and (job := _share_job()):
            with contextlib.closing(job):
                if (group := Group(job.group())).size > 1:
                    torchmetrics.synchronize(metric, group)
                    return
        plain(metric, dist_sync_fn, process_group, should_sync, distributed_available)

    module.Metric.sync = sync


when_imported("torchmetrics.metric", _adapt)
