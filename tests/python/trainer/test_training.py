"""A trainer's weights and logged losses, against a plain loop on the global batch."""

import copy
import ctypes
import random

import pytest
import torch
from heads import (
    BERT,
    HEADS,
    STILL,
    Case,
    SizedStream,
    Stream,
    assert_same_training,
    bert,
    case_of,
    check_training,
    global_batch_size,
    outputs_on_all,
    padded,
    shuffled_batches,
    train_plainly,
    transformers,
    word_tokenizer,
)
from torch.utils.data import DataLoader

import lockstep
from lockstep._support.replacing import replaced
from lockstep.transformers import Trainer

accelerate = pytest.importorskip("accelerate")


def trainer_of(case, args, **options):
    options = {"train_dataset": case.samples, "data_collator": padded} | options
    return Trainer(case.model, args, **options)


@pytest.mark.parametrize("accumulation", [1, 3])
@pytest.mark.parametrize("head", HEADS)
def test_each_head(head, accumulation, arguments):
    case = case_of(head, 19)
    args = arguments(gradient_accumulation_steps=accumulation)
    check_training(trainer_of(case, args), case)


@pytest.mark.parametrize("seed", range(12))
def test_any_split_gives_the_plain_loop(seed, arguments, world):
    """The suite runs on several numbers of ranks, each of which draws other cases."""
    draw = random.Random(f"{seed} {world.size}")
    head = draw.choice(HEADS)
    case = case_of(head, draw.randint(1, 30), seed)
    collator = padded
    if head == "causal" and draw.random() < 0.7:
        collator = transformers.DataCollatorWithFlattening()
    elif head != "multi_label" and draw.random() < 0.5:
        collator = padded_further
    args = arguments(
        per_device_train_batch_size=draw.randint(1, 4),
        per_device_eval_batch_size=draw.randint(1, 5),
        gradient_accumulation_steps=draw.randint(1, 4),
        num_train_epochs=draw.randint(1, 2),
        max_grad_norm=draw.choice([0, 0.5]),
    )
    trainer = trainer_of(case, args, data_collator=collator)
    check_training(trainer, case)
    data = draw.choice([list, Stream, SizedStream])(case.samples)
    expected = outputs_on_all(case.model, case.samples)[0].loss.item()
    assert trainer.evaluate(data)["eval_loss"] == pytest.approx(expected, rel=case.tolerance)


def padded_further(samples):
    return {
        name: torch.nn.functional.pad(part, (0, 3), value=-100 if name == "labels" else 0)
        if part.dim() == 2
        else part
        for name, part in padded(samples).items()
    }


def test_batch_norm_spans_the_ranks(arguments):
    case = case_of("segmentation", 13)
    check_training(trainer_of(case, arguments()), case)


def test_training_after_evaluating(arguments):
    case = case_of("classifier", 11)
    trainer = trainer_of(case, arguments(eval_strategy="epoch"), eval_dataset=case.samples)
    trainer.evaluate()
    check_training(trainer, case)
    check_training(trainer, case)


def test_drop_last_drops_the_short_global_batch(arguments, world):
    case = case_of("tagger", 11 * world.size)
    args = arguments(gradient_accumulation_steps=2, dataloader_drop_last=True, num_train_epochs=2)
    check_training(trainer_of(case, args), case)


def test_batches_without_targets(arguments, world):
    case = case_of("pretraining", 8 * world.size)
    single = case_of("masked", 8 * world.size)
    for each in (case, single):
        for sample in each.samples[: 2 * world.size] + each.samples[-3:]:
            sample["labels"] = [-100] * len(sample["labels"])
        args = arguments(gradient_accumulation_steps=2, train_sampling_strategy="sequential")
        batches = DataLoader(each.samples, global_batch_size(args), collate_fn=list)
        trainer = trainer_of(each, args)
        expected = train_plainly(each.model, batches)
        trainer.train()
        assert_same_training(trainer, expected, each.tolerance)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_without_a_length(workers, arguments):
    case = case_of("tagger", 29)
    args = arguments(gradient_accumulation_steps=2, dataloader_num_workers=workers)
    loader = DataLoader(
        Stream(case.samples), global_batch_size(args), collate_fn=list, num_workers=workers
    )
    batches = [*loader, *loader]
    args.max_steps = len(batches)
    trainer = trainer_of(case, args, train_dataset=Stream(case.samples))
    expected = train_plainly(case.model, batches)
    trainer.train()
    assert_same_training(trainer, expected, case.tolerance)


def test_workers(arguments):
    case = case_of("tagger", 13)
    workers = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
    check_training(trainer_of(case, arguments(num_train_epochs=2, **workers)), case)


