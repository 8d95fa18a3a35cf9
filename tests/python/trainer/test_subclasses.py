"""Trainers with losses, steps and loaders of their own: transformers', and users'."""

import numpy as np
import pytest
import torch
from heads import (
    assert_same_training,
    case_of,
    check_training,
    on_device_of,
    outputs_on_all,
    padded,
    train_plainly,
    transformers,
    word_tokenizer,
)
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, DistributedSampler

import lockstep
from lockstep.transformers import Trainer, wrap


def split(model, batch):
    inputs = dict(batch)
    labels = inputs.pop("labels")
    return model(**inputs), labels


def with_class_weights(outputs, labels):
    weights = torch.tensor([1.0, 5.0, 0.2], device=labels.device)
    return cross_entropy(outputs.logits.mT, labels, weights)


def with_three_denominators(outputs, labels):
    is_rare = labels == 2
    rare = (outputs.logits[..., 0].square() * is_rare).sum() / is_rare.sum().clamp(min=1)
    return with_class_weights(outputs, labels) + 2 * outputs.logits[:, 0].tanh().mean() + rare + 1


def summed(outputs, labels):
    return cross_entropy(outputs.logits.mT, labels, reduction="sum") * 0.01


LOSSES = [with_class_weights, with_three_denominators, summed]


def trainer_with(loss, base):
    class Own(base):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            outputs, labels = split(model, inputs)
            return (loss(outputs, labels), outputs) if return_outputs else loss(outputs, labels)

    return Own


def check_both(kind, args, loss, **options):
    case = case_of("tagger", 19)
    trainer = kind(case.model, args, train_dataset=case.samples, data_collator=padded, **options)

    def loss_of(model, batch):
        return loss(*split(model, batch))

    check_training(trainer, case, loss_of=loss_of)
    expected = loss_of(case.model, on_device_of(case.model, padded(case.samples))).item()
    assert trainer.evaluate(case.samples)["eval_loss"] == pytest.approx(expected, rel=1e-10)


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("loss", LOSSES)
def test_a_compute_loss_of_ones_own(loss, accumulation, arguments):
    # Both ways to write it: wrapping the subclass, and deriving from the wrapped class.
    wrapped = wrap(trainer_with(loss, transformers.Trainer))
    kind = wrapped if accumulation == 1 else trainer_with(loss, Trainer)
    check_both(kind, arguments(gradient_accumulation_steps=accumulation), loss)


def test_a_loss_function_that_divides_by_the_count(arguments):
    def loss(outputs, labels, num_items_in_batch=None):
        total = cross_entropy(outputs.logits.mT, labels, reduction="sum")
        return total / (labels.ge(0).sum() if num_items_in_batch is None else num_items_in_batch)

    check_both(Trainer, arguments(gradient_accumulation_steps=2), loss, compute_loss_func=loss)


def test_a_loss_that_cannot_be_read_weighs_by_its_targets(arguments, world, recwarn):
    def loss(outputs, labels):
        return cross_entropy(outputs.logits.mT, labels).exp().log()

    check_both(trainer_with(loss, Trainer), arguments(gradient_accumulation_steps=2), loss)
    said = [str(each.message) for each in recwarn if each.category is lockstep.Warning]
    assert ["ends in LogBackward0" in text for text in said] == [True] * (world.rank == 0)


def test_counting_ahead_leaves_no_trace(arguments):
    """With several terms the later batches of a step run twice, and must seem to run once."""

    def final_state(loss):
        case = case_of("segmentation", 13)
        case.model.decode_head.dropout.p = 0.3
        args = arguments(gradient_accumulation_steps=3)
        kind = trainer_with(loss, Trainer)
        kind(case.model, args, train_dataset=case.samples, data_collator=padded).train()
        return case.model.state_dict()

    def mean(outputs, labels):
        return outputs.logits.square().mean()

    halves = final_state(lambda *both: mean(*both) / 2 + mean(*both) / 2)
    torch.testing.assert_close(halves, final_state(mean), rtol=0, atol=1e-10)


