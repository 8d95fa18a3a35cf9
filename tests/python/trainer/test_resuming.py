"""Checkpoints in transformers' format. jobs/test_trainer.py resumes on other numbers of ranks."""

import copy
import json

import pytest
import torch
from heads import Stream, bert, case_of, outputs_on_all, padded, transformers

import lockstep
from lockstep.transformers import Trainer

EACH_STEP = {"save_strategy": "steps", "save_steps": 1}


def trained(kind, model, args, data, checkpoint=None):
    trainer = kind(copy.deepcopy(model), args, train_dataset=data, data_collator=padded)
    trainer.train(checkpoint and str(checkpoint))
    return trainer.model.state_dict()


@pytest.mark.parametrize("order", ["random", "group_by_length", "stream"])
def test_a_resumed_run_ends_as_the_whole_one(order, arguments, folder, world):
    samples = case_of("classifier", 9 * world.size).samples
    model = bert("SequenceClassification", num_labels=3, hidden_dropout_prob=0.2)
    data = Stream(samples) if order == "stream" else samples
    given = {"max_steps": 7, "gradient_accumulation_steps": 2, "optim": "adamw_torch"}
    if order != "stream":
        given["train_sampling_strategy"] = order
    whole = trained(Trainer, model, arguments(**given | EACH_STEP), data)
    for step in (3, 4):
        resumed = trained(Trainer, model, arguments(**given), data, folder / f"checkpoint-{step}")
        torch.testing.assert_close(resumed, whole, rtol=0, atol=1e-12)


def test_a_checkpoint_of_the_stock_trainer_goes_on_in_its_order(arguments, folder, world):
    if torch.cuda.device_count() in range(1, world.size):
        pytest.skip("the stock trainer needs a GPU for each rank")
    case = case_of("classifier", 6 * world.size)
    # With equal batches of rows and this argument, the stock trainer is exact too.
    given = {"num_train_epochs": 2, "average_tokens_across_devices": False}
    args = arguments(**given | EACH_STEP)
    whole = trained(transformers.Trainer, case.model, args, case.samples)
    world.barrier()
    resumed = trained(
        Trainer, case.model, arguments(**given), case.samples, folder / "checkpoint-4"
    )
    torch.testing.assert_close(resumed, whole, rtol=0, atol=1e-12)


def test_another_global_batch_is_refused(arguments, folder):
    case = case_of("classifier", 19)
    trained(Trainer, case.model, arguments(max_steps=1, **EACH_STEP), case.samples)
    saved, other = folder / "checkpoint-1", {"gradient_accumulation_steps": 2}
    with pytest.raises(lockstep.Error, match=r"times gradient_accumulation_steps 2, or pass"):
        trained(Trainer, case.model, arguments(**other), case.samples, saved)
    args = arguments(ignore_data_skip=True, **other)
    assert trained(Trainer, case.model, args, case.samples, saved)


def test_the_best_model_is_kept_and_training_stops_early(arguments, folder):
    case = case_of("causal", 24)
    held_out = case_of("causal", 5, seed=1).samples
    args = arguments(
        **EACH_STEP,
        eval_strategy="steps",
        eval_steps=1,
        max_steps=30,
        learning_rate=3,
        load_best_model_at_end=True,
        save_total_limit=1,
    )
    trainer = Trainer(
        case.model,
        args,
        train_dataset=case.samples,
        eval_dataset=held_out,
        data_collator=padded,
        metrics=[lockstep.Perplexity()],
        callbacks=[transformers.EarlyStoppingCallback(2)],
    )
    trainer.train()
    losses = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]
    best = losses.index(min(losses)) + 1
    assert trainer.state.global_step == best + 2 < 30
    assert [each.name for each in folder.glob("checkpoint-*")] == [f"checkpoint-{best}"]
    assert outputs_on_all(case.model, held_out)[0].loss.item() == pytest.approx(min(losses), 1e-5)
    saved = json.loads((folder / f"checkpoint-{best}/trainer_state.json").read_text())
    assert saved["best_metric"] == min(losses)
