"""What each rank of `launch` runs. Its arguments are the files of the call, result and failures."""

from __future__ import annotations

import contextlib
import io
import os
import pickle
import sys
import time
import traceback
from typing import Any, NamedTuple

import torch.distributed as dist

from lockstep._integrations.notebooks import parcels
from lockstep._support.errors import Error, raise_locally


class Failure(NamedTuple):
    is_consequence: bool
    """The rank has only heard of another rank's failure."""
    rank: int
    traceback: str
    exception: bytes
    """Empty if the exception cannot be pickled."""


def _report(error: BaseException, sent: list[Any], path: str) -> None:
    rank, exception = int(os.environ["RANK"]), io.BytesIO()
    try:
        parcels.pack_result(error, sent, exception)
    except Exception:
        exception = io.BytesIO()
    trace = error.__traceback__ and error.__traceback__.tb_next
    text = "".join(traceback.format_exception(type(error), error, trace))
    is_consequence = isinstance(error, Error) and bool(error.ranks) and rank not in error.ranks
    # One write, so that the ranks' records do not mix.
    with open(path, "ab", buffering=0) as file:
        file.write(pickle.dumps(Failure(is_consequence, rank, text, exception.getvalue())))
    if is_consequence:
        # This rank's exit ends the job, and the rank that failed may not have written.
        time.sleep(1)


def _send_back(result: Any, sent: list[Any], path: str) -> None:
    if os.environ["RANK"] != "0":
        # Rank 0 may need this rank's shards. Any fault in the result is for rank 0 to report.
        if dist.is_initialized() and "torch.distributed.fsdp" in sys.modules:
            with contextlib.suppress(Exception), open(os.devnull, "wb") as file:
                parcels.pack_result(result, sent, file)
        return
    with open(path, "wb") as file:
        try:
            parcels.pack_result(result, sent, file)
        except Exception as error:
            raise_locally(
                "launch",
                f"expected a result that can be sent to another process, but: {error}. Return "
                "tensors and plain values; of a sharded model, its state_dict() from every rank.",
            )


def main() -> None:
    call, result, failures = sys.argv[1:]
    # A script's own parser of arguments, as in a notebook, is to find none.
    del sys.argv[1:]
    sent: list[Any] = []
    with contextlib.suppress(KeyboardInterrupt):
        try:
            function, arguments, sent = parcels.unpack_call(call)
            _send_back(function(*arguments), sent, result)
            return
        except Exception as error:
            _report(error, sent, failures)
    sys.exit(1)
