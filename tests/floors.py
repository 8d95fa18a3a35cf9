"""Checks that includes run only downwards, and that MPI stays in folders named `mpi`.

Usage: floors.py FILE...   with paths from the project's root.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# From the bottom. The last stands for the files directly in comm/src.
FLOORS = [
    "util",
    "topology",
    "bootstrap",
    "diagnostics",
    "backends",
    "check",
    "ordering",
    "collectives",
    "frontends",
    "",
]
# The tests among these look at comm from within.
INSIDERS = ("comm/internal/", "tests/comm/", "tests/support/", "tests/mock_cuda/nvml.cpp")
INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">]+)[">]')
MPI = re.compile(r"<mpi\.h>|\bMPI_[A-Z]\w*\b")
NOT_CODE = re.compile(r'"(\\.|[^"\\])*"|//.*')


def floor_of(path: str) -> int:
    parts = Path(path).parts
    return FLOORS.index(parts[2] if len(parts) > 3 else "")


def fault_of_include(path: str, target: str) -> str | None:
    if ".." in Path(target).parts:
        return "an include must name its path from the project's root"
    if path.startswith("comm/src/"):
        if target.startswith("comm/src/"):
            return "this include runs upwards" if floor_of(target) > floor_of(path) else None
        if target.startswith(("comm/", "launch/", "metrics/", "sharding/", "sync_bn/")):
            return "this include runs upwards"
    elif target.startswith("comm/src/") and not path.startswith(INSIDERS):
        return "only comm/internal may be included from outside comm"
    return None


def faults_in(path: str) -> Iterator[str]:
    for number, line in enumerate(Path(path).read_text().splitlines(), start=1):
        if (include := INCLUDE.match(line)) and (fault := fault_of_include(path, include[1])):
            yield f"{path}:{number}: {fault}"
        if "mpi" not in Path(path).parts and MPI.search(NOT_CODE.sub("", line)):
            yield f"{path}:{number}: MPI belongs in a folder named mpi"


if __name__ == "__main__":
    sys.exit("\n".join(fault for path in sys.argv[1:] for fault in faults_in(path)) or None)
