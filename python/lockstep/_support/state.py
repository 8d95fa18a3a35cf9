"""Stores any `state_dict` in a checkpoint's flat table, without pickle.

A number, a string or a tensor keeps its key, so that C++ reads it too. Any other value is JSON
under "python/KEY", which refers to its tensors by their keys. See docs/reference/formats.md.
"""

from __future__ import annotations

import json
from collections import Counter, OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from lockstep._support.arguments import as_tensor
from lockstep._support.errors import ArgumentError, type_name

StateDict = dict[str, int | float | str | Tensor]

_JSON = "python/"
_TENSORS = "python-tensor/"
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set}
# The more special first.
_MAPPINGS: dict[str, Any] = {"counter": Counter, "ordered": OrderedDict, "dict": dict}


def flatten(state: Mapping[str, Any]) -> StateDict:
    flat: StateDict = {}

    def refer_to(tensor: Tensor) -> str:
        key = f"{_TENSORS}{len(flat)}"
        flat[key] = tensor
        return key

    def encode(value: Any, path: str) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or isinstance(value, int | float | str):
            return value
        if isinstance(value, Tensor):
            return {"tensor": refer_to(value)}
        if isinstance(value, np.ndarray):
            return {"numpy": refer_to(as_tensor(value, path))}
        if isinstance(value, bytes):
            return {"bytes": value.hex()}
        for tag, kind in _SEQUENCES.items():
            if isinstance(value, kind):
                return {tag: [encode(item, f"{path}[{i}]") for i, item in enumerate(value)]}
        for tag, kind in _MAPPINGS.items():
            if isinstance(value, kind):
                return {
                    tag: [[encode(k, path), encode(v, f"{path}[{k!r}]")] for k, v in value.items()]
                }
        raise ArgumentError(
            f"expected numbers, text, tensors, arrays and containers of them, got "
            f"{type_name(value)} at {path}. A checkpoint holds no pickle, so convert it."
        )

    if not isinstance(state, Mapping) or not all(isinstance(key, str) for key in state):
        raise ArgumentError(
            f"expected a dict with str keys, got {type_name(state)}. Put it in one."
        )
    for key, value in state.items():
        if isinstance(value, np.generic):
            value = value.item()
        is_plain = isinstance(value, float | str | Tensor) or (
            type(value) is int and value.bit_length() < 64
        )
        if is_plain and not key.startswith((_JSON, _TENSORS)):
            flat[key] = value
        else:
            flat[_JSON + key] = json.dumps(encode(value, repr(key)))
    return flat


def unflatten(flat: StateDict) -> dict[str, Any]:
    def decode(tagged: dict[str, Any]) -> Any:
        [(tag, contents)] = tagged.items()
        if tag in ("tensor", "numpy"):
            return flat[contents] if tag == "tensor" else np.asarray(flat[contents])
        if tag == "bytes":
            return bytes.fromhex(contents)
        return _MAPPINGS[tag](dict(contents)) if tag in _MAPPINGS else _SEQUENCES[tag](contents)

    state: dict[str, Any] = {}
    for key, value in flat.items():
        if key.startswith(_JSON):
            state[key.removeprefix(_JSON)] = json.loads(str(value), object_hook=decode)
        elif not key.startswith(_TENSORS):
            state[key] = value
    return state
