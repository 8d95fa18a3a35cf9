"""Watches over the first step of `init_process_group`, in which the ranks meet at c10d's store."""

from __future__ import annotations

import contextlib
import datetime
import multiprocessing
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import HashStore, TCPStore

from lockstep import _core
from lockstep._support import runtime
from lockstep._support.errors import CommunicationError, raise_locally
from lockstep._support.replacing import replaced

_SECONDS_TO_WARN = 2
# The parent of a process of `mp.spawn` has started the others too.
_SECONDS_TO_WARN_A_CHILD = 60
_LOOPBACK = {"localhost": "127.0.0.1", "127.0.0.1": "127.0.0.1", "::1": "::1"}


def open_store(start: Callable[[], Any], rank: int, size: int, timeout: datetime.timedelta) -> Any:
    """Returns the store, the rank and the size, as `start` does. A number not given is negative."""
    if rank < 0 and size <= 1 and "RANK" not in os.environ and not _core.announces_others():
        return HashStore(), 0, 1
    try:
        with replaced(sys.modules["torch.distributed.rendezvous"], TCPStore=_tcp_store):
            return (
                start()
                if size <= 1 or _core.was_started_by_launcher(size)
                else _await(start, size, timeout)
            )
    except dist.DistNetworkError as error:
        if rank != 0 or "EADDRINUSE" not in str(error) or not _core.announces_others():
            raise
        raise_locally(
            _call(),
            "expected each process to take its rank from the launcher, got rank=0, and the port of "
            "rank 0's store is taken. Remove rank and world_size from the call. If every process "
            "does pass its own, choose another port.",
        )


def _call() -> str:
    file, line = _core.caller()
    return f"init_process_group at {os.path.basename(file)}:{line}"


def _tcp_store(**options: Any) -> TCPStore:
    """c10d's own store listens on every address, even in a job on one machine."""
    address, size = _LOOPBACK.get(options["host_name"]), options["world_size"]
    is_one_machine = int(os.environ.get("LOCAL_WORLD_SIZE", size)) >= size
    if options["is_master"] and address and is_one_machine:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        # The port may be that of a store of this process, which c10d then shares.
        with contextlib.suppress(OSError):
            listener = socket.create_server((address, options["port"]), family=family)
            options["master_listen_fd"] = listener.detach()
    return TCPStore(**options)


def _await(start: Callable[[], Any], size: int, timeout: datetime.timedelta) -> Any:
    """Keeps a process that is alone from waiting in silence."""
    call = _call()

    def cause(seconds: float) -> str:
        return (
            f"waited {seconds:g} s for the rest of the {size} ranks that it announces. No launcher "
            f"has started this process, so it may be alone. Start it with `lockstep run -n {size} "
            "PROGRAM` or torchrun, or announce a world of one."
        )

    patience = _SECONDS_TO_WARN_A_CHILD if multiprocessing.parent_process() else _SECONDS_TO_WARN
    warning = threading.Timer(patience, runtime.log, [f"in {call}: {cause(patience)}"])
    began = time.monotonic()
    warning.start()
    try:
        return start()
    except dist.DistError as error:
        if time.monotonic() - began < 0.9 * timeout.total_seconds():
            raise
        reason = cause(timeout.total_seconds())
        raise CommunicationError(
            f"lockstep: in {call}: {reason}", kind="timeout", call=call, cause=reason
        ) from error
    finally:
        warning.cancel()
