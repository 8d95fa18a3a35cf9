"""Runs commands under a deadline."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = (sys.executable, ROOT / "tests/python/jobs/program.py")
UNEDITED = (sys.executable, ROOT / "tests/python/jobs/unedited.py")


def on_ranks(ranks):
    return "lockstep", "run", "-n", ranks


def torchrun(port):
    flags = "--nproc-per-node=2", f"--master-port={port}"
    return sys.executable, "-m", "torch.distributed.run", *flags


@contextlib.contextmanager
def started(*command, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    words = [str(word) for word in command]
    with subprocess.Popen(words, start_new_session=True, **pipes, **options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def run(*command, status=0, seconds=240, **options):
    """Returns what it printed, and what it printed as errors. Any status will do for None."""
    with started(*command, **options) as process:
        out, err = process.communicate(timeout=seconds)
    assert status in (None, process.returncode), err
    return out, err
