"""A trainer's scores and predictions, against scikit-learn and one pass over the whole data."""

import copy
import math

import numpy as np
import pytest
import torch
from heads import HEADS, SizedStream, Stream, case_of, outputs_on_all, padded, transformers

import lockstep
from lockstep.transformers import Trainer

sklearn = pytest.importorskip("sklearn.metrics")


@pytest.fixture
def make(arguments):
    def make_trainer(case, given=(), **options):
        return Trainer(case.model, arguments(**dict(given)), **{"data_collator": padded} | options)

    return make_trainer


def scored(case, shift=False):
    """The logits and labels of all positions that have a label."""
    outputs, batch = outputs_on_all(case.model, case.samples)
    logits, labels = outputs.logits.cpu(), batch["labels"].cpu()
    if shift:
        logits, labels = logits[:, :-1], labels[:, 1:]
    if logits.dim() == 4:
        logits = torch.nn.functional.interpolate(logits, 8, mode="bilinear").movedim(1, -1)
    has_label = (labels != -100) & (labels != 255)
    return logits[has_label], labels[has_label]


@pytest.mark.parametrize("head", [*HEADS, "segmentation"])
def test_the_loss_is_the_models_own_over_the_whole_set(head, make):
    case = case_of(head, 13)
    trainer = make(case, {"dataloader_drop_last": True})
    expected = outputs_on_all(case.model, case.samples)[0].loss.item()
    for size in (1, 5):
        trainer.args.per_device_eval_batch_size = size
        loss = trainer.evaluate(case.samples)["eval_loss"]
        assert loss == pytest.approx(expected, rel=case.tolerance)
        case.model.requires_grad_(False)
    assert not any(each.requires_grad for each in case.model.parameters())


@pytest.mark.parametrize("count", [1, 19])
@pytest.mark.parametrize("kind", [list, Stream, SizedStream])
def test_each_sample_counts_once(count, kind, make):
    case = case_of("classifier", count)
    given = {"dataloader_drop_last": True, "accelerator_config": {"dispatch_batches": False}}
    trainer = make(case, given, metrics=[lockstep.Classification(num_classes=3)], per_class=True)
    scores = trainer.evaluate(kind(case.samples))
    logits, labels = scored(case)
    assert scores["eval_samples"] == count
    predicted = logits.argmax(1)
    expected = sklearn.f1_score(labels, predicted, average="weighted")
    assert scores["eval_weighted_f1"] == pytest.approx(expected)
    recall = sklearn.recall_score(labels, predicted, labels=[int(labels[0])], average=None)
    assert trainer.state.log_history[-1][f"eval_recall/{labels[0]}"] == pytest.approx(recall[0])


@pytest.mark.parametrize("head", ["causal", "gpt2", "masked", "seq2seq", "tagger", "segmentation"])
def test_default_inputs_for_heads_with_classes(head, make):
    torchmetrics = pytest.importorskip("torchmetrics")
    case = case_of(head, 11)
    logits, labels = scored(case, shift=head in ("causal", "gpt2"))
    classes = logits.shape[-1]
    metrics = {
        "ours": lockstep.Classification(num_classes=classes),
        "tokens": lockstep.Perplexity(),
        "theirs": torchmetrics.Accuracy("multiclass", num_classes=classes),
        "each": torchmetrics.Recall("multiclass", num_classes=classes, average=None),
        "text": torchmetrics.text.Perplexity(),
    }
    scores = make(case, metrics=metrics).evaluate(case.samples)
    accuracy = sklearn.accuracy_score(labels, logits.argmax(1))
    assert [scores["eval_ours_accuracy"], scores["eval_theirs"]] == pytest.approx([accuracy] * 2)
    loss = torch.nn.functional.cross_entropy(logits, labels).item()
    found = scores["eval_loss"], scores["eval_tokens_loss"], math.log(scores["eval_text"])
    assert found == pytest.approx([loss] * 3, rel=1e-5)
    recall = sklearn.recall_score(labels, logits.argmax(1), labels=[2], average=None)
    assert scores["eval_each/2"] == pytest.approx(recall[0])


