"""TRL's trainers, against their losses in plain PyTorch."""

import copy

import pytest
import torch
from heads import Case, case_of, check_training, outputs_on_all, padded, word_tokenizer

import lockstep
from lockstep.transformers import Trainer, wrap

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")

PLAIN = {"bf16": False, "gradient_accumulation_steps": 2}


@pytest.fixture(autouse=True)
def without_triton(monkeypatch):
    """Its kernels take no doubles, and mock GPUs cannot run them."""
    monkeypatch.setattr("trl.kernels.chunked_logprob._TRITON_AVAILABLE", False)


def text_of(ids):
    return " ".join(f"w{each}" for each in ids)


class Both(Trainer, trl.SFTTrainer):
    pass


@pytest.mark.parametrize("kind", [wrap(trl.SFTTrainer), Both])
@pytest.mark.filterwarnings("ignore:`return_outputs=True`")
def test_supervised_fine_tuning(kind, arguments, world):
    case = case_of("causal", 13)
    data = datasets.Dataset.from_list([{"text": text_of(s["input_ids"])} for s in case.samples])
    for sample in case.samples:
        ids = [*sample["input_ids"], 1]
        sample.update(input_ids=ids, labels=ids, attention_mask=[1] * len(ids))
    untouched = copy.deepcopy(case.model).to(world.device)  # TRL replaces its forward.
    trainer = kind(
        case.model,
        arguments(trl.SFTConfig, **PLAIN),
        train_dataset=data.map(lambda row: {"text": row["text"] + " "}),
        processing_class=word_tokenizer(),
        metrics=[lockstep.Perplexity()],
    )
    check_training(trainer, case, untouched)
    tokens = sum(len(sample["input_ids"]) for sample in case.samples)
    assert trainer.state.log_history[-2]["num_tokens"] == tokens
    scores = trainer.evaluate(data.map(lambda row: {"text": row["text"] + " "}))
    outputs, batch = outputs_on_all(case.model, case.samples)
    expected, targets = outputs.loss.item(), batch["labels"][:, 1:]
    with torch.no_grad():
        untouched.load_state_dict(case.model.state_dict())
        entropy = torch.distributions.Categorical(
            logits=untouched(**batch).logits[:, :-1]
        ).entropy()
    assert scores["eval_entropy"] == pytest.approx(entropy[targets != -100].mean().item(), 1e-5)
    assert [scores["eval_loss"], scores["eval_perplexity_loss"]] == pytest.approx(
        [expected] * 2, 1e-5
    )


def log_probability(model, batch, side):
    ids, is_answer = batch[f"{side}_ids"], batch[f"{side}_mask"]
    logits = model(ids).logits[:, :-1].log_softmax(-1)
    return (logits.gather(2, ids[:, 1:, None])[..., 0] * is_answer[:, 1:]).sum(1)


@pytest.mark.parametrize("kinds", [["sigmoid"], ["sigmoid", "sft"]])
def test_preferences(kinds, arguments, world):
    case = case_of("causal", 39)
    words = [sample["input_ids"] for sample in case.samples]
    triples = list(zip(words[:13], words[13:26], words[26:], strict=True))
    data = datasets.Dataset.from_list(
        [
            {"prompt": text_of(prompt), "chosen": f" {text_of(a)} ", "rejected": f" {text_of(b)} "}
            for prompt, a, b in triples
        ]
    )
    samples = [
        {
            f"{side}_{part}": value
            for side, answer in zip(("chosen", "rejected"), answers, strict=True)
            for part, value in (
                ("ids", [*prompt, *answer, 1]),
                ("mask", [0] * len(prompt) + [1] * (len(answer) + 1)),
            )
        }
        for prompt, *answers in triples
    ]
    reference = copy.deepcopy(case.model).to(world.device)
    trainer = wrap(trl.DPOTrainer)(
        case.model,
        copy.deepcopy(reference),
        arguments(trl.DPOConfig, **PLAIN, loss_type=kinds),
        train_dataset=data,
        processing_class=word_tokenizer(),
    )

    def loss_of(model, batch):
        chosen, rejected = (
            log_probability(model, batch, side) - log_probability(reference, batch, side).detach()
            for side in ("chosen", "rejected")
        )
        imitation = log_probability(model, batch, "chosen").sum() / batch["chosen_mask"].sum()
        preference = torch.nn.functional.logsigmoid(0.1 * (chosen - rejected)).mean()
        return -preference - ("sft" in kinds) * imitation

    check_training(trainer, Case(case.model, samples), reference, loss_of=loss_of)
    batch = {name: part.to(case.model.device) for name, part in padded(samples).items()}
    expected = loss_of(case.model, batch).item()
    assert trainer.evaluate(data)["eval_loss"] == pytest.approx(expected, rel=1e-5)
