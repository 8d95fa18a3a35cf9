"""How much more memory this process may take."""

import contextlib
import resource
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def free_bytes() -> int:
    """The least that the machine, a container and `ulimit -v` leave."""
    rooms = [psutil.virtual_memory().available]
    # Without a limit the files are missing, or say "max".
    with contextlib.suppress(OSError, ValueError):
        used = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        rooms.append(
            int((_CGROUP / "memory.max").read_text()) - int(used["anon"]) - int(used["shmem"])
        )
    if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        rooms.append(limit - psutil.Process().memory_info().vms)
    return int(max(min(rooms), 0))
