"""Collectives for nested values, without pickle.

A value is made of tensors, NumPy arrays, numbers, text, bytes, None and enums, in lists, tuples,
named tuples, dataclasses, and mappings with str or int keys, such as Hugging Face's `ModelOutput`.
A rank with nothing passes None or an empty container. To be concatenated, mappings that are not
empty must have the same keys, and tensors with elements the same dtype; if not, every rank raises,
with the path of the value at fault. The number of collectives is the same for any value.
"""

from __future__ import annotations

from typing import Any, TypedDict, TypeVar, Unpack

from lockstep import _core
from lockstep._comm.group import Group
from lockstep._support.arguments import Array, as_tensor
from lockstep._support.errors import ArgumentError
from lockstep._support.signatures import collective, require_types

Value = TypeVar("Value")


class GatherOptions(TypedDict, total=False):
    root: int | None
    """The one rank that gets the result; the others get None. By default, all get it."""
    to_host: bool
    """Puts every tensor on the CPU. Otherwise one that was on a GPU is on the group's device."""
    pad_value: complex | None
    """Lets concatenated tensors differ after their first dimension, and fills their ends."""
    max_bytes: int
    """A larger result is refused before it is allocated. The default is 4 GiB."""
    keep_first: bool
    """For `gather_by_id`: lets the rows of a repeated id differ, as under dropout."""
    label: str


def _gather(
    group: Group, value: object, options: GatherOptions, *, concatenates: bool, ids: Any = None
) -> Any:
    if options:
        if unknown := options.keys() - GatherOptions.__optional_keys__:
            known = ", ".join(["group", "value", *GatherOptions.__annotations__])
            raise ArgumentError(
                f"expected arguments among {known}; got `{min(unknown)}`. Remove it."
            )
        require_types(GatherOptions, options.items())
    label = options.get("label", "")
    return _core.gather(group._core, value, concatenates, ids, dict(options), label)


@collective
def gather_by_rank(group: Group, value: Value, **options: Unpack[GatherOptions]) -> list[Value]:
    """Every rank's `value`, whole, in rank order. They need not be alike.

    >>> lockstep.gather_by_rank(world, {"rank": world.rank, "loss": torch.tensor(0.5)})
    [{'rank': 0, 'loss': tensor(0.5000)}]
    """
    gathered: list[Value] = _gather(group, value, options, concatenates=False)
    return gathered


@collective
def gather_concatenated(group: Group, value: Value, **options: Unpack[GatherOptions]) -> Value:
    """The ranks' values as one, in rank order.

    Tensors and arrays concatenate along their first dimension, where one without dimensions counts
    as a row. Lists are appended, and their items stay whole. Tuples, mappings and dataclasses are
    concatenated member by member. A number or a string outside a list must be the same on all.

    >>> lockstep.gather_concatenated(world, {"names": ["cat"], "scores": torch.ones(1)})
    {'names': ['cat'], 'scores': tensor([1.])}
    """
    gathered: Value = _gather(group, value, options, concatenates=True)
    return gathered


@collective
def gather_by_id(
    group: Group, ids: Array | None, value: Value, **options: Unpack[GatherOptions]
) -> Value:
    """As `gather_concatenated`, in ascending order of the samples' `ids`.

    Each tensor has a row, and each list an item, for each of this rank's ids. An id that comes
    again is taken for a sampler's padding: the first from the lowest rank is kept. If the rows of
    one id differ, the call raises.

    >>> lockstep.gather_by_id(world, [2, 0, 2], ["c", "a", "c"])
    ['a', 'c']
    """
    indices = as_tensor(() if ids is None else ids, "ids")
    gathered: Value = _gather(group, value, options, concatenates=False, ids=indices)
    return gathered