def test_a_training_step_of_ones_own(arguments):
    class Own(transformers.Trainer):
        passes = 1

        def training_step(self, model, inputs, num_items_in_batch=None):
            loss = self.compute_loss(model.train(), self._prepare_inputs(inputs))
            loss /= self.args.gradient_accumulation_steps
            for _ in range(self.passes):
                self.accelerator.backward(loss)
            return loss.detach()

    case = case_of("tagger", 13)
    args = arguments(gradient_accumulation_steps=2)
    trainer = wrap(Own)(case.model, args, train_dataset=case.samples, data_collator=padded)
    check_training(trainer, case)
    trainer.passes = 0
    with pytest.raises(lockstep.Error, match=r"one call of self\.accelerator\.backward.*got none"):
        trainer.train()


@pytest.mark.parametrize("kind", ["prepared", "plain", "ready-made"])
def test_a_loader_of_ones_own_with_batches_of_any_size(kind, arguments, world):
    case = case_of("tagger", 23)
    batches = [rows.tolist() for rows in torch.arange(23).tensor_split([1, 5, 7, 12, 13, 16, 21])]

    class Own(transformers.Trainer):
        def get_train_dataloader(self):
            loader = DataLoader(case.samples, batch_sampler=batches, collate_fn=padded)
            if kind == "ready-made":
                return list(loader)
            return self.accelerator.prepare(loader) if kind == "prepared" else loader

    trainer = wrap(Own)(case.model, arguments(gradient_accumulation_steps=2))
    size = 2 * world.size
    steps = [
        np.concatenate(batches[first : first + size]) for first in range(0, len(batches), size)
    ]
    expected = train_plainly(case.model, [[case.samples[row] for row in rows] for rows in steps])
    trainer.train()
    assert_same_training(trainer, expected, case.tolerance)


@pytest.mark.usefixtures("several")
def test_a_distributed_sampler_is_refused(arguments):
    class Own(Trainer):
        def _get_train_sampler(self, dataset=None):
            return DistributedSampler(dataset)

    case = case_of("tagger", 9)
    with pytest.raises(lockstep.Error, match=r"with a DistributedSampler\. Remove"):
        Own(case.model, arguments(), train_dataset=case.samples, data_collator=padded).train()


def test_generation(arguments, folder):
    torchmetrics = pytest.importorskip("torchmetrics")
    case = case_of("seq2seq", 13)
    case.model.generation_config.max_length = 6
    args = arguments(transformers.Seq2SeqTrainingArguments, predict_with_generate=True)
    trainer = wrap(transformers.Seq2SeqTrainer)(
        case.model,
        args,
        data_collator=padded,
        processing_class=word_tokenizer(),
        metrics={"wer": torchmetrics.text.WordErrorRate()},
    )
    outputs, batch = outputs_on_all(case.model, case.samples)
    labels = batch.pop("labels")
    expected = case.model.generate(**batch, num_beams=2).cpu()
    kept = trainer.predict(case.samples, num_beams=2)
    trainer.predict(case.samples, num_beams=2, path=folder / "tokens.npy")
    np.testing.assert_array_equal(kept.predictions, expected)
    np.testing.assert_array_equal(np.load(folder / "tokens.npy"), expected)

    scores = trainer.evaluate(case.samples, num_beams=2)
    texts = [
        trainer.processing_class.batch_decode(tokens.clamp(min=0), skip_special_tokens=True)
        for tokens in (expected, labels)
    ]
    assert scores["eval_wer"] == pytest.approx(torchmetrics.functional.text.word_error_rate(*texts))
    assert scores["eval_loss"] == pytest.approx(outputs.loss.item(), rel=1e-6)


def test_wrapping_anything_else_is_refused():
    assert wrap(transformers.Trainer) is wrap(Trainer) is Trainer
    with pytest.raises(lockstep.Error, match=r"expected a subclass of transformers\.Trainer"):
        wrap(torch.nn.Linear)
