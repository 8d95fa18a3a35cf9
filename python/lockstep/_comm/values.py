"""Takes apart and rebuilds the values of a gather that are not of a built-in type.

A class crosses ranks by its name. Only a record, a mapping or an enum that this process has already
imported is rebuilt, so that no rank runs code at another's word, as it would with pickle.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import sys
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from lockstep._support.arguments import as_tensor
from lockstep._support.errors import ArgumentError, raise_locally, type_name

# The classes that this rank has sent. Some may be local to a function, so no module has them.
_classes: dict[str, type] = {}


def _name_of(kind: type) -> str:
    name = f"{kind.__module__}:{kind.__qualname__}"
    _classes[name] = kind
    return name


def take_apart(value: Any) -> tuple[str | None, Any]:
    """A name and a simpler value, or None and the problem."""
    if isinstance(value, np.generic) and value.dtype.kind in "biufSU":
        return "", value.item()
    if type(value) is np.ndarray and value.dtype.kind == "U":
        return "strings", value.tolist()
    if isinstance(value, np.ndarray):
        try:
            return "numpy", as_tensor(value, "each array")
        except ArgumentError as error:
            return None, error.cause
    kind = type(value)
    if isinstance(value, enum.Enum):
        return _name_of(kind), value.value
    if isinstance(value, Mapping):
        is_plain = isinstance(value, defaultdict) or kind.__module__ == "builtins"
        return "" if is_plain else _name_of(kind), dict(value)
    if dataclasses.is_dataclass(kind):
        return _name_of(kind), {f.name: getattr(value, f.name) for f in dataclasses.fields(kind)}
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return _name_of(kind), dict(zip(kind._fields, value, strict=True))
    if isinstance(value, torch.Size):
        return "size", tuple(value)
    if kind.__module__ == "torch.return_types":
        return "", tuple(value)
    return None, (
        "expected tensors, arrays, numbers, text, and dicts, lists, tuples or dataclasses of them, "
        f"got {type_name(value)}. Gathers use no pickle, so convert it or leave it out."
    )


def rebuild(name: str, contents: Any) -> Any:
    if name == "numpy":
        return contents.numpy()
    if name == "strings":
        return np.array(contents, dtype=str)
    if name == "size":
        return torch.Size(contents)
    module, _, path = name.partition(":")
    kind: Any = _classes.get(name) or functools.reduce(
        lambda outer, inner: getattr(outer, inner, None), path.split("."), sys.modules.get(module)
    )
    if isinstance(kind, type):
        known: Any = kind
        if issubclass(kind, enum.Enum):
            return known(contents)
        if issubclass(kind, Mapping):
            # Hugging Face's ModelOutput is both.
            return known(**contents) if dataclasses.is_dataclass(kind) else known(contents)
        if issubclass(kind, tuple) and hasattr(kind, "_fields"):
            return known(**contents)
        if dataclasses.is_dataclass(kind):
            record: Any = object.__new__(known)
            for field, value in contents.items():
                object.__setattr__(record, field, value)
            return record
    cause = f"another rank sent a {name}, which this one does not know. Import it on every rank."
    raise_locally("gather", cause)
