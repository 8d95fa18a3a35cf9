"""Finds objects of other libraries that a program has not handed to Lockstep."""

from __future__ import annotations

import gc
from typing import Any


def instances_of(*classes: type) -> list[Any]:
    """It looks at every object of the process, so it is for rare events only."""
    kinds: set[type] = set()
    found = list(classes)
    while found:
        kind = found.pop()
        kinds.add(kind)
        found += type.__subclasses__(kind)
    # By type, since isinstance would wake lazy proxies.
    return [item for item in gc.get_objects() if type(item) in kinds] if kinds else []