def test_default_inputs_for_regression_and_several_labels(make):
    torchmetrics = pytest.importorskip("torchmetrics")
    case = case_of("regression", 7)
    metrics = [lockstep.Regression(), torchmetrics.PearsonCorrCoef()]
    scores = make(case, metrics=metrics).evaluate(case.samples)
    outputs, batch = outputs_on_all(case.model, case.samples)
    values, targets = outputs.logits.cpu().flatten(), batch["labels"].cpu()
    assert scores["eval_r2"] == pytest.approx(sklearn.r2_score(targets, values))
    assert scores["eval_pearsoncorrcoef"] == pytest.approx(np.corrcoef(values, targets)[0, 1], 1e-4)

    case = case_of("multi_label", 7)
    theirs = torchmetrics.MetricCollection({"f1": torchmetrics.F1Score("multilabel", num_labels=3)})
    metrics = {"ours": lockstep.MultiLabel(num_classes=3), "theirs": theirs}
    scores = make(case, metrics=metrics).evaluate(case.samples)
    outputs, batch = outputs_on_all(case.model, case.samples)
    expected = sklearn.f1_score(batch["labels"].cpu(), outputs.logits.cpu() > 0, average="micro")
    assert [scores["eval_ours_micro_f1"], scores["eval_theirs_f1"]] == pytest.approx([expected] * 2)


def test_a_metric_of_ones_own_gets_the_outputs_as_they_are(make):
    class Positions(lockstep.Metric):
        def __init__(self):
            super().__init__()
            self.state.declare("count", "sum", torch.int64)

        def update(self, logits, labels):
            assert logits.shape[:2] == labels.shape
            self.state.add("count", labels.ne(-100).sum())

        def finish(self, totals):
            return int(totals["count"])

    case = case_of("causal", 5)
    scores = make(case, metrics=[Positions()]).evaluate(case.samples)
    assert scores["eval_positions"] == sum(len(sample["labels"]) for sample in case.samples)


def test_packed_batches(make, folder):
    case = case_of("causal", 11)
    trainer = make(
        case,
        {"per_device_eval_batch_size": 4},
        data_collator=transformers.DataCollatorWithFlattening(),
        metrics=[lockstep.Perplexity()],
    )
    scores, (_, labels) = trainer.evaluate(case.samples), scored(case, shift=True)
    assert scores["eval_tokens"] == len(labels)
    assert scores["eval_perplexity_loss"] == pytest.approx(scores["eval_loss"], rel=1e-5)
    assert_predictions(trainer, case, case.samples, folder)


def assert_predictions(trainer, case, data, folder):
    outputs, batch = outputs_on_all(case.model, case.samples)
    is_word = batch["attention_mask"].bool().cpu().numpy()
    kept = trainer.predict(data)
    streamed = trainer.predict(data, path=folder / "logits.npy")
    assert streamed.predictions is None
    assert streamed.metrics["test_loss"] == kept.metrics["test_loss"]
    np.testing.assert_array_equal(np.load(folder / "logits.npy"), kept.predictions)
    np.testing.assert_allclose(kept.predictions[is_word], outputs.logits.cpu()[is_word], atol=1e-5)
    np.testing.assert_array_equal(kept.label_ids[:, 1:], batch["labels"].cpu()[:, 1:])


@pytest.mark.parametrize("kind", [list, Stream])
def test_predictions_come_in_the_order_of_the_data(kind, make, folder):
    case = case_of("tagger", 13)
    given = {"train_sampling_strategy": "group_by_length", "dataloader_drop_last": True}
    given["dataloader_num_workers"] = 2 if kind is Stream else 0
    assert_predictions(make(case, given), case, kind(case.samples), folder)


