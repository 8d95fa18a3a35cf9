"""Keeps a process that is alone from waiting in silence for c10d's store to fill."""

from __future__ import annotations

import datetime
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch.distributed as dist

from lockstep import _core, _runtime
from lockstep._errors import CommunicationError

Meeting = TypeVar("Meeting")

_SECONDS_TO_WARN = 2
_SECONDS_TO_FAIL = 45


def meet(
    start: Callable[[datetime.timedelta], Iterator[Meeting]], size: int, timeout: datetime.timedelta
) -> Iterator[Meeting]:
    """Runs the rendezvous that `start` makes for a timeout."""
    if size <= 1 or _core.is_vouched(size):
        yield from start(timeout)
        return
    if timeout == dist.constants.default_pg_timeout and "LOCKSTEP_TIMEOUT" not in os.environ:
        timeout = datetime.timedelta(seconds=_SECONDS_TO_FAIL)
    file, line = _core.caller()
    call = f"init_process_group at {os.path.basename(file)}:{line}"

    def cause(seconds: float) -> str:
        return (
            f"waited {seconds:g} s for the rest of the {size} ranks that it announces. No launcher "
            f"has started this process, so it may be alone. Start it with `lockstep run -n {size} "
            "PROGRAM` or torchrun, or announce a world of one. If the others are only slow to "
            "start, pass a timeout."
        )

    warning = threading.Timer(
        _SECONDS_TO_WARN, _runtime.log, [f"in {call}: {cause(_SECONDS_TO_WARN)}"]
    )
    began = time.monotonic()
    warning.start()
    try:
        meeting = next(start(timeout))
    except dist.DistError as error:
        if time.monotonic() - began < 0.9 * timeout.total_seconds():
            raise
        reason = cause(timeout.total_seconds())
        raise CommunicationError(
            f"lockstep: in {call}: {reason}", kind="timeout", call=call, cause=reason
        ) from error
    finally:
        warning.cancel()
    yield meeting
