"""Runs each Python file that it is given as a job of two ranks, in the file's own folder.

Imports take seconds, so this process makes them once, and then forks each rank. Programs with fewer
imports run first, so a program that does not import Lockstep also runs without it.
"""

import gc
import importlib
import os
import re
import runpy
import socket
import sys
from pathlib import Path

import torch._dynamo  # noqa: F401 (the first optimizer imports it)

RANKS = 2


def imports_of(program: Path) -> set[str]:
    return set(re.findall(r"^import (\w+)$", program.read_text(), re.M))


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def fork_rank(program: Path, rank: int, port: int) -> int:
    if pid := os.fork():
        return pid
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS))
    os.environ.update(LOCAL_WORLD_SIZE=str(RANKS), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.chdir(program.parent)
    runpy.run_path(str(program), run_name="__main__")
    sys.exit()  # The World ends in an exit handler, which os._exit would skip.


for program in sorted(map(Path, sys.argv[1:]), key=lambda each: len(imports_of(each))):
    for name in imports_of(program):
        importlib.import_module(name)
    gc.freeze()  # Spares each rank a collection of the imports when it exits.
    port = free_port()
    ranks = [fork_rank(program, rank, port) for rank in range(RANKS)]
    statuses = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in ranks]
    if any(statuses):
        sys.exit(f"The ranks of {program} ended with {statuses}.")
