"""torchmetrics' objects over ranks, against the same object on all the data."""

import pytest
import torch

import lockstep

torchmetrics = pytest.importorskip("torchmetrics")
pytestmark = pytest.mark.filterwarnings("ignore:.*will save all targets")

# Rank 1 gets the smaller share, and any further rank none.
BATCHES = [slice(0, 7), slice(7, 9), slice(9, 14), slice(14, 17)]
TEXTS = ["the cat sat", "a dog ran off", "the dog sat down", "it rains"] * 5


def classes():
    return torch.randn(17, 3).softmax(1), torch.randint(3, (17,))


def numbers():
    return torch.randn(17), torch.randn(17)


def boxes():
    corners = torch.rand(17, 2, 2) * 9
    truth = [{"boxes": torch.cat([c, c + 9], 1), "labels": torch.arange(2)} for c in corners]
    found = [t | {"boxes": t["boxes"] + torch.rand(2, 4), "scores": torch.rand(2)} for t in truth]
    return found, truth


def collection():
    kinds = torchmetrics.Precision, torchmetrics.Recall, torchmetrics.AUROC
    return torchmetrics.MetricCollection([kind("multiclass", num_classes=3) for kind in kinds])


def mean_ap():
    pytest.importorskip("torchvision")
    return torchmetrics.detection.MeanAveragePrecision()


CASES = {
    "mean": (lambda: torchmetrics.MeanMetric(), lambda: [torch.randn(17)]),
    "maximum": (lambda: torchmetrics.MaxMetric(), lambda: [torch.randn(17)]),
    "collection": (collection, classes),
    "wrapper": (
        lambda: torchmetrics.ClasswiseWrapper(
            torchmetrics.F1Score("multiclass", num_classes=3, average=None)
        ),
        classes,
    ),
    "arithmetic": (lambda: torchmetrics.MeanSquaredError() + torchmetrics.R2Score(), numbers),
    "pearson": (lambda: torchmetrics.PearsonCorrCoef(), numbers),
    "spearman": (lambda: torchmetrics.SpearmanCorrCoef(), numbers),
    "word errors": (lambda: torchmetrics.text.WordErrorRate(), lambda: (TEXTS[:17], TEXTS[1:18])),
    "bleu": (
        lambda: torchmetrics.text.BLEUScore(2),
        lambda: (TEXTS[:17], [[text] for text in TEXTS[2:19]]),
    ),
    "mean ap": (mean_ap, boxes),
}


def fed(metric, columns, batches, group=None):
    for number, batch in enumerate(batches):
        if group is None or number % min(group.size, 2) == group.rank:
            metric.update(*(column[batch] for column in columns))
    return metric


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-6, rtol=0, check_device=False)


@pytest.mark.parametrize("name", CASES)
def test_merges_unequal_and_empty_shares(name, world):
    make, draw = CASES[name]
    columns = draw()
    metric = make()
    # The second result shows that the first left each rank's own state.
    for end in 2, 4:
        fed(metric, columns, BATCHES[end - 2 : end], world)
        expected = fed(make(), columns, BATCHES[:end]).compute()
        assert_close(lockstep.compute_all(world, {name: metric})[name], expected)
    assert not torch.distributed.is_initialized()


@pytest.mark.parametrize("name", CASES)
def test_resumes_on_another_number_of_ranks(name, world, alone, folder):
    make, draw = CASES[name]
    columns, model = draw(), torch.nn.Linear(1, 1)
    saved = fed(make(), columns, BATCHES[:2], world)
    lockstep.Checkpoints(folder, model, world, objects={"score": saved}).save(step=1)
    expected = fed(make(), columns, BATCHES).compute()
    for group in alone, world:
        metric = make()
        lockstep.Checkpoints(folder, model, group, objects={"score": metric}).resume()
        assert_close(
            lockstep.compute_all(group, fed(metric, columns, BATCHES[2:], group)), expected
        )
    metric.reset()
    assert_close(lockstep.compute_all(world, fed(metric, columns, BATCHES, world)), expected)


def test_a_mean_over_ranks_is_refused(world, several):
    class Own(torchmetrics.Metric):
        def __init__(self):
            super().__init__()
            self.add_state("last", torch.zeros(()), "mean")

        def update(self, value):
            self.last = torch.tensor(float(value))

        def compute(self):
            return self.last

    metric = Own()
    metric.update(world.rank)
    with pytest.raises(lockstep.Error, match="Own merges 'last' by a mean over the ranks"):
        lockstep.compute_all(world, metric)


def test_a_plain_compute_is_of_all_ranks(world):
    predictions, labels = torch.randint(3, (2, 23), device=world.device)
    metric = torchmetrics.Accuracy("multiclass", num_classes=3).to(world.device)
    metric(predictions[world.rank :: world.size], labels[world.rank :: world.size])
    expected = predictions.eq(labels).double().mean().item()
    assert metric.compute().item() == pytest.approx(expected)
    metric.update(labels[:1], labels[:1])
    assert metric.compute().item() == pytest.approx(
        (23 * expected + world.size) / (23 + world.size)
    )
