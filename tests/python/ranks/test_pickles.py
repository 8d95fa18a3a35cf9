"""What copies and pickles, and what must not."""

import copy
import pickle

import pytest
import torch

import lockstep

LOGITS = torch.tensor([[2.0, 0, 1], [0, 1, 3], [1, 2, 0]])
LABELS = torch.tensor([0, 1, 1])
BOXES = {"boxes": [[0.0, 0, 9, 9]], "labels": [4], "scores": [0.5]}
CASES = [
    (lockstep.Classification(num_classes=3, top_k=2), LOGITS, LABELS),
    (lockstep.ConfusionMatrix(num_classes=3), LOGITS, LABELS),
    (lockstep.Calibration(), LOGITS, LABELS),
    (lockstep.Segmentation(num_classes=3), LABELS[None], LABELS[None]),
    (lockstep.Perplexity(), LOGITS, LABELS),
    (lockstep.BinaryRanking(), LOGITS[0], LABELS),
    (lockstep.ClassRanking(num_classes=3), LOGITS, LABELS),
    (lockstep.MultiLabel(num_classes=3), LOGITS - 1, LOGITS > 0),
    (lockstep.Regression(num_outputs=3), LOGITS, LOGITS.T),
    (lockstep.Summary(), LOGITS, 2),
    (lockstep.Tagging(tags=["O", "B-É", "I-É"]), LOGITS, LABELS),
    (lockstep.Detection(), [BOXES], [BOXES]),
]


class Named(lockstep.Report):
    pass


def contents(value):
    """All that a user can read of it, in a form in which NaN equals NaN."""
    if isinstance(value, torch.Tensor):
        return value.dtype, contents(value.tolist())
    if isinstance(value, list | dict):
        return [contents(each) for each in (value.items() if isinstance(value, dict) else value)]
    if isinstance(value, tuple):
        return contents(list(value))
    if type(value).__module__ != "lockstep":
        return repr(value)
    names = [name for name in dir(value) if name[0] != "_" and not callable(getattr(value, name))]
    return type(value), repr(value), {name: contents(getattr(value, name)) for name in names}


@pytest.mark.parametrize("case", CASES, ids=lambda case: type(case[0]).__name__)
@pytest.mark.parametrize("is_empty", [False, True])
def test_results_copy_and_pickle_whole(case, is_empty):
    metric = copy.deepcopy(case[0])
    if not is_empty:
        metric.update(*case[1:])
    result = metric.compute(None)
    pickled = pickle.dumps(result)
    assert b"_core" not in pickled
    for twin in pickle.loads(pickled), copy.deepcopy(result):
        assert contents(twin) == contents(result)
        assert twin.json() == result.json()


def test_a_report_reads_as_a_dict_and_a_subclass_keeps_its_attributes():
    report = Named().add("count", 2).add("score", 0.5)
    report.name = "best"
    twin = pickle.loads(pickle.dumps(report))
    assert (type(twin), twin.name, dict(twin)) == (Named, "best", {"count": 2, "score": 0.5})
    assert "score" in twin
    assert "loss" not in twin


def test_a_pickle_loads_after_its_class_has_gained_members():
    stored = (
        b"\x80\x02clockstep\nF1Scores\n)\x81}X\x02\x00\x00\x00f1G?\xe0\x00\x00\x00\x00\x00\x00sb."
    )
    assert pickle.loads(stored).f1 == 0.5


@pytest.mark.parametrize("counts", [[12], [0, 12], [2, 3, 4, 3], [0, 1, 10, 1], [5, 2, 5]])
def test_masks_pickle(counts):
    mask = lockstep.Mask.from_rle(counts, 3, 4)
    twin = pickle.loads(pickle.dumps(mask))
    assert (twin.height, twin.width, twin.area, twin.box) == (3, 4, sum(counts[1::2]), mask.box)


def test_a_metric_is_not_pickled_as_if_it_were_whole():
    with pytest.raises(lockstep.Error, match=r"only what this rank has seen.*state_dict\(world\)"):
        pickle.dumps(lockstep.Summary())
