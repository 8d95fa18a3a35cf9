import copy
import json
import math

import numpy as np
import pytest
import torch
from torch.nn import functional

import lockstep
from training import share


@pytest.fixture(params=["tensor", "numpy"])
def score(request, world):
    """Gives each rank its rows of the arrays, in either form."""

    def run(metric, *arrays):
        own = [share(array, world) for array in arrays]
        metric.update(
            *(part.to(world.device) if request.param == "tensor" else part.numpy() for part in own)
        )
        return metric.compute(world)

    return run


def test_scores_of_classes_follow_their_definitions(score):
    logits, labels = torch.randn(50, 4), torch.randint(4, (50,))
    counts = torch.bincount(labels * 4 + logits.argmax(1), minlength=16).view(4, 4)
    f1 = 2 * counts.diag() / (counts.sum(0) + counts.sum(1))
    result = score(lockstep.Classification(num_classes=4, top_k=2), logits, labels)
    assert result.accuracy == counts.trace().item() / 50
    assert result.top_k_accuracy == logits.topk(2).indices.eq(labels[:, None]).sum().item() / 50
    assert [each.f1 for each in result.per_class] == pytest.approx(f1.tolist())
    assert result.macro.f1 == pytest.approx(f1.mean().item())
    assert score(lockstep.ConfusionMatrix(num_classes=4), logits, labels).counts.equal(counts)
    loss = functional.cross_entropy(logits, labels).item()
    assert score(lockstep.Perplexity(), logits, labels).perplexity == pytest.approx(math.exp(loss))
    gap = abs(logits.softmax(1).amax(1).mean().item() - result.accuracy)
    assert score(lockstep.Calibration(num_bins=1), logits, labels).expected_error == pytest.approx(
        gap
    )


def test_ranking_and_summary(score):
    scores, labels, weights = torch.randn(40), torch.arange(40) % 3 == 0, torch.rand(40)
    ordered = scores[labels][:, None].gt(scores[~labels]).double().mean().item()
    assert score(lockstep.BinaryRanking(), scores, labels).auroc == pytest.approx(ordered)
    summary = score(lockstep.Summary(), scores, weights)
    assert (summary.mean, summary.max) == pytest.approx(
        (np.average(scores, weights=weights), float(scores.max()))
    )


def test_segmentation_of_low_resolution_logits(score):
    logits, labels = torch.randn(5, 3, 4, 4), torch.randint(3, (5, 8, 8))
    found = functional.interpolate(logits, 8, mode="bilinear").argmax(1)
    ious = [
        (((found == c) & (labels == c)).sum() / ((found == c) | (labels == c)).sum()).item()
        for c in range(3)
    ]
    result = score(lockstep.Segmentation(num_classes=3), logits, labels)
    assert [each.iou for each in result.per_class] == pytest.approx(ious)


@pytest.mark.parametrize("shape", [(1, 2, 2), (1, 1, 2, 2)])
def test_segmentation_of_one_logit_a_pixel(score, shape):
    logits, labels = torch.tensor([3.0, -3, 3, -3]).view(shape), torch.tensor([[[1, 1], [0, 0]]])
    assert score(lockstep.Segmentation(num_classes=2), logits, labels).mean_iou == 1 / 3
    with pytest.warns(lockstep.Warning, match="took 4 scores for logits"):
        score(lockstep.Segmentation(num_classes=2), logits.sigmoid(), labels)


def test_segmentation_maps_labels_and_warns_of_masks_of_255(score):
    found, labels = torch.tensor([[[0, 0, 1, 2]]]), torch.tensor([[[1, 1, 0, 2]]])
    swapping = lockstep.Segmentation(num_classes=3, label_map={0: 1, 1: 0})
    assert score(swapping, found, labels).mean_iou == 1
    masks = torch.tensor([[[0, 0, 255, 255]]], dtype=torch.uint8)
    with pytest.warns(lockstep.Warning, match="map 255 to 1"):
        assert score(lockstep.Segmentation(num_classes=2), found * 0, masks).mean_iou == 1
    mapping = lockstep.Segmentation(num_classes=2, label_map={255: 1})
    assert score(mapping, found * 0, masks).mean_iou == 0.25


def test_a_table_over_a_vocabulary_has_only_the_words_that_came():
    metric = lockstep.Classification(num_classes=30_522)
    metric.update([7, 30_000], [7, 9])
    rows = metric.compute(None).table().split("\n\n")[1].splitlines()
    assert [row.split()[0] for row in rows[:-1]] == ["class", "7", "9", "30000"]
    assert rows[-1] == "and 30519 more, all 0 or undefined"


