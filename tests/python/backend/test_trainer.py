"""`lockstep.transformers.Trainer`, against scikit-learn and plain loops on the whole data."""

import json

import numpy as np
import pytest
import torch

import lockstep

transformers = pytest.importorskip("transformers")
sklearn = pytest.importorskip("sklearn.metrics")

from lockstep.transformers import Trainer  # noqa: E402


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.unused = torch.nn.Linear(4, 3), torch.nn.Linear(1, 1)

    def forward(self, values, labels):
        logits = self.used(values)
        return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


def samples_of(count):
    return [{"values": torch.randn(4), "labels": row % 3} for row in range(count)]


def outputs_of(model, samples):
    batch = transformers.default_data_collator(samples)
    with torch.no_grad():
        outputs = model(**{name: part.to(model.used.weight.device) for name, part in batch.items()})
    return outputs["loss"].item(), outputs["logits"].cpu(), batch["labels"]


@pytest.fixture
def make(folder, device):
    def make_trainer(arguments=(), **options):
        given = {"per_device_eval_batch_size": 2, "disable_tqdm": True, **dict(arguments)}
        arguments = transformers.TrainingArguments(folder, use_cpu=device.type == "cpu", **given)
        options.setdefault("metrics", [lockstep.Classification(num_classes=3)])
        return Trainer(Model(), arguments, **options)

    return make_trainer


@pytest.mark.parametrize("count", [1, 7, 12])
@pytest.mark.parametrize("kind", [list, Stream])
def test_each_sample_counts_once(count, kind, make):
    trainer, samples = make({"dataloader_drop_last": True}), samples_of(count)
    scores = trainer.evaluate(kind(samples))
    loss, logits, labels = outputs_of(trainer.model, samples)
    assert scores["eval_samples"] == count
    assert scores["eval_loss"] == pytest.approx(loss, abs=1e-12)
    expected = sklearn.f1_score(labels, logits.argmax(1), average="weighted")
    assert scores["eval_weighted_f1"] == pytest.approx(expected)
    assert trainer.args.dataloader_drop_last


def test_predictions_in_memory_and_in_a_file(make, folder):
    trainer, samples = make(), samples_of(7)
    _, logits, labels = outputs_of(trainer.model, samples)
    kept = trainer.predict(samples)
    streamed = trainer.predict(samples, path=folder / "logits.npy")
    np.testing.assert_allclose(kept.predictions, logits)
    np.testing.assert_allclose(np.load(folder / "logits.npy"), logits)
    assert streamed.predictions is None
    accuracy = pytest.approx(sklearn.accuracy_score(labels, logits.argmax(1)))
    assert kept.metrics["test_accuracy"] == streamed.metrics["test_accuracy"] == accuracy


def test_scores_choose_the_best_model_and_stop_early(make, folder, unshared):
    class Falling(lockstep.Metric):
        """Best at the first evaluation."""

        calls = 0

        def update(self, logits, labels):
            pass

        def finish(self, totals):
            self.calls += 1
            return {"score": 1 / self.calls}

    each_step = {f"{name}_strategy": "steps" for name in ("eval", "save")}
    each_step |= {"eval_steps": 1, "save_steps": 1, "max_steps": 9, "learning_rate": 0.1}
    trainer = make(
        {"load_best_model_at_end": True, "metric_for_best_model": "own_score", **each_step},
        metrics={"own": Falling(), "top": lockstep.Classification(num_classes=3)},
        train_dataset=samples_of(24),
        eval_dataset=samples_of(5),
        callbacks=[transformers.EarlyStoppingCallback(2)],
    )
    trainer.train()
    first = json.loads((folder / "checkpoint-1/trainer_state.json").read_text())["log_history"][0]
    assert (trainer.state.global_step, trainer.state.best_global_step) == (3, 1)
    assert first["eval_top_samples"] == 5
    assert trainer.evaluate()["eval_loss"] == pytest.approx(first["eval_loss"], abs=1e-12)


def test_what_cannot_work_is_refused(make, monkeypatch):
    with pytest.raises(lockstep.Error, match="expected metrics or compute_metrics, got both"):
        make(compute_metrics=print)
    with pytest.raises(
        lockstep.Error, match="expected Lockstep's metrics, got a value of the type"
    ):
        make(metrics=[print])
    monkeypatch.setattr(transformers.Trainer, "prediction_step", lambda self, batch: None)
    with pytest.raises(lockstep.Error, match=r"prediction_step has other parameters. Install"):
        make()
