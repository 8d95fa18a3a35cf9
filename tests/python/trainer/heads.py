"""Tiny models of each stock head with their data, and the plain loop that trainers must match."""

import copy
import random
from collections.abc import Mapping
from dataclasses import dataclass

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

pytest.importorskip("accelerate")
transformers = pytest.importorskip("transformers")

WORDS = 23
BERT = {
    "vocab_size": WORDS,
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 8,
    "max_position_embeddings": 64,
    "initializer_range": 0.3,
}
STILL = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def padded(samples):
    def join(name):
        rows = [torch.as_tensor(sample[name]) for sample in samples]
        if rows[0].dim() != 1:
            return torch.stack(rows)
        return pad_sequence(rows, batch_first=True, padding_value=-100 if name == "labels" else 0)

    return {name: join(name) for name in samples[0]}


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        return iter(self.samples[worker.id :: worker.num_workers] if worker else self.samples)


class SizedStream(Stream):
    def __len__(self):
        return len(self.samples)


@dataclass
class Case:
    model: torch.nn.Module
    samples: list
    # Several heads compute in float, whatever their parameters are.
    tolerance: float = 1e-5


def bert(head, **options):
    return getattr(transformers, f"BertFor{head}")(
        transformers.BertConfig(**BERT | STILL | options)
    )


def llama(head="CausalLM", **options):
    config = transformers.LlamaConfig(**BERT, pad_token_id=0, use_cache=False, **options)
    return getattr(transformers, f"LlamaFor{head}")(config)


def gpt2():
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "bos_token_id": 1, "eos_token_id": 1}
    still = {f"{part}_pdrop": 0.0 for part in ("resid", "embd", "attn")}
    config = transformers.GPT2Config(vocab_size=WORDS, use_cache=False, **sizes, **still)
    return transformers.GPT2LMHeadModel(config)


def t5():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(
        vocab_size=WORDS, dropout_rate=0.0, decoder_start_token_id=0, **sizes
    )
    return transformers.T5ForConditionalGeneration(config)


def segformer():
    sizes = {"hidden_sizes": [4], "depths": [1], "num_attention_heads": [1], "sr_ratios": [1]}
    config = transformers.SegformerConfig(
        **sizes | STILL,
        num_encoder_blocks=1,
        decoder_hidden_size=4,
        num_labels=3,
        classifier_dropout_prob=0.0,
        drop_path_rate=0.0,
        initializer_range=0.3,
    )
    return transformers.SegformerForSemanticSegmentation(config)


def case_of(head, count, seed=0):
    torch.manual_seed(seed)
    draw = random.Random(seed)

    def words(most=9):
        return [draw.randrange(2, WORDS) for _ in range(draw.randint(3, most))]

    def some(labels, ignored=-100):
        return [labels[0], *(label if draw.random() < 0.6 else ignored for label in labels[1:])]

    def texts(label):
        rows = [words() for _ in range(count)]
        return [{"input_ids": ids, "attention_mask": [1] * len(ids), **label(ids)} for ids in rows]

    def scene():
        labels = torch.randint(3, (8, 8)).masked_fill(torch.rand(8, 8) < draw.random(), 255)
        return {"pixel_values": torch.randn(3, 8, 8), "labels": labels}

    match head:
        case "classifier":
            samples = texts(lambda _: {"labels": draw.randrange(3)})
            return Case(bert("SequenceClassification", num_labels=3), samples, 1e-10)
        case "regression":
            samples = texts(lambda _: {"labels": draw.random()})
            return Case(bert("SequenceClassification", num_labels=1), samples, 1e-10)
        case "multi_label":
            samples = texts(lambda _: {"labels": torch.rand(3).round()})
            return Case(bert("SequenceClassification", num_labels=3), samples, 1e-10)
        case "tagger":
            samples = texts(lambda ids: {"labels": some([each % 3 for each in ids])})
            return Case(bert("TokenClassification", num_labels=3), samples, 1e-10)
        case "masked":
            return Case(bert("MaskedLM"), texts(lambda ids: {"labels": some(ids)}), 1e-10)
        case "pretraining":
            samples = texts(lambda ids: {"labels": some(ids), "next_sentence_label": ids[0] % 2})
            return Case(bert("PreTraining"), samples, 1e-10)
        case "causal":
            return Case(llama(), texts(lambda ids: {"labels": ids}))
        case "gpt2":
            return Case(gpt2(), texts(lambda ids: {"labels": ids}))
        case "seq2seq":
            return Case(t5(), texts(lambda _: {"labels": words(6)}))
        case "segmentation":
            return Case(segformer(), [scene() for _ in range(count)], 1e-9)


HEADS = [
    "classifier",
    "regression",
    "multi_label",
    "tagger",
    "masked",
    "pretraining",
    "causal",
    "gpt2",
    "seq2seq",
]


def own_loss(model, batch):
    return model(**batch).loss


def on_device_of(model, batch):
    device = next(model.parameters()).device
    if isinstance(batch, list):
        return [on_device_of(model, part) for part in batch]
    if isinstance(batch, Mapping):
        return {name: on_device_of(model, part) for name, part in batch.items()}
    return torch.as_tensor(batch).to(device)


def shuffled_batches(samples, size, epochs=1, *, drop_last=False, seed=42):
    """In the order that transformers gives one process."""
    for epoch in range(epochs):
        order = torch.randperm(len(samples), generator=torch.Generator().manual_seed(seed + epoch))
        for rows in order.split(size):
            if len(rows) == size or not drop_last:
                yield [samples[row] for row in rows]


def train_plainly(model, batches, *, loss_of=own_loss, collate=padded, clip=0, optimizer=None):
    """Returns a trained copy, and each step's loss."""
    model, losses = copy.deepcopy(model).train(), []
    optimizer = (optimizer or (lambda each: torch.optim.SGD(each, 0.1)))(model.parameters())
    for samples in batches:
        optimizer.zero_grad()
        loss = loss_of(model, on_device_of(model, collate(samples)))
        loss.backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        losses.append(loss.item())
    return model, losses


def global_batch_size(args):
    return args.per_device_train_batch_size * args.world_size * args.gradient_accumulation_steps


def assert_same_training(trainer, expected, tolerance):
    model, losses = expected
    logged = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert logged == pytest.approx(losses, rel=tolerance * 10)
    torch.testing.assert_close(
        trainer.model.state_dict(), model.state_dict(), rtol=0, atol=tolerance, check_device=False
    )


def check_training(trainer, case, model=None, **options):
    """Trains with shuffled batches, beside the plain loop."""
    args = trainer.args
    batches = shuffled_batches(
        case.samples,
        global_batch_size(args),
        int(args.num_train_epochs),
        drop_last=args.dataloader_drop_last,
    )
    expected = train_plainly(model or trainer.model, batches, clip=args.max_grad_norm, **options)
    trainer.train()
    assert_same_training(trainer, expected, case.tolerance)


def outputs_on_all(model, samples):
    batch = on_device_of(model, padded(samples))
    with torch.no_grad():
        return model.eval()(**batch), batch


def word_tokenizer():
    """Its words are "w2" to "w22"."""
    import tokenizers

    vocabulary = {"<pad>": 0, "</s>": 1} | {f"w{each}": each for each in range(2, WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="</s>"
    )