def test_compute_metrics_gets_what_one_process_gives_it(make):
    case, seen = case_of("tagger", 13), []

    def compute_metrics(given, compute_result=True):
        seen.append((given, compute_result))
        return {"calls": len(seen)}

    given = {"include_for_metrics": ["inputs", "loss"], "dataloader_drop_last": True}
    scores = make(case, given, compute_metrics=compute_metrics).evaluate(case.samples)
    whole, batch = seen.pop()[0], padded(case.samples)
    assert (scores["eval_calls"], whole.losses.shape) == (1, (13,))
    np.testing.assert_array_equal(whole.label_ids, batch["labels"])
    np.testing.assert_array_equal(whole.inputs.clip(0), batch["input_ids"])

    given = {"eval_do_concat_batches": False}
    make(case, given, compute_metrics=compute_metrics).evaluate(case.samples)
    assert list(map(len, seen.pop()[0].predictions)) == [2] * 6 + [1]

    given = {"batch_eval_metrics": True}
    scores = make(case, given, compute_metrics=compute_metrics).evaluate(case.samples)
    calls = [(len(each.label_ids), is_last) for each, is_last in seen]
    assert (scores["eval_calls"], calls) == (7, [(2, False)] * 6 + [(1, True)])


def test_logits_that_cannot_fit_are_refused_at_the_first_batch(make):
    case, loaded = case_of("masked", 1), []

    class Huge(torch.utils.data.Dataset):
        def __len__(self):
            return 10**10

        def __getitem__(self, index):
            loaded.append(index)
            return case.samples[0]

    trainer = make(case, compute_metrics=print, check_data=False)
    with pytest.raises(lockstep.Error, match=r"metrics=\[lockstep.Classification\(num_classes=23"):
        trainer.evaluate(Huge())
    assert len(loaded) == 2
    with pytest.raises(lockstep.Error, match=r"GB are free. Stream them to a file"):
        trainer.predict(Huge())


def test_random_masks_do_not_depend_on_the_ranks(make, world):
    case = case_of("masked", 9)

    def masking(samples):
        batch = padded(samples)
        batch["input_ids"][torch.rand(batch["input_ids"].shape) < 0.3] = 1
        return batch

    trainer = make(case, data_collator=masking)
    first = trainer.evaluate(case.samples)["eval_loss"]
    world.seed_per_rank(7)
    assert trainer.evaluate(case.samples)["eval_loss"] == first
    assert first != pytest.approx(outputs_on_all(case.model, case.samples)[0].loss.item())


def test_all_ranks_score_the_model_of_rank_zero(make, world):
    case = case_of("classifier", 7)
    expected = outputs_on_all(copy.deepcopy(case.model), case.samples)[0].loss.item()
    case.model.classifier.bias.data[0] += world.rank
    assert make(case).evaluate(case.samples)["eval_loss"] == pytest.approx(expected)


def test_persistent_workers_score_the_data_that_was_given(make):
    case = case_of("classifier", 7)
    trainer = make(case, {"dataloader_num_workers": 1, "dataloader_persistent_workers": True})
    trainer.evaluate(case.samples[:2])
    expected = outputs_on_all(case.model, case.samples)[0].loss.item()
    assert trainer.evaluate(case.samples)["eval_loss"] == pytest.approx(expected)


def test_scoring_nothing_is_an_error(make):
    case = case_of("masked", 7)
    unlabelled = [{"input_ids": sample["input_ids"]} for sample in case.samples]
    ignored = [sample | {"labels": [-100] * len(sample["labels"])} for sample in case.samples]
    for options in ({}, {"metrics": [lockstep.Perplexity()]}, {"compute_metrics": lambda _: {}}):
        trainer = make(case, **options)
        for data, found in (unlabelled, "without them"), (ignored, "-100"), ([], "empty data set"):
            with pytest.raises(lockstep.Error, match=f"to score.*{found}"):
                trainer.evaluate(data)
        assert not any(map(math.isnan, trainer.predict(unlabelled).metrics.values()))
        expected = outputs_on_all(case.model, case.samples[2:])[0].loss.item()
        scores = trainer.evaluate(ignored[:2] + case.samples[2:])
        assert scores["eval_loss"] == pytest.approx(expected)


