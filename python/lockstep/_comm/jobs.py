"""The job that a process's `World`s and process groups share."""

from __future__ import annotations

from torch._C._distributed_c10d import Backend

from lockstep import _core

of_worlds: list[_core.World] = []
"""The job of each open `World`. A process group joins that job in place of starting its own."""

backends: dict[Backend, bool] = {}
"""Maps each back end to whether its job spans the world. An open one must not be destroyed."""


def of_process_groups() -> _core.World | None:
    """A new owner of the job that spans the world, if a process group is open in such a job."""
    jobs = (_core.job_of(backend) for backend, spans_world in backends.items() if spans_world)
    return next(filter(None, jobs), None)
