"""Makes `torch.distributed.init_process_group("lockstep")` work without an import.

PyTorch loads this through its entry points, in every program. So it imports Lockstep only for one
that asks for it.
"""

import datetime
import functools
import multiprocessing
import os
from collections.abc import Callable, Iterator

from lockstep_backend import torch_internals

Handler = Callable[..., Iterator[object]]

# A variable, so that it also reaches workers that are spawned.
_SPARES_WORKERS = "LOCKSTEP_SPARES_WORKERS"


def _create(options: object, _group_options: object) -> object:
    from lockstep._integrations.distributed import backend

    return backend.create(options)


def _watched(handler: Handler) -> Handler:
    @functools.wraps(handler)
    def watched(url: str, **options: datetime.timedelta) -> Iterator[object]:
        arguments = torch_internals.arguments_of_init_process_group()
        if "lockstep" not in str(arguments.get("backend")) or "timeout" not in options:
            return handler(url, **options)
        from lockstep._integrations.distributed import rendezvous

        announced = os.environ.get("WORLD_SIZE", "")
        rank, size = (arguments.get(name, -1) for name in ("rank", "world_size"))
        meeting = rendezvous.open_store(
            lambda: next(handler(url, **options)),
            rank,
            int(announced) if size < 0 and announced.isdecimal() else size,
            options["timeout"],
        )
        return iter([meeting])

    return watched


def spare_workers() -> None:
    """From now on, a loader's workers outlive a signal to the whole job, so their rank can save."""
    os.environ[_SPARES_WORKERS] = "1"
    _watch_workers()


@functools.cache
def _watch_workers() -> None:
    def wrap(set_handlers: Callable[[], None]) -> Callable[[], None]:
        def set_ours_too() -> None:
            from lockstep import _core

            set_handlers()
            _core.stop_only_for(multiprocessing.parent_process().pid)  # type: ignore[union-attr,arg-type]

        return set_ours_too

    torch_internals.wrap_worker_signals(wrap)


@functools.cache
def register() -> None:
    import torch.distributed as dist

    if _SPARES_WORKERS in os.environ:
        _watch_workers()
    if not dist.is_available():
        return
    dist.Backend.register_backend("lockstep", _create, extended_api=True, devices=["cpu", "cuda"])  # type: ignore[arg-type]
    torch_internals.wrap_rendezvous(_watched)
