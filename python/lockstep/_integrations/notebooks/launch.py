"""Runs a function on ranks, through `lockstep run`."""

from __future__ import annotations

import codecs
import contextlib
import io
import os
import pickle
import re
import selectors
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any, TypeVar

from lockstep._integrations.notebooks import parcels, rank
from lockstep._support.errors import ArgumentError, Error, raise_locally
from lockstep._support.signatures import checked

Output = TypeVar("Output")


class RankTraceback(Exception):
    """The traceback of an exception in another process, as text."""


def launch(
    function: Callable[..., Output], *args: Any, ranks: int | None = None, share_gpus: bool = False
) -> Output:
    """Runs `function(*args)` on fresh processes, and returns the result of rank 0.

    It works in a notebook, also after that has used a GPU. The function, its arguments and the
    variables that it uses are copied to each rank, so only its result comes back, with all tensors
    on the CPU. The ranks' output shows as it comes. An exception of a rank is raised here.

    >>> lockstep.launch(lambda x: lockstep.World().all_reduce(x), 2, ranks=2, share_gpus=True)
    4

    Args:
        ranks: By default one for each GPU, or else one.
        share_gpus: Allows more ranks than GPUs.
    """
    # These have no names, so nothing is left of them if this process is killed.
    with TemporaryFile() as call, TemporaryFile() as result, TemporaryFile() as failures:
        sent = _launch(function, args, ranks, call)
        flags = ["--share-gpus"] if share_gpus else []
        flags += [] if ranks is None else [f"-n{int(ranks)}"]
        files = [f"/proc/{os.getpid()}/fd/{each.fileno()}" for each in (call, result, failures)]
        status, last_words = _run(flags, files)
        if status != 0:
            _raise_failure(failures, sent)
            raise Error(last_words or f"lockstep: the job ended with status {status}.")
        if os.fstat(result.fileno()).st_size == 0:
            raise_locally(
                "launch", "expected a result, but rank 0 exited. Return from the function."
            )
        value: Output = parcels.unpack_result(result, sent)
        return value


@checked
def _launch(function: Any, arguments: Any, ranks: int | None, call: Any) -> list[Any]:
    if not callable(function):
        raise ArgumentError(
            f"expected a function, got a {type(function).__name__}. Pass the function itself, and "
            "then its arguments: launch(train, model)."
        )
    if ranks is not None and ranks < 1:
        raise ArgumentError(f"expected 1 or more as ranks, got {ranks}. Correct it.")
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise ArgumentError(
            "expected a lone process, got a rank of a job, and each rank would start a job of its "
            "own. Start the script with plain `python`, or call the function directly."
        )
    sent = parcels.pack_call(function, arguments, call)
    call.flush()
    return sent


def _run(flags: list[str], files: list[str]) -> tuple[int, str]:
    """Returns the launcher's exit status, and its last message about a failure."""
    folders = Path(__file__).parents[2] / "bin", os.environ.get("PATH", os.defpath)
    launcher = shutil.which("lockstep", path=os.pathsep.join(map(str, folders))) or "lockstep"
    program = sys.executable, "-u", "-c", f"import {rank.__name__} as rank; rank.main()", *files
    with subprocess.Popen(
        [launcher, "run", f"--ends-with={os.getpid()}", *flags, *program],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        # Ctrl-C reaches the job through this process alone, and so only once.
        start_new_session=True,
    ) as job:
        try:
            errors = _relay(job)
        except KeyboardInterrupt:
            job.send_signal(signal.SIGINT)
            _relay(job)
            raise
        finally:
            # The job still runs only after a second interrupt, or if the cell's output has failed.
            job.terminate()
    return job.returncode, "".join(re.findall("^lockstep: .*", errors, re.MULTILINE)[-1:])


def _relay(job: subprocess.Popen[bytes]) -> str:
    """Copies the job's output to this process's until it ends. Returns the end of its errors."""
    errors = ""
    with selectors.DefaultSelector() as pipes:
        for pipe, stream in (job.stdout, sys.stdout), (job.stderr, sys.stderr):
            assert pipe is not None
            pipes.register(
                pipe,
                selectors.EVENT_READ,
                (stream, codecs.getincrementaldecoder("utf-8")("replace")),
            )
        while pipes.get_map():
            for key, _ in pipes.select():
                stream, decoder = key.data
                if not (piece := os.read(key.fd, 1 << 16)):
                    pipes.unregister(key.fileobj)
                text = decoder.decode(piece, final=not piece)
                print(text, end="", file=stream, flush=True)
                errors = (errors + text * (key.fileobj is job.stderr))[-4096:]
    return errors


def _failures_in(file: IO[bytes]) -> Iterator[rank.Failure]:
    with contextlib.suppress(EOFError, pickle.UnpicklingError):
        while True:
            yield pickle.load(file)


def _raise_failure(file: IO[bytes], sent: list[Any]) -> None:
    """Raises the first exception that did not follow from another. Returns if there is none."""
    failure = min(_failures_in(file), key=lambda each: each.is_consequence, default=None)
    if failure is None:
        return
    try:
        error = parcels.unpack_result(io.BytesIO(failure.exception), sent)
    except Exception:
        summary = failure.traceback.rstrip().rpartition("\n")[2]
        error = Error(f"lockstep: rank {failure.rank} failed: {summary}", ranks=[failure.rank])
    error.add_note(f"lockstep: raised on rank {failure.rank}.")
    raise error from RankTraceback(f"on rank {failure.rank}:\n{failure.traceback.rstrip()}")
