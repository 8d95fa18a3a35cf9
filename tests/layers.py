"""Checks that includes run only downwards, and that MPI stays in folders named `mpi`.

Usage: layers.py FILE...   with paths from the project's root.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# From the bottom. A file belongs to the longest prefix that its path starts with.
LAYERS = [
    "comm/include/",
    "comm/internal/",
    "comm/src/util/",
    "comm/src/topology/",
    "comm/src/bootstrap/",
    "comm/src/diagnostics/",
    "comm/src/backends/",
    "comm/src/check/",
    "comm/src/ordering/",
    "comm/src/collectives/",
    "comm/src/",
    "sharding/src/offload/",
    "sharding/src/model/",
    "sharding/src/tensors/",
    "sharding/src/sampler/",
    "sharding/src/loss/",
    "sharding/src/reducer/",
    "sharding/src/optimizer/",
    "sharding/src/checkpoint/",
    "sharding/src/weights/",
    "sharding/",
    "sync_bn/",
    "metrics/",
    "",
]
# These are front ends of comm, or look at it from within. All other code uses comm/internal.
INSIDERS = (
    "bench/",
    "comm/src/",
    "launch/src/ranks/probe.cpp",
    "python/src/c10d/",
    "python/src/interpreter.cpp",
    "tests/",
)
INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">]+)[">]')
MPI = re.compile(r"<mpi\.h>|\bMPI_[A-Z]\w*\b")
NOT_CODE = re.compile(r'"(\\.|[^"\\])*"|//.*')


def layer_of(path: str) -> int:
    return LAYERS.index(max(filter(path.startswith, LAYERS), key=len))


def fault_of_include(path: str, target: str) -> str | None:
    if ".." in Path(target).parts:
        return "an include must name its path from the project's root"
    if target.startswith("comm/src/") and not path.startswith(INSIDERS):
        return "only comm/internal may be included from here"
    if Path(target).exists() and layer_of(target) > layer_of(path):
        return "this include runs upwards"
    return None


def faults_in(path: str) -> Iterator[str]:
    for number, line in enumerate(Path(path).read_text().splitlines(), start=1):
        if (include := INCLUDE.match(line)) and (fault := fault_of_include(path, include[1])):
            yield f"{path}:{number}: {fault}"
        if "mpi" not in Path(path).parts and MPI.search(NOT_CODE.sub("", line)):
            yield f"{path}:{number}: MPI belongs in a folder named mpi"


if __name__ == "__main__":
    sys.exit("\n".join(fault for path in sys.argv[1:] for fault in faults_in(path)) or None)
