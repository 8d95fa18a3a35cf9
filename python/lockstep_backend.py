"""Makes `torch.distributed.init_process_group("lockstep")` work without an import.

PyTorch loads this through its entry points, in every program. So it imports Lockstep only for one
that asks for it.
"""

import datetime
import functools
import os
import sys
from collections.abc import Callable, Iterator
from types import FrameType

Handler = Callable[..., Iterator[object]]

# A variable, so that it also reaches workers that are spawned.
_SPARES_WORKERS = "LOCKSTEP_SPARES_WORKERS"


def _create(options: object, _group_options: object) -> object:
    from lockstep import _backend

    return _backend.create(options)


def _watched(handler: Handler) -> Handler:
    """c10d's rendezvous comes before any back end, and is not told which one it is for."""

    @functools.wraps(handler)
    def rendezvous(url: str, **options: datetime.timedelta) -> Iterator[object]:
        frame: FrameType | None = sys._getframe()
        while frame and frame.f_code.co_name != "init_process_group":
            frame = frame.f_back
        arguments = frame.f_locals if frame else {}
        if "lockstep" not in str(arguments.get("backend")) or "timeout" not in options:
            return handler(url, **options)
        from lockstep import _rendezvous

        announced = os.environ.get("WORLD_SIZE", "")
        rank, size = (arguments.get(name, -1) for name in ("rank", "world_size"))
        meeting = _rendezvous.meet(
            lambda: next(handler(url, **options)),
            rank,
            int(announced) if size < 0 and announced.isdecimal() else size,
            options["timeout"],
        )
        return iter([meeting])

    return rendezvous


def spare_workers() -> None:
    """From now on, a loader's workers outlive a signal to the whole job, so their rank can save."""
    os.environ[_SPARES_WORKERS] = "1"
    _watch_workers()


@functools.cache
def _watch_workers() -> None:
    from torch.utils.data._utils import signal_handling

    plain = signal_handling._set_worker_signal_handlers  # type: ignore[attr-defined]

    def set_handlers() -> None:
        import multiprocessing

        from lockstep import _core

        plain()
        _core.stop_only_for(multiprocessing.parent_process().pid)  # type: ignore[union-attr,arg-type]

    signal_handling._set_worker_signal_handlers = set_handlers  # type: ignore[attr-defined]


@functools.cache
def register() -> None:
    import torch.distributed as dist

    if _SPARES_WORKERS in os.environ:
        _watch_workers()
    if not dist.is_available():
        return
    dist.Backend.register_backend("lockstep", _create, extended_api=True, devices=["cpu", "cuda"])  # type: ignore[arg-type]
    handlers = getattr(sys.modules["torch.distributed.rendezvous"], "_rendezvous_handlers", {})
    for scheme in handlers.keys() & {"env", "tcp"}:
        handlers[scheme] = _watched(handlers[scheme])