def test_tagging_by_indices_and_by_names(world, score):
    tags = ["O", "B-X", "I-X"]
    predicted, labels = torch.tensor([[1, 2, 0], [1, 0, 1]]), torch.tensor([[1, 2, 0], [1, 2, 0]])
    result = score(lockstep.Tagging(tags=tags, strict="iob2"), predicted, labels)
    assert (result.micro.correct, result.micro.predicted, result.per_type["X"].support) == (1, 3, 2)
    by_names = lockstep.Tagging(tags=tags, strict=lockstep.TagScheme.iob2)
    by_names.update(*([[tags[i] for i in row] for row in rows] for rows in (predicted, labels)))
    assert by_names.compute(None).json() == result.json()


@pytest.mark.parametrize("with_ids", [False, True])
def test_detection_takes_lists_of_dicts(world, with_ids):
    box, far = [[0.0, 0, 40, 40]], [[90.0, 90, 99, 99]]
    # By score: a hit, a miss, a hit, and an object that is never found.
    images = [(box, 0.9), (far, 0.8), (box, 0.7), ([], 0)]
    metric = lockstep.Detection(categories={5: "cat"})
    padding = [0] if with_ids else []
    for i in [*range(world.rank, 4, world.size), *padding]:
        boxes, confidence = images[i]
        found = {
            "boxes": np.array(boxes),
            "scores": [confidence] * len(boxes),
            "labels": [5] * len(boxes),
        }
        truth = {
            "boxes": torch.tensor(box, device=world.device),
            "labels": torch.tensor([5]),
            "iscrowd": torch.zeros(1),
        }
        metric.update([found], [truth | ({"image_id": torch.tensor([i])} if with_ids else {})])
    result = metric.compute(world)
    assert (result.images, result.ar[2], len(result.stats)) == (4, 0.5, 12)
    assert result.ap == result.per_class[5].ap == pytest.approx((26 + 25 * 2 / 3) / 101)
    with pytest.raises(lockstep.Error, match=r"got the keys \['boxes'\]"):
        metric.update([{"boxes": box}], [{"boxes": box, "labels": [5]}])


def test_results_print_as_tables_and_flatten(world):
    metric = lockstep.Classification(num_classes=2)
    metric.update([0, 1, 1], [0, 1, 0])
    result = metric.compute(None)
    assert str(result) + "\n" == result.table()
    assert "0.6667" in str(result)
    flat = result.to_dict("val/", breakdown=True)
    assert (flat["val/samples"], flat["val/recall/0"]) == (3, 0.5)
    assert result.to_dict() == {
        k: v for k, v in json.loads(result.json()).items() if k != "per_class"
    }
    assert repr(result.micro).startswith("F1Scores(f1=0.66")


class Median(lockstep.Metric):
    def __init__(self):
        super().__init__()
        self.state.declare("values", lockstep.Merge.concatenate, torch.float64)
        self.state.declare("updates", "sum", torch.int64)

    def update(self, values):
        self.state.flag(values.isnan(), values, "numbers", "Mask them.")
        self.state.add("values", values)
        self.state.add("updates", 1)

    def finish(self, totals):
        report = lockstep.Report().add("median", totals["values"].median())
        return report.add("updates", int(totals["updates"]))


def test_a_users_metric_merges_copies_and_resets(world):
    values, metric, summary = torch.randn(21), Median(), lockstep.Summary()
    metric.update(share(values, world).to(world.device))
    summary.update(1.0)
    twice = copy.deepcopy(metric)
    twice.merge(metric)
    results = lockstep.compute_all(
        world, {"once": metric, "twice": twice, "count": copy.deepcopy(summary)}
    )
    assert results["once"].to_dict() == {"median": values.median().item(), "updates": world.size}
    assert (results["twice"]["updates"], results["count"].sum) == (2 * world.size, world.size)
    if world.rank == 0:
        metric.update(torch.tensor([math.nan]))
    with pytest.raises(lockstep.Error, match="Mask them"):
        metric.compute(world)
    metric.reset()
    metric.update(torch.ones(1))
    assert metric.compute(world)["median"] == 1


