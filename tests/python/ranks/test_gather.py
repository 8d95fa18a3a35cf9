import dataclasses
import enum
import pickle
from collections import OrderedDict, namedtuple

import numpy as np
import pytest
import torch

import lockstep

Pair = namedtuple("Pair", ["left", "right"])


class Split(enum.Enum):
    test = 1


@dataclasses.dataclass(frozen=True)
class Record:
    name: str
    box: torch.Tensor


@pytest.fixture(autouse=True)
def without_pickle(monkeypatch):
    for name in "dumps", "loads", "Pickler":
        monkeypatch.delattr(pickle, name)


def everything(rank, device="cpu"):
    return {
        "z": [rank, -0.5, True, None, "é\udcff", b"\0", (), Split.test, torch.Size([rank])],
        3: Pair(
            Record(f"r{rank}", torch.full((rank, 2), rank, device=device)), OrderedDict(b=1, a=2)
        ),
        f"only on {rank}": np.array(["text"]),
        "a": np.arange(rank + 2, dtype=">i2")[::-1],
    }


def test_values_come_back_whole_with_their_types_and_order(world):
    gathered = lockstep.gather_by_rank(world, everything(world.rank, world.device), to_host=True)
    expected = [everything(rank) for rank in range(world.size)]
    for each in expected:
        each["a"] = each["a"].astype("i2")
    assert repr(gathered) == repr(expected)


@pytest.mark.parametrize("nothing", [None, [], {}])
def test_concatenation_with_a_rank_that_has_nothing(world, nothing):
    def batch(rank):
        rows = torch.arange(2 * rank + 2, device=world.device).view(-1, 2)
        return {"record": Record("same", rows), "both": (np.full(2, rank), [str(rank)])}

    busy = range(1 if world.size > 1 else 0, world.size)
    gathered = lockstep.gather_concatenated(
        world, batch(world.rank) if world.rank in busy else nothing
    )
    assert gathered["record"].box.equal(torch.cat([batch(rank)["record"].box for rank in busy]))
    assert gathered["record"].name == "same"
    assert gathered["both"][0].tolist() == np.repeat(busy, 2).tolist()
    assert gathered["both"][1] == [str(rank) for rank in busy]


def test_by_id_drops_repeats_and_pads(world):
    ids = np.array([world.size - world.rank, 0])
    rows = torch.tensor(ids)[:, None].repeat(1, world.rank + 1)
    gathered = lockstep.gather_by_id(world, ids, rows, pad_value=-1, root=0)
    widths = [1, *range(world.size, 0, -1)]
    expected = [[i] * width + [-1] * (world.size - width) for i, width in enumerate(widths)]
    assert (gathered.tolist() if world.rank == 0 else gathered) == (
        expected if world.rank == 0 else None
    )


def contains_itself():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ({"x": [1, object()]}, r"at value\['x'\]\[1\], .*got a value of the type object"),
        ({"x": np.array([None])}, "got an array of object"),
        ({"x": np.datetime64(1, "ns")}, "the type datetime64"),
        ({"x": {(1, 2): 3}}, "expected keys of str or int, got tuple"),
        ({"x": 2**64}, "at most 64 bits"),
        (contains_itself(), "does not contain itself"),
    ],
)
def test_what_one_rank_cannot_send_raises_on_all(world, bad, cause):
    with pytest.raises(lockstep.Error, match=f"rank 0, in gather_concatenated.*{cause}"):
        lockstep.gather_concatenated(world, bad if world.rank == 0 else {"x": []})


@pytest.mark.parametrize(
    ("first", "other", "cause"),
    [
        ([1], torch.ones(1), r"value\.x is of another type on rank 1"),
        (([1],), ([1], [2]), "a tuple of another length"),
        (np.ones(1), torch.ones(1), "another type"),
        ({"a": [1]}, {"b": [1]}, r"value\.x\.a is missing on rank 1"),
        (1, 2, "Put it in a list"),
    ],
)
def test_structures_that_differ_are_named(world, several, first, other, cause):
    with pytest.raises(lockstep.Error, match=cause):
        lockstep.gather_concatenated(world, {"x": first if world.rank == 0 else other})


LONG_LISTS = {
    "numbers": lambda i: i * (-1) ** i if i % 3 else i / 7,
    "text": lambda i: ["é\udcff" * (i % 3), None, b"\0", True][i % 4],
    "records": lambda i: {"id": i, "pair": (i, [0.5] * (i % 11)), "more": {"a": None}},
    "records in any order": lambda i: {"a": i, "b": [i]} if i % 2 else {"b": [i], "a": i},
    "other types": lambda i: [Split.test, Pair(i, i), {7: i}][i % 3] if i > 50 else i,
}


@pytest.mark.parametrize("kind", LONG_LISTS)
def test_long_lists_of_plain_values(world, kind):
    # Some ranks' lists are too short to be packed.
    lists = [
        [LONG_LISTS[kind](100 * rank + i) for i in range([61, 2, 0, 9][rank % 4])]
        for rank in range(world.size)
    ]
    own = {"items": lists[world.rank], "scores": torch.ones(1)}
    gathered = lockstep.gather_concatenated(world, own)["items"]
    assert repr(gathered) == repr([item for items in lists for item in items])
    assert repr(lockstep.gather_by_rank(world, lists[world.rank])) == repr(lists)


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ({"id": 1, "label": 2}, "label is present"),
        ({"id": 2**64}, "at most 64 bits"),
        ({"id": {1, 2}}, "set"),
    ],
)
def test_a_long_list_is_checked_to_its_end(world, last, message):
    own = [{"id": i} for i in range(30)] + [last] * (world.rank == world.size - 1)
    with pytest.raises(lockstep.Error, match=message):
        lockstep.gather_concatenated(world, own)


def test_long_lists_must_agree_between_ranks(world, several):
    with pytest.raises(lockstep.Error, match="key0 is missing on rank 1"):
        lockstep.gather_concatenated(world, [{f"key{world.rank}": i} for i in range(30)])
