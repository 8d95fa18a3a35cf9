"""What the core asks of the interpreter: exceptions, messages, call sites, Gloo, and the exit."""

from __future__ import annotations

import atexit
import contextlib
import datetime
import functools
import logging
import os
import re
import sys
import threading
import time
import traceback
import warnings
from types import FrameType, TracebackType

import torch
from torch._C._distributed_c10d import ProcessGroupGloo, Store

import lockstep_backend
from lockstep import _core
from lockstep._support import errors
from lockstep._support.errors import ArgumentError as ArgumentError
from lockstep._support.errors import Error

# Messages show no line of these files.
_OWN_FILES = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(lockstep_backend.__file__) + os.sep,
    "<frozen ",
)
_STANDARD_LIBRARY = os.path.dirname(contextlib.__file__) + os.sep
# The functions of threads that are known to make no collective call.
_HELPERS = {
    "TMonitor.run",
    "Queue._feed",
    "_pin_memory_loop",
    "_AsyncWriterThread.run",
}

has_other_ranks = False


class Warning(UserWarning):
    """The program runs, but probably does not do what its author meant."""


@functools.cache
def describe_file(path: str) -> tuple[str, bool]:
    """The file's name in messages, or "" if they hide it, and whether the file is the user's."""
    if path.startswith(_OWN_FILES):
        return "", False
    if installed := re.search(r"/(?:site|dist)-packages/(.*)", path):
        return installed[1], False
    return ("", False) if path.startswith(_STANDARD_LIBRARY) else (path, True)


def has_other_threads() -> bool:
    """Whether a thread other than the main one could make a call, and so end a wait."""
    return any(
        thread is not threading.main_thread()
        and not isinstance(thread, threading._DummyThread)
        and getattr(getattr(thread, "_target", None) or thread.run, "__qualname__", "")
        not in _HELPERS
        for thread in threading.enumerate()
    )


def main_frame() -> FrameType | None:
    return sys._current_frames().get(threading.main_thread().ident or 0)


def log(text: str) -> None:
    logging.getLogger("lockstep").warning("lockstep: %s", text)


def warn(text: str, file: str, line: int) -> None:
    warnings.warn_explicit(f"lockstep: {text}", Warning, file, line)


def advise(text: str) -> None:
    warn(text, *_core.caller())


def summarize(error: BaseException) -> str:
    """What the other ranks are told of an exception."""
    if isinstance(error, Error):
        return f"in {error.call}: {error.cause}" if error.call else error.cause
    text = ": ".join(filter(None, [type(error).__name__, str(error)]))
    frames = traceback.StackSummary.extract(
        traceback.walk_tb(error.__traceback__), lookup_lines=False
    )
    library = ""
    for frame in reversed(frames):
        name, is_users = describe_file(frame.filename)
        if is_users:
            through = library and f", through {library}"
            return f"{text} (raised at {os.path.basename(name)}:{frame.lineno}{through})"
        library = library or (name and f"{name}:{frame.lineno}")
    return f"{text} (raised at {library})" if library else text


def make_error(
    name: str,
    message: str,
    kind: errors.Kind,
    ranks: list[int],
    call: str,
    cause: str,
    type: str,
    original: BaseException | None,
) -> BaseException:
    if original is not None and not isinstance(original, Error):
        original.add_note(f"lockstep: every rank of the group leaves {call} for this.")
        return original
    error: Error = getattr(errors, name)(
        message, kind=kind, ranks=ranks, call=call, cause=cause, type=type
    )
    return error


def make_gloo(store: Store, rank: int, size: int) -> object:
    # Lockstep keeps the deadlines itself.
    return ProcessGroupGloo(store, rank, size, datetime.timedelta(days=20))


def note_other_ranks() -> None:
    global has_other_ranks
    has_other_ranks = True
    _report_uncaught_exceptions()


@functools.cache
def _report_uncaught_exceptions() -> None:
    """From now on a job prints the exception that ends it once, and with its rank."""
    previous = sys.excepthook
    process = os.getpid()

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if os.getpid() != process or hasattr(sys, "ps1") or not isinstance(error, Exception):
            previous(kind, error, trace)
            return
        rank = _core.process_rank()
        summary = summarize(error)

        def show() -> None:
            previous(kind, error, trace)
            if not isinstance(error, Error):
                print(f"lockstep: rank {rank} failed: {summary}", file=sys.stderr)
            sys.stderr.flush()

        # The launcher may end this rank as soon as another has exited.
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
        if isinstance(error, Error) and error.type and rank not in error.ranks:
            time.sleep(0.3)  # The rank that raised has the traceback that matters.
        is_early_exit = isinstance(error, Error) and error.kind == "early_exit"
        _core.announce_uncaught(summary, isinstance(error, Error), is_early_exit, show)

    sys.excepthook = hook


atexit.register(_core.detach)
