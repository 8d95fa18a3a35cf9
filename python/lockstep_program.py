"""Starts the `lockstep` program of the installed package, without importing PyTorch."""

import importlib.util
import os
import signal
import sys
from pathlib import Path


def main() -> None:
    here = Path(__file__).parent
    torch = importlib.util.find_spec("torch")
    # The programs find a PyTorch next door by themselves.
    if torch and torch.origin and (site := Path(torch.origin).parents[1]) != here:
        libraries = site / "torch/lib", *sorted(site.glob("nvidia/*/lib"))
        folders = os.environ.get("LD_LIBRARY_PATH"), *map(str, libraries)
        os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
    # Python ignores these, and the ranks would inherit that.
    for number in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(number, signal.SIG_DFL)
    os.execv(here / "lockstep/bin/lockstep", sys.argv)