def test_a_metric_that_fails_on_one_rank_stops_all(make, world):
    def inputs(logits, labels):
        if world.rank == world.size - 1:
            raise RuntimeError("no such column")
        return logits, labels

    case = case_of("classifier", 13)
    trainer = make(case, metrics=[lockstep.Classification(num_classes=3)], metric_inputs=inputs)
    with pytest.raises(RuntimeError, match="no such column"):
        trainer.evaluate(case.samples)
    assert world.all_reduce(1) == world.size


def test_what_cannot_work_is_refused(make, folder, monkeypatch):
    case = case_of("classifier", 3)
    with pytest.raises(lockstep.Error, match="expected metrics or compute_metrics, got both"):
        make(case, metrics=[lockstep.Summary()], compute_metrics=print)
    with pytest.raises(lockstep.Error, match="or torchmetrics', got a value of the type"):
        make(case, metrics=[print])
    with pytest.raises(lockstep.Error, match="got the folder"):
        make(case).predict(case.samples, path=folder)
    monkeypatch.setattr(transformers.Trainer, "evaluation_loop", lambda self, loader: None)
    with pytest.raises(lockstep.Error, match=r"evaluation_loop has other parameters. Install"):
        make(case)


class Field(torch.nn.Module):
    """Predicts three numbers, in one of the ways that need a plain evaluation."""

    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        self.layers = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Tanh())

    def forward(self, x, labels):
        values = self.layers(x)
        if self.kind == "gradient":
            with torch.enable_grad():
                x = x.detach().requires_grad_()
                (values,) = torch.autograd.grad(self.layers(x).sum(), x)
        elif self.kind == "numpy":
            values = torch.tensor(np.sort(values.cpu().numpy()), device=x.device)
        return {"loss": torch.nn.functional.mse_loss(values, labels), "logits": values}


def samples_of(x):
    return [{"x": row, "labels": row.cos()} for row in x]


@pytest.mark.parametrize("kind", ["gradient", "numpy", "offloaded"])
@pytest.mark.filterwarnings("ignore::lockstep.Warning")
def test_a_model_whose_loss_cannot_be_read_predicts_as_alone(kind, arguments, monkeypatch):
    model, x = Field(kind).requires_grad_(kind != "offloaded"), torch.randn(7, 3)
    with torch.no_grad():
        expected = model(x, x.cos())
    monkeypatch.setenv("LOCKSTEP_DEBUG_OFFLOAD", "1")
    result = Trainer(model, arguments(), offload=kind == "offloaded").predict(samples_of(x))
    np.testing.assert_allclose(result.predictions, expected["logits"])
    assert result.metrics["test_loss"] == pytest.approx(expected["loss"].item())


def test_compute_metrics_and_callbacks_see_what_one_process_would(arguments):
    torchmetrics, seen = pytest.importorskip("torchmetrics"), []

    def count(prediction):
        total = torchmetrics.SumMetric()
        total.update(len(prediction.predictions))
        return {"count": total.compute().item()}

    class Peek(transformers.TrainerCallback):
        def on_prediction_step(self, *_, eval_dataloader, **__):
            seen.append(len(eval_dataloader.dataset))

        def on_evaluate(self, *_, eval_dataloader, **__):
            seen.append(next(iter(eval_dataloader))["x"].shape)

    trainer = Trainer(Field("plain"), arguments(), compute_metrics=count, callbacks=[Peek()])
    assert trainer.evaluate(samples_of(torch.randn(7, 3)))["eval_count"] == 7
    assert (seen[0], seen[-1]) == (7, (2, 3))


def test_one_rank_may_stop_in_the_middle_of_a_step(arguments, world):
    class Stop(transformers.TrainerCallback):
        def on_substep_end(self, args, state, control, **_):
            control.should_training_stop = world.rank == 0 and state.global_step == 1

    data, given = samples_of(torch.randn(50, 3)), arguments(gradient_accumulation_steps=2)
    trainer = Trainer(Field("plain"), given, train_dataset=data, callbacks=[Stop()])
    assert trainer.train().global_step == 1