def test_a_refused_update_fails_compute_on_every_rank(world):
    metric = lockstep.Classification(num_classes=2)
    if world.rank == 0:
        with pytest.raises(lockstep.Error, match="as labels, got None"):
            metric.update([0], None)
    with pytest.raises(lockstep.Error, match=r"rank 0.*as labels, got None"):
        metric.compute(world)


def test_compute_without_a_group_is_refused_on_several_ranks(world, several):
    summary = lockstep.Summary()
    summary.update(world.rank)
    with pytest.raises(lockstep.Error, match=r"this rank's samples only.*compute\(None\)"):
        summary.compute()
    assert summary.compute(None).mean == world.rank


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize(
    "make",
    [lockstep.Calibration, lockstep.Perplexity, lambda: lockstep.ClassRanking(num_classes=5)],
)
def test_probabilities_are_not_taken_for_logits(make, dtype, score):
    logits, labels = torch.randn(35, 5), torch.randint(5, (35,))
    score(make(), logits, labels)
    with pytest.raises(lockstep.Error, match="expected logits, got probabilities"):
        score(make(), logits.softmax(1).to(dtype).float(), labels)


@pytest.mark.parametrize(
    "kind", [lockstep.Classification, lockstep.ConfusionMatrix, lockstep.Segmentation]
)
def test_one_hot_rows_are_not_taken_for_classes(kind, score):
    is_image = kind is lockstep.Segmentation
    classes = torch.randint(5, (2, 35, *((5, 4) if is_image else ())))
    score(kind(num_classes=5), *(classes if is_image else classes.view(2, 7, 5)))
    with pytest.raises(lockstep.Error, match="got one-hot rows"):
        score(kind(num_classes=5), *functional.one_hot(classes, 5).movedim(-1, 2))


def test_tags_without_a_prefix():
    metric = lockstep.Tagging(tags=["DET", "ADJ", "NOUN", "X", "."])
    metric.update(["DET", "NOUN", "NOUN"], ["DET", "ADJ", "NOUN"])
    assert metric.compute(None).accuracy == pytest.approx(2 / 3)
    with pytest.raises(lockstep.Error, match="got 'B_PER'"):
        lockstep.Tagging(tags=["O", "B_PER", "I_PER"])


def test_a_table_has_no_escape_codes():
    metric = lockstep.Tagging(tags=["O", "B-\x1b[2J\x9bé"])
    metric.update(["B-\x1b[2J\x9bé"], ["O"])
    assert "?[2J?é" in str(metric.compute(None))


SMALL_BATCHES = {
    "Classification": ({"num_classes": 5, "top_k": 2}, "classes"),
    "ConfusionMatrix": ({"num_classes": 5}, "classes"),
    "Calibration": ({}, "classes"),
    "Perplexity": ({}, "classes"),
    "ClassRanking": ({"num_classes": 5}, "classes"),
    "MultiLabel": ({"num_classes": 5}, "flags"),
    "BinaryRanking": ({}, "flags"),
    "Regression": ({"num_outputs": 5}, "numbers"),
    "Summary": ({}, "numbers"),
}


@pytest.mark.parametrize("name", SMALL_BATCHES)
def test_many_small_batches_score_as_one_large_one(world, name):
    options, kind = SMALL_BATCHES[name]
    scores = torch.randn(2503, 5).float().double().to(world.device)
    labels = {
        "classes": torch.randint(5, (2503,)),
        "flags": torch.randint(2, (2503, 5)),
        "numbers": torch.rand(2503, 5),
    }[kind].to(world.device)
    whole, small = (getattr(lockstep, name)(**options) for _ in range(2))
    whole.update(scores, labels)
    small.update(scores[:9], labels[:9])
    small.reset()
    for number, rows in enumerate(torch.arange(2503, device=world.device).split(97)):
        batch = scores[rows], labels[rows]
        with torch.inference_mode(number % 2 == 0):
            small.update(*batch)
        # A loop may reuse its buffers.
        batch[0].fill_(math.nan)
        if number == 1:
            small = copy.deepcopy(small)
    assert small.compute(world).to_dict() == pytest.approx(whole.compute(world).to_dict(), 1e-12)


def test_rows_that_wait_to_be_scored_count_during_a_filler(world, several):
    metric = lockstep.Summary()
    sampler = lockstep.Sampler(world.size + 1, world, global_batch_size=world.size, fillers=True)
    for step, rows in enumerate(sampler.epoch(0)):
        metric.update(rows.double())
        total = metric.compute(world).sum if step == 1 else None
    assert total == sum(range(world.size + 1))
