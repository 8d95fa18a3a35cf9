"""Multi-label scores, rankings and regression, against scikit-learn and against one process."""

import contextlib
import copy

import numpy as np
import pytest
import torch

import lockstep
from training import share

reference = pytest.importorskip("sklearn.metrics")


@pytest.fixture
def score(world):
    """In uneven batches on all ranks. If `is_exact`, one update of all gives the same bits."""

    def run(metric, *tensors, is_exact=True):
        whole = copy.deepcopy(metric)
        whole.update(*(tensor.to(world.device) for tensor in tensors))
        shares = (share(tensor, world).to(world.device).split(7) for tensor in tensors)
        for batch in zip(*shares, strict=True):
            metric.update(*batch)
        result = metric.compute(world)
        assert not is_exact or result.json() == whole.compute(None).json()
        return result

    return run


def near(expected):
    return pytest.approx(expected, rel=1e-12)


def tied_logits(labels):
    return (torch.randn(labels.shape) + 2 * labels - 1).round(decimals=1).float()


@pytest.mark.parametrize("kind", ["logits", "probabilities", "flags"])
def test_multi_label(score, kind):
    labels = (torch.rand(90, 5) < 0.3).double()
    logits = tied_logits(labels)
    flags = logits.sigmoid() >= 0.4
    given = {"logits": logits, "probabilities": logits.sigmoid(), "flags": flags}[kind]
    metric = lockstep.MultiLabel(
        num_classes=5, threshold=0.4, probabilities=kind == "probabilities"
    )
    # Ignored samples change nothing.
    result = score(metric, torch.cat([given, given[:9]]), torch.cat([labels, labels[:9] * 0 - 100]))
    assert result.samples == 90
    assert result.subset_accuracy == near(reference.accuracy_score(labels, flags))
    assert result.hamming_loss == near(reference.hamming_loss(labels, flags))
    for average in "micro", "macro", "weighted", "samples":
        ours = getattr(result, average.replace("samples", "per_sample"))
        rows = (flags | labels.bool()).any(1)
        expected = reference.precision_recall_fscore_support(
            labels[rows], flags[rows], average=average, zero_division=0
        )
        assert (ours.precision, ours.recall, ours.f1) == near(expected[:3])