def test_groups_by_length_span_the_global_batch(arguments):
    case, seen = case_of("tagger", 25), []
    args = arguments(gradient_accumulation_steps=2, train_sampling_strategy="group_by_length")
    trainer = trainer_of(case, args)
    case.model.register_forward_pre_hook(
        lambda _, __, inputs: seen.extend(
            [] if lockstep.is_filler() else inputs["attention_mask"].sum(1).tolist()
        ),
        with_kwargs=True,
    )
    trainer.train()
    lengths = lockstep.gather_concatenated(trainer.world, seen)
    assert sorted(lengths) == sorted(len(sample["input_ids"]) for sample in case.samples)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("head", ["causal", "pretraining"])
def test_checkpointing_that_the_model_turned_on(head, reentrant, arguments):
    case = case_of(head, 11)
    case.model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    check_training(trainer_of(case, arguments(gradient_accumulation_steps=2)), case)


@pytest.mark.parametrize("offload", [False, {"max_device_bytes": 6000}])
def test_lora_with_checkpointing_and_adamw(offload, arguments, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_DEBUG_OFFLOAD", "1")
    peft = pytest.importorskip("peft")
    case = case_of("causal", 13)
    lora = peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM")
    case.model, case.tolerance = peft.get_peft_model(case.model, lora), 1e-4
    args = arguments(
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        optim="adamw_torch",
        learning_rate=0.01,
        max_grad_norm=0.1,
        eval_strategy="epoch",
        save_strategy="epoch",
        load_best_model_at_end=True,
    )
    trainer = trainer_of(case, args, eval_dataset=case.samples[:3], offload=offload)
    check_training(
        trainer, case, optimizer=lambda each: torch.optim.AdamW(each, 0.01, weight_decay=0)
    )
    assert any(map(lockstep._core.is_offloaded, trainer.model.parameters())) == bool(offload)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision(precision, arguments, world):
    if precision == "fp16" and world.device.type == "cpu":
        pytest.skip("accelerate scales losses only on a GPU")
    torch.set_default_dtype(torch.float32)
    case = case_of("tagger", 19)
    args = arguments(gradient_accumulation_steps=2, max_grad_norm=1, **{precision: True})
    trainer = trainer_of(case, args)
    if precision == "fp16":
        trainer.accelerator.scaler._init_scale = 256
    start = torch.nn.utils.parameters_to_vector(case.model.parameters()).detach()
    batches = shuffled_batches(case.samples, global_batch_size(args))
    plain, _ = train_plainly(case.model, batches, clip=1)
    trainer.train()
    ours, theirs = (
        torch.nn.utils.parameters_to_vector(m.parameters()) for m in (case.model, plain)
    )
    assert 0 < (ours - theirs).norm() < 0.05 * (theirs - start).norm()


def test_label_smoothing(arguments):
    def smoothed(model, batch):
        labels, logits = batch.pop("labels"), model(**batch).logits
        return torch.nn.functional.cross_entropy(logits.mT, labels, label_smoothing=0.2)

    case = case_of("tagger", 13)
    case.tolerance = 1e-6
    args = arguments(gradient_accumulation_steps=2, label_smoothing_factor=0.2)
    check_training(trainer_of(case, args), case, loss_of=smoothed)


def test_tokens_and_operations_count_no_filler(arguments):
    case = case_of("classifier", 7)
    args = arguments(gradient_accumulation_steps=2, include_num_input_tokens_seen="non_padding")
    args.per_device_train_batch_size = 1
    trainer = trainer_of(case, args)
    trainer.train()
    tokens = sum(len(sample["input_ids"]) for sample in case.samples)
    assert trainer.state.num_input_tokens_seen == tokens
    assert trainer.state.total_flos == 6 * tokens * case.model.num_parameters(False, True)


def test_each_rank_has_its_own_dropout_masks(arguments, world):
    case, masks = case_of("classifier", 1), []
    case.model = bert(
        "SequenceClassification", num_labels=3, classifier_dropout=0.5, hidden_size=64
    )
    case.model.dropout.register_forward_hook(lambda _, __, output: masks.append(output.eq(0)))
    trainer_of(case, arguments(), train_dataset=case.samples * 4 * world.size).train()
    rows = lockstep.gather_concatenated(world, torch.cat(masks))
    assert len(rows.unique(dim=0)) == 4 * world.size


def test_a_model_from_model_init_is_rank_zeros(arguments, world):
    case = case_of("classifier", 9)

    def make():
        model = copy.deepcopy(case.model)
        model.classifier.bias.data += world.rank
        return model

    args = arguments()
    trainer = Trainer(args=args, model_init=make, train_dataset=case.samples, data_collator=padded)
    trainer.train()
    plain = train_plainly(case.model, shuffled_batches(case.samples, global_batch_size(args)))
    assert_same_training(trainer, plain, case.tolerance)


@pytest.mark.usefixtures("several")
def test_replicas_that_drift_are_stopped(arguments, world):
    class Nudge(transformers.TrainerCallback):
        def on_epoch_end(self, args, state, control, model, **others):
            model.classifier.bias.data += world.rank

    trainer = trainer_of(case_of("classifier", 5), arguments(), callbacks=[Nudge()])
    with pytest.raises(lockstep.Error, match=r"classifier\.bias.*drifted"):
        trainer.train()


@pytest.mark.usefixtures("several")
def test_ranks_with_other_data_are_stopped(arguments, world):
    case = case_of("classifier", 9)
    other = case_of("classifier", 9, seed=world.rank).samples
    for data in (other, SizedStream(other)):
        with pytest.raises(lockstep.Error, match=r"expected (the same data|every rank to read)"):
            trainer_of(case, arguments(), train_dataset=data).train()


def test_what_would_shard_or_replicate_the_model_is_refused(arguments, monkeypatch):
    case = case_of("classifier", 3)
    for name in ("FSDP", "DeepSpeed"):
        args = arguments()
        with monkeypatch.context() as patch:
            patch.setenv(f"ACCELERATE_USE_{name.upper()}", "true")
            with pytest.raises(lockstep.Error, match=f"got {name}.*stock Trainer.*init_process_g"):
                trainer_of(case, args)
    args = arguments()
    args._n_gpu = 2
    with pytest.raises(lockstep.Error, match=r"got 2 in this one.*lockstep run -n 2"):
        trainer_of(case, args)


@pytest.mark.parametrize("head", ["tagger", "pretraining"])
def test_no_more_waits_for_the_gpu_than_under_the_stock_trainer(head, arguments, world):
    count = getattr(ctypes.CDLL(None), "mock_cuda_count", None)
    if count is None or world.device.type != "cuda" or torch.cuda.device_count() < world.size:
        pytest.skip("needs the mock's counts")

    class Waits(transformers.TrainerCallback):
        def on_step_end(self, *arguments, **options):
            counts.append(count(b"host_syncs") + count(b"pageable_copies"))

    per_step = []
    for kind in (Trainer, transformers.Trainer):
        case, counts = case_of(head, 16 * world.size), []
        args = arguments(gradient_accumulation_steps=2, logging_steps=99, max_grad_norm=1)
        kind(case.model, args, padded, case.samples, callbacks=[Waits()]).train()
        per_step.append((counts[-1] - counts[0]) / (len(counts) - 1))
    print(f"{head}: waits for the GPU in a step: {per_step}")
    assert per_step[0] <= per_step[1]


def test_detection_divides_by_the_boxes_of_the_global_batch(arguments):
    pytest.importorskip("scipy")
    pytest.importorskip("PIL")
    sizes = {"image_size": [8, 8], "patch_size": 4, "num_detection_tokens": 4, "num_labels": 3}
    config = transformers.YolosConfig(**BERT | STILL | sizes)

    def scene(boxes):
        labels = {
            "class_labels": torch.randint(3, (boxes,)),
            "boxes": torch.rand(boxes, 4) / 4 + 0.3,
        }
        return {"pixel_values": torch.randn(3, 8, 8), "labels": labels}

    def collate(samples):
        images = torch.stack([each["pixel_values"] for each in samples])
        return {"pixel_values": images, "labels": [each["labels"] for each in samples]}

    def loss_of(model, batch):
        with replaced(accelerate.PartialState(), num_processes=1, distributed_type="NO"):
            return model(**batch).loss

    case = Case(
        transformers.YolosForObjectDetection(config), [scene(n % 4 * (n > 3)) for n in range(14)]
    )
    args = arguments(gradient_accumulation_steps=2, train_sampling_strategy="sequential")
    trainer = trainer_of(case, args, data_collator=collate)
    batches = DataLoader(case.samples, global_batch_size(args), collate_fn=list)
    expected = train_plainly(case.model, batches, loss_of=loss_of, collate=collate)
    trainer.train()
    assert_same_training(trainer, expected, case.tolerance)


def test_a_collators_own_generator_gives_each_batch_its_own_draws(arguments, world):
    case, seen = case_of("masked", 4 * world.size), []
    tokenizer = word_tokenizer()
    tokenizer.mask_token = "w22"
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.5, seed=1)
    case.model.register_forward_pre_hook(
        lambda _, __, inputs: seen.append(inputs["labels"].tolist()), with_kwargs=True
    )
    samples = [{"input_ids": list(range(2, 20))}] * len(case.samples)
    trainer_of(case, arguments(), train_dataset=samples, data_collator=collator).train()
    drawn = lockstep.gather_concatenated(world, seen)
    assert len(set(map(str, drawn))) == len(drawn) == 2 * world.size


def test_a_callback_may_decide_on_one_rank(arguments, world):
    class Stops(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **options):
            if state.global_step == 2 and world.rank == world.size - 1:
                control.should_training_stop = control.should_evaluate = True

    case = case_of("classifier", 30)
    trainer = trainer_of(case, arguments(), eval_dataset=case.samples, callbacks=[Stops()])
    assert trainer.train().global_step == 2
    assert sum("eval_loss" in entry for entry in trainer.state.log_history) == 1
