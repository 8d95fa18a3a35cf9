"""Ways to run one side of a contest, and to read its times."""

import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

MIB = 1 << 20
# For all sides alike. Otherwise the layout of a process's heap decides whether it faults its
# buffers in again at every call.
KEEP_HEAP = {"MALLOC_TRIM_THRESHOLD_": str(2048 * MIB), "MALLOC_MMAP_MAX_": "0"}


class Timing(NamedTuple):
    seconds: float
    answer: float = 0


Timings = dict[str, Timing]
Contender = Callable[[], Timings]


def output_of(*command: object, threads: int = 1) -> str:
    variables = KEEP_HEAP | {"OMP_NUM_THREADS": str(threads), "CUDA_VISIBLE_DEVICES": ""}
    words = [str(word) for word in command]
    done = subprocess.run(words, env=os.environ | variables, text=True, capture_output=True)
    if done.returncode != 0:
        raise SystemExit(f"{' '.join(words)} failed:\n{done.stderr}")
    return done.stdout


def program(*command: object, threads: int = 1) -> Contender:
    """A contender that prints what protocol.py describes."""

    def run() -> Timings:
        lines = re.findall(r"^(\w+) (\S+) (\S+)$", output_of(*command, threads=threads), re.M)
        return {name: Timing(float(s), float(answer)) for name, s, answer in lines}

    return run


def features(*command: object, describe: Callable[[dict[str, Any], str, str], None]) -> Contender:
    """A contender that prints what features/__main__.py describes.

    It calls `describe` with each line, a unit and the name of our timing. The peer's ends in _peer.
    """

    def run() -> Timings:
        timings: Timings = {}
        for line in map(json.loads, re.findall(r"^{.*}$", output_of(*command), re.M)):
            for unit, (ours, theirs) in line["figures"].items():
                work = line["work"] if unit == "s" else f"{line['work']} {unit}"
                name = re.sub(r"\W+", "_", re.sub(r"(?<=\d),(?=\d)", "", work))
                timings |= {name: Timing(ours), f"{name}_peer": Timing(theirs)}
                describe(line, unit, name)
        return timings

    return run


def lockstep_bench(*flags: object, suffix: str = "") -> Contender:
    """It checks the values itself."""

    def run() -> Timings:
        rows = json.loads(output_of("lockstep", "bench", "--json", *flags).splitlines()[-1])["rows"]
        return {
            f"{row['op']}_{row['bytes']}{suffix}{side}": Timing(row[key] / 1e6)
            for row in rows
            for side, key in (("", "us"), ("_mpi", "mpi_us"))
        }

    return run


def intel_mpi() -> Timings:
    """Its own benchmark, with buffers in shared memory. The faster of two algorithms counts."""
    root = sys.prefix
    start = ["env", f"I_MPI_ROOT={root}", f"LD_LIBRARY_PATH={root}/lib", "I_MPI_FABRICS=shm"]
    start += [f"{root}/bin/mpiexec.hydra", "-n", "2", "env", "I_MPI_SHM_HEAP=1"]
    start += [f"LD_PRELOAD={root}/lib/libmpi_shm_heap_proxy.so"]
    timings: Timings = {}
    # Its size of an all_gather is that of one rank's part.
    for op, name, parts, settings in (
        ("all_reduce", "Allreduce", 1, []),
        ("all_reduce", "Allreduce", 1, ["I_MPI_ADJUST_ALLREDUCE=8"]),
        ("all_gather", "Allgather", 2, []),
    ):
        flags = "-msglog", f"3:{27 - parts}", "-iter", "1000,400"
        table = output_of(*start, *settings, f"{root}/bin/IMB-MPI1", name, *flags)
        for size, slowest in re.findall(r"^ +(\d+) +\d+ +\S+ +(\S+)", table, re.M):
            key, timing = f"{op}_{int(size) * parts}_intel", Timing(float(slowest) / 1e6)
            timings[key] = min(timings.get(key, timing), timing)
    return timings


def whole_command(name: str, *command: object, answer: str = "") -> Contender:
    """From its start to its exit, on both cores. `answer` is a key of the JSON that it prints."""

    def once() -> Timing:
        start = time.perf_counter()
        output = output_of(*command, threads=2)
        return Timing(time.perf_counter() - start, json.loads(output)[answer] if answer else 0)

    return lambda: {name: statistics.median_low(once() for _ in range(3))}