@pytest.mark.parametrize("images", [2, 30])
def test_multi_label_pixels_of_several_tiles_with_their_channels_first(images):
    logits = torch.randn(images, 5, 60_000 // images).movedim(1, -1)
    labels = (torch.rand(images, 5, 60_000 // images) < 0.3).movedim(1, -1)
    metric = lockstep.MultiLabel(num_classes=5)
    metric.update(logits, labels)
    result = metric.compute(None)
    rows = labels.flatten(0, 1).numpy(), logits.flatten(0, 1).ge(0).numpy()
    assert (result.samples, result.subset_accuracy) == (60_000, reference.accuracy_score(*rows))
    assert result.macro.f1 == near(reference.f1_score(*rows, average="macro"))


@pytest.mark.parametrize("thresholds", [None, 33])
@pytest.mark.parametrize("multi_label", [False, True])
def test_class_ranking(score, multi_label, thresholds):
    labels = torch.rand(120, 3) < 0.3 if multi_label else torch.randint(3, (120,))
    flags = labels if multi_label else torch.nn.functional.one_hot(labels).bool()
    logits = tied_logits(flags.int())
    logits[60:] = logits[:60]
    metric = lockstep.ClassRanking(
        num_classes=3, multi_label=multi_label, num_thresholds=thresholds
    )
    result = score(metric, logits, labels)
    exact = 1 / (1 + logits.double().neg().exp()) if multi_label else logits.double().softmax(1)
    probabilities = exact.mul(32).floor() / 32 if thresholds else exact
    for average in "macro", "weighted":
        auroc = reference.roc_auc_score(flags, probabilities, average=average)
        precision = reference.average_precision_score(flags, probabilities, average=average)
        assert result[f"{average}_auroc"] == near(auroc)
        assert result[f"{average}_average_precision"] == near(precision)
    if not multi_label and not thresholds:
        assert result.macro_auroc == near(reference.roc_auc_score(labels, exact, multi_class="ovr"))

    for ours, truth, scores in zip(result.per_class, flags.T, probabilities.T, strict=True):
        precision, recall, steps = reference.precision_recall_curve(truth, scores)
        kept = np.flatnonzero(np.isin(steps, scores[truth]))[::-1]
        points = ours.curve.thresholds, ours.curve.precision, ours.curve.recall
        np.testing.assert_allclose(
            torch.stack(points), [steps[kept], precision[kept], recall[kept]]
        )
        best = max(reference.f1_score(truth, scores >= step) for step in steps[kept])
        assert ours.best.f1 == near(best)
        assert reference.f1_score(truth, scores >= ours.best.threshold * (1 - 1e-14)) == near(best)


def test_class_ranking_keeps_large_logits_and_probabilities_on_its_thresholds_apart(score):
    labels = torch.rand(99, 2) < 0.5
    logits = 50 + tied_logits(labels.int())
    result = score(lockstep.ClassRanking(num_classes=2, multi_label=True), logits, labels)
    assert result.macro_auroc == near(reference.roc_auc_score(labels, logits))
    options = {"multi_label": True, "probabilities": True, "num_thresholds": 101}
    for dtype in torch.float32, torch.float64:
        percentages = (torch.randint(101, (99, 2)) / 100).to(dtype)
        result = score(lockstep.ClassRanking(num_classes=2, **options), percentages, labels)
        assert result.macro_auroc == near(reference.roc_auc_score(labels, percentages))


def test_binary_ranking_tells_large_integers_apart(score):
    places, labels = torch.randint(9, (40,)), torch.rand(40) < 0.5
    result = score(lockstep.BinaryRanking(), places + 2**62, labels)
    assert result.auroc == near(reference.roc_auc_score(labels, places))
    assert result.average_precision == near(reference.average_precision_score(labels, places))


@pytest.mark.parametrize("outputs", [1, 3])
def test_regression_far_from_zero(score, outputs):
    targets = 1e9 + torch.randn(80, outputs)
    targets[:, 1:] = 0.1
    predictions = targets + torch.randn(80, outputs) * torch.tensor([0.5, 0.5, 0])[:outputs]
    result = score(lockstep.Regression(num_outputs=outputs), predictions, targets, is_exact=False)
    assert result.mae == near(reference.mean_absolute_error(targets, predictions))
    assert result.mse == near(reference.mean_squared_error(targets, predictions))
    assert result.rmse == near(reference.root_mean_squared_error(targets, predictions))
    assert (result.samples, result.max_error) == (80, (targets - predictions).abs().max())
    r2 = reference.r2_score(targets[:, 0], predictions[:, 0])
    assert [each.r2 for each in result.per_output] == pytest.approx([r2, 0, 1][:outputs], rel=1e-6)


def test_state_does_not_grow_with_the_samples(alone):
    for metric, labels in (
        (lockstep.Regression(num_outputs=3), torch.randn(8, 3)),
        (lockstep.MultiLabel(num_classes=3), torch.ones(8, 3)),
        (lockstep.ClassRanking(num_classes=3, num_thresholds=10), torch.ones(8).long()),
    ):
        sizes = set()
        for _ in range(3):
            metric.update(torch.randn(8, 3), labels)
            state = metric.state_dict(alone).values()
            sizes.add(sum(each.numel() for each in state if torch.is_tensor(each)))
        assert len(sizes) == 1


@pytest.mark.parametrize(
    ("kind", "options", "predictions", "labels", "message"),
    [
        ("MultiLabel", {}, [[1.0, -2]], [[1, 0.3]], "labels of 0 or 1, got 0.3"),
        ("MultiLabel", {}, [[1, 2]], [[1, 0]], "predictions of 0 or 1, got 2"),
        ("MultiLabel", {}, [[1.0, -2]], [1], "one shape, with the 2 classes last"),
        ("MultiLabel", {"probabilities": True}, [[1.0, -2]], [[1, 0]], "from 0 to 1, got -2"),
        ("ClassRanking", {}, [[np.nan, 2]], [1], "got NaN"),
        ("ClassRanking", {"num_thresholds": 5}, [[np.inf, 2]], [1], "finite largest logit"),
        ("ClassRanking", {"max_bytes": 30}, [[1.0, 2]] * 2, [1, 0], "got 36.*num_thresholds"),
        ("Regression", None, [[1.0], [2.0]], [1.0, 2.0], "nothing is broadcast"),
        ("Regression", None, [[1.0, 2.0]], [[1.0, 2.0]], "Set num_outputs"),
        ("Segmentation", {}, np.ones((1, 2, 3, 3)), np.ones((1, 2, 3, 3), int), "one-hot labels"),
        ("Regression", None, [1.0], [np.nan], "finite targets, got NaN"),
    ],
)
def test_bad_input_fails_on_every_rank(world, kind, options, predictions, labels, message):
    metric = getattr(lockstep, kind)(**({} if options is None else options | {"num_classes": 2}))
    if world.rank == 0:
        with contextlib.suppress(lockstep.Error):
            metric.update(predictions, labels)
    with pytest.raises(lockstep.Error, match=f"rank 0.*{message}"):
        metric.compute(world)


@pytest.mark.parametrize("kind", [lockstep.MultiLabel, lockstep.ClassRanking])
def test_probabilities_that_are_taken_for_logits_get_a_warning(world, kind):
    """For several labels they may well be logits. For one label, they are refused."""
    metric = kind(num_classes=2, **({} if kind is lockstep.MultiLabel else {"multi_label": True}))
    metric.update([[0.1, 0.9]], [[0, 1]])
    with pytest.warns(lockstep.Warning, match="Set the option `probabilities`"):
        metric.compute(world)
