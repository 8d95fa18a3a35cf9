"""Finds the PyTorch that a wheel is built for, without importing it."""

import importlib.util
import runpy
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple


class Torch(NamedTuple):
    folder: Path
    release: str
    cuda: str | None


def find_torch() -> Torch | None:
    """That of the environment which pip installs into, or else that of the build's own."""
    # With -E, the interpreter leaves pip's isolation of the build.
    search = "import importlib.util as u; print(getattr(u.find_spec('torch'), 'origin', ''))"
    command = [sys.executable, "-E", "-P", "-c", search]
    origin = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()
    origin = origin or getattr(importlib.util.find_spec("torch"), "origin", "")
    if not origin:
        return None
    folder = Path(origin).parent
    version = runpy.run_path(str(folder / "version.py"))
    return Torch(folder, version["__version__"].partition("+")[0], version["cuda"])
