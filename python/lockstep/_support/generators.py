"""The states of the random generators that a loader's order may be drawn from."""

from __future__ import annotations

import contextlib
import hashlib
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

# Values that compare with ==, and that a checkpoint can hold.
States = list[Any]

# PyTorch's on the CPU, Python's and NumPy's.
GLOBAL: tuple[Any, ...] = (torch.default_generator, random, np.random)
_KINDS = torch.Generator, random.Random, np.random.RandomState, np.random.Generator


def held_by(*owners: object) -> list[Any]:
    """The generators among the attributes of a loader, a sampler or a data set."""
    values = (value for owner in owners for value in getattr(owner, "__dict__", {}).values())
    found = {id(value): value for value in values if type(value) in _KINDS}
    found.pop(id(torch.default_generator), None)
    return list(found.values())


def _get(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        state = generator.bit_generator.state
        return {
            **state,
            "state": {key: np.asarray(v).tolist() for key, v in state["state"].items()},
        }
    if hasattr(generator, "getstate"):
        return generator.getstate()
    name, keys, *rest = generator.get_state()
    return (name, keys.tobytes(), *rest)


def _set(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        generator.setstate(state)
    else:
        generator.set_state((state[0], np.frombuffer(state[1], np.uint32), *state[2:]))


def get_states(generators: Sequence[Any] = GLOBAL) -> States:
    return [_get(generator) for generator in generators]


def set_states(states: States, generators: Sequence[Any] = GLOBAL) -> None:
    for generator, state in zip(generators, states, strict=True):
        _set(generator, state)


def seed_of(*place: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(place).encode()).digest()[:8])


def seed_each(generators: Sequence[Any], seed: int) -> None:
    for number, generator in enumerate(generators, 1):
        own = (seed + number) % 2**32
        if isinstance(generator, torch.Generator):
            generator.manual_seed(own)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(own).state
        else:
            generator.seed(own)


def seed_all(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


@contextlib.contextmanager
def preserved(generators: Sequence[Any] = GLOBAL) -> Iterator[None]:
    """Gives the generators their present states back at the end of the block."""
    states = get_states(generators)
    try:
        yield
    finally:
        set_states(states, generators)


def states_of_seed(seed: int) -> States:
    with preserved():
        seed_all(seed)
        return get_states()


def apart(items: Iterator[list[Any]], seed: int) -> Iterator[list[Any]]:
    """Has the code that makes `items` draw from streams of its own."""
    states = states_of_seed(seed)
    while True:
        with preserved():
            set_states(states)
            item = next(items, None)
            states = get_states()
        if item is None:
            return
        yield item
