"""`backward` without a weight, against plain PyTorch on the whole batch."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lockstep
from training import share

# Shares that are equal on 2 and on 3 ranks, unequal ones, and a batch that leaves ranks without.
BATCH_SIZES = 12, 7, 1
CLASS_WEIGHTS = [0.5, 2.0, 1.0, 3.0]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 4))
        self.scale = nn.Parameter(torch.tensor(0.3))

    def forward(self, x):
        return self.layers(x.flatten(0, 1)).view_as(x)


class Batch:
    """Texts of 5 tokens in 4 classes. The last rows have no label at all."""

    def __init__(self, rows, device, own=slice(None)):
        generator = torch.Generator().manual_seed(rows)
        x, target = torch.randn(2, rows, 5, 4, generator=generator)
        labels = torch.randint(4, (rows, 5), generator=generator)
        mask = torch.rand(rows, 5, generator=generator) < 0.7
        mask[:, 0] = True
        mask[4:] &= rows != 7
        self.x, self.target, self.classes, self.mask = (
            each[own].to(device) for each in (x, target, labels, mask)
        )
        self.labels = self.classes.masked_fill(~self.mask, -100)
        self.weights = torch.tensor(CLASS_WEIGHTS, device=device)


def tokens(out, batch, **options):
    return F.cross_entropy(out.flatten(0, 1), batch.labels.flatten(), **options)


def rows(out, batch, **options):
    return F.cross_entropy(out[:, 0], batch.classes[:, 0], **options)


def errors(out, batch):
    return (out - batch.target).square().sum(-1)


def kl(out, batch, reduction="batchmean"):
    return F.kl_div(out.log_softmax(-1), batch.target.softmax(-1), reduction=reduction)


def ctc(out, batch):
    lengths = batch.mask[:, :2].sum(1).cpu()
    log_probabilities = out.log_softmax(-1).transpose(0, 1)
    targets = batch.classes[:, :2].clamp(min=1)
    return F.ctc_loss(log_probabilities, targets, torch.full_like(lengths, 5), lengths)


def decay(model):
    return sum(parameter.square().sum() for parameter in model.parameters())


EXACT = {
    "tokens": lambda o, b, m: tokens(o, b),
    "class weights": lambda o, b, m: tokens(o, b, weight=b.weights),
    "pixels": lambda o, b, m: F.cross_entropy(o.transpose(1, 2)[..., None], b.labels[..., None]),
    "two denominators": lambda o, b, m: tokens(o, b) + rows(o, b),
    "their mean": lambda o, b, m: (tokens(o, b) + rows(o, b)) / 2,
    "a term used twice": lambda o, b, m: (lambda t: t + 0.3 * (t - rows(o, b)))(tokens(o, b) * 0.7),
    "mse": lambda o, b, m: F.mse_loss(o, b.target),
    "bce": lambda o, b, m: F.binary_cross_entropy_with_logits(o, b.target.sigmoid()),
    "huber": lambda o, b, m: F.huber_loss(o, b.target) + F.smooth_l1_loss(o, b.target),
    "l1": lambda o, b, m: F.l1_loss(o, b.target),
    "l1 of one number a row": lambda o, b, m: (o[:, :1, :1].squeeze() - 1).abs().mean(),
    "ctc": lambda o, b, m: ctc(o, b),
    "smoothing": lambda o, b, m: tokens(o, b, label_smoothing=0.1),
    "smoothing with weights": lambda o, b, m: tokens(o, b, label_smoothing=0.1, weight=b.weights),
    "soft labels": lambda o, b, m: F.cross_entropy(o[:, 0], b.target[:, 0].softmax(1)),
    "kl": lambda o, b, m: kl(o, b),
    "masked": lambda o, b, m: (errors(o, b) * b.mask).sum() / b.mask.sum(),
    "clamped": lambda o, b, m: (b.mask * errors(o, b)).sum() / b.mask.sum().clamp(min=1),
    "broadcast mask": lambda o, b, m: (o * b.mask[..., None]).sum() / (4 * b.mask.sum()),
    "selected": lambda o, b, m: errors(o, b)[b.mask].mean(),
    "chosen": lambda o, b, m: torch.where(b.mask, errors(o, b), 0).sum() / b.mask.sum(),
    "unreduced": lambda o, b, m: tokens(o, b, reduction="none").sum() / b.mask.sum(),
    "own item count": lambda o, b, m: tokens(o, b, reduction="sum") / b.mask.sum(),
    "sum": lambda o, b, m: tokens(o, b, reduction="sum"),
    "sums with factors": lambda o, b, m: F.mse_loss(o, b.target, reduction="sum") - 0.3 * o.sum(),
    "weight decay": lambda o, b, m: tokens(o, b) + 0.01 * decay(m) + m.scale,
    "a norm": lambda o, b, m: rows(o, b) + m.layers[0].weight.norm(),
    "mean of a loss": lambda o, b, m: 1 - tokens(o, b).mean().to(o.dtype, copy=True),
    "a parameter added to each row": lambda o, b, m: (errors(o, b) + m.scale).sum(),
    "a sum and weight decay": lambda o, b, m: rows(o, b, reduction="sum") + decay(m) / (1 / 6),
    "a tensor factor": lambda o, b, m: tokens(o, b) * b.weights[0],
}
REFUSED = {
    "a sum over a constant": lambda o, b, m: o.sum() / 10,
    "one that equals the rows": lambda o, b, m: rows(o, b, reduction="sum") / len(o),
    "a factor that equals the rows": lambda o, b, m: rows(o, b) * len(o),
    "its reciprocal": lambda o, b, m: o.sum() * (1 / len(o)),
    "a constant tensor": lambda o, b, m: (errors(o, b) * b.mask).sum() / b.weights[1],
    "a global item count": lambda o, b, m: tokens(o, b, reduction="sum") / b.weights.sum(),
    "a factor from the batch": lambda o, b, m: tokens(o, b) * b.x.mean(),
    "a mean over a mean": lambda o, b, m: (errors(o, b) * b.mask).mean() / b.mask.double().mean(),
    "a division before the sum": lambda o, b, m: (errors(o, b) / len(o)).sum(),
    "a masked one": lambda o, b, m: (errors(o, b) * b.mask / b.mask.sum()).sum(),
    "normalised weights": lambda o, b, m: (o * (b.x.abs() / b.x.abs().sum())).sum(),
    "a mean of values over a mean": lambda o, b, m: (o / b.x.abs().mean()).mean(),
    "a loss over its value": lambda o, b, m: (lambda loss: loss / loss.item())(tokens(o, b)),
    "the hardest rows": lambda o, b, m: errors(o, b).sum(1).topk(2).values.mean(),
    "the first rows": lambda o, b, m: o[:2].mean(),
    "a root": lambda o, b, m: F.mse_loss(o, b.target).sqrt(),
    "a product of means": lambda o, b, m: tokens(o, b) + (o.mean(0) * b.target.mean(0)).sum(),
    "a variance": lambda o, b, m: (o - o.mean()).square().mean(),
    "a stack of means": lambda o, b, m: torch.stack([tokens(o, b), rows(o, b)]).mean(),
    "a loop over rows": lambda o, b, m: sum(row.abs().mean() for row in o) / 5,
    "pairs of rows": lambda o, b, m: (o[:, 0] @ o[:, 1].T).logsumexp(1).mean(),
    "a distance to old weights": lambda o, b, m: (m.layers[3].bias - b.weights).square().sum(),
    "pairs by einsum": lambda o, b, m: torch.einsum("id,jd->ij", o[:, 0], o[:, 1]).square().mean(),
    "pairs by a linear map": lambda o, b, m: (
        F.linear(o[:, 0], o[:, 1], b.x[:, 0, 0]).square().mean()
    ),
    "pairs by broadcasting": lambda o, b, m: (o[:, 0, :1] - o[:, 1, 0]).square().mean(),
    "pairs by cosine": lambda o, b, m: F.cosine_similarity(o[:, :1], o[None, :, 1], dim=-1).mean(),
    "a running sum over rows": lambda o, b, m: o.logcumsumexp(0).mean(),
    "a softmax over rows": lambda o, b, m: (o.log_softmax(0) * b.target).mean(),
    "a sum over transposed rows": lambda o, b, m: m.layers[0](b.x[:, 0]).T.sum(1).square().mean(),
    "parameters times the rows": lambda o, b, m: o.sum() + len(o) * m.scale,
    "a parameter for each row": lambda o, b, m: o.sum() + m.scale.expand(len(o)).sum(),
    "a mask's reciprocal": lambda o, b, m: (errors(o, b) * b.mask).sum() * (1 / int(b.mask.sum())),
    "a learned factor": lambda o, b, m: tokens(o, b) * m.scale,
}


def pair(world, **options):
    reference = Net()
    model = copy.deepcopy(reference).to(world.device)
    lockstep.synchronize_batch_norm(model, world)
    return reference, model, lockstep.DataParallel(model, world, **options)


def loss_on(model, loss_of, size, group=None):
    own = slice(None) if group is None else share(torch.arange(size), group)
    batch = Batch(size, model.scale.device, own)
    return loss_of(model(batch.x), batch, model) if len(batch.x) else None


def assert_gradients(model, reference):
    gradients = ({n: p.grad for n, p in each.named_parameters()} for each in (model, reference))
    torch.testing.assert_close(*gradients, atol=1e-11, rtol=1e-7, check_device=False)


@pytest.mark.parametrize("name", EXACT)
def test_is_exact(name, world):
    reference, model, parallel = pair(world, report_loss=True)
    for size in BATCH_SIZES:
        for each in model, reference:
            each.zero_grad()
        expected = loss_on(reference, EXACT[name], size)
        expected.backward()
        loss = loss_on(model, EXACT[name], size, world)
        step = parallel.idle() if loss is None else parallel.backward(loss)
        assert_gradients(model, reference)
        # The parts of these two that are NaN on a rank cannot be told apart.
        if not (size == 7 and name.startswith(("smoothing", "weight decay"))):
            assert step.mean_loss.item() == pytest.approx(expected.item(), rel=1e-6)


@pytest.mark.parametrize("name", REFUSED)
def test_is_refused_on_every_rank(name, world, several):
    _, model, parallel = pair(world)
    with pytest.raises(lockstep.Error, match=r"expected .*backward\(loss, weight\)"):
        parallel.backward(loss_on(model, REFUSED[name], 12, world))
    assert all(parameter.grad is None for parameter in model.parameters())
    parallel.backward(loss_on(model, EXACT["tokens"], 12, world))


def test_a_loss_that_has_passed_excuses_no_later_one(world, several):
    _, model, parallel = pair(world)
    parallel.backward(loss_on(model, EXACT["l1"], 12, world))
    with pytest.raises(lockstep.Error, match="Std combines or picks"):
        parallel.backward(loss_on(model, lambda o, b, m: o.std(0).mean(), 12, world))
    for make in (lambda out, factor: out.mean() * factor), (lambda out, f: (out / f).mean()):
        out = model(Batch(4, world.device).x)
        parallel.backward(make(out, torch.tensor(0.5, device=world.device)))
        out = model(Batch(4, world.device).x)
        with pytest.raises(lockstep.Error, match="the same constant factors"):
            parallel.backward(make(out, torch.tensor(0.5 / (1 + world.rank), device=world.device)))


def test_a_sum_of_too_many_terms_is_refused(world, several):
    _, model, parallel = pair(world)
    mean = model(Batch(4, world.device).x).mean().cpu()
    with pytest.raises(lockstep.Error, match="more than 5000 terms"):
        parallel.backward(sum([mean] * 20_000).to(world.device))


def test_positions_are_not_taken_for_rows(world):
    model = nn.ModuleList([nn.Embedding(9, 3), nn.Embedding(4, 3)])
    reference, tokens = copy.deepcopy(model), torch.randint(9, (4 * world.size, 4))
    parallel = lockstep.DataParallel(model.to(world.device), world)

    def loss_of(layers, ids):
        return (layers[0](ids) + layers[1](torch.arange(4, device=ids.device))).square().mean()

    loss_of(reference, tokens).backward()
    parallel.backward(loss_of(model, share(tokens, world).to(world.device)))
    assert_gradients(model, reference)


@pytest.mark.parametrize("ends_each", [False, True])
def test_a_loss_over_k_in_k_calls(ends_each, world):
    reference, model, parallel = pair(world)
    sizes = 12, 7, 9, 8

    def part(*arguments):
        return EXACT["two denominators"](*arguments) / len(sizes)

    for size in sizes:
        loss_on(reference, part, size).backward()
        run = parallel.backward if ends_each or size == sizes[-1] else parallel.accumulate
        run(loss_on(model, part, size, world))
    assert_gradients(model, reference)


def test_the_remedy_for_a_constant_divisor(world):
    reference, model, parallel = pair(world)
    loss_on(reference, REFUSED["a sum over a constant"], 7).backward()
    parallel.backward_sum(loss_on(model, REFUSED["a sum over a constant"], 7, world))
    assert_gradients(model, reference)


def test_the_remedy_for_a_factor_that_equals_the_rows(world):
    reference, model, parallel = pair(world)
    factor = 12 // world.size
    loss_on(reference, lambda o, b, m: rows(o, b) * factor, 12).backward()
    parallel.backward(loss_on(model, lambda o, b, m: rows(o, b) / (1 / factor), 12, world))
    assert_gradients(model, reference)


def test_the_remedy_for_a_loss_of_the_whole_batch(world):
    def dice(out):
        return 1 - out.sigmoid().sum() / out.square().sum()

    reference, inputs = nn.Linear(4, 4), torch.randn(7, 4)
    model = copy.deepcopy(reference).to(world.device)
    parallel = lockstep.DataParallel(model, world)
    dice(reference(inputs)).backward()
    own = model(share(inputs, world).to(world.device))
    parallel.backward(dice(torch.cat(lockstep.differentiable.all_gather_ragged(own, world))), 1)
    assert_gradients(model, reference)


@pytest.mark.parametrize(
    "constant", [lambda out: torch.zeros((), requires_grad=True), lambda out: 0 * out.mean()]
)
def test_a_constant_loss_counts_as_no_rows(constant, world):
    reference = nn.Linear(4, 4)
    model = copy.deepcopy(reference).to(world.device)
    parallel = lockstep.DataParallel(model, world)
    whole, own = Batch(7, "cpu"), Batch(7, world.device, share(torch.arange(7), world))
    tokens(reference(whole.x), whole).backward()
    out = model(own.x)
    parallel.backward(tokens(out, own) if own.mask.any() else constant(out).to(world.device))
    assert_gradients(model, reference)


def test_ranks_must_agree_on_terms_and_weights(world, several):
    _, model, parallel = pair(world)
    name = "tokens" if world.rank == 0 else "two denominators"
    with pytest.raises(lockstep.Error, match="the same means with the same constant factors"):
        parallel.backward(loss_on(model, EXACT[name], 12, world))
    with pytest.raises(lockstep.Error, match="a weight with every loss of a step or with none"):
        parallel.backward(loss_on(model, EXACT["tokens"], 12, world), world.rank or None)


def test_a_loss_across_ranks(world):
    reference = nn.Linear(4, 4)
    model = copy.deepcopy(reference).to(world.device)
    parallel = lockstep.DataParallel(model, world)
    inputs = torch.randn(7, 4)
    (reference(inputs) @ reference(inputs).T).logsumexp(1).mean().backward()
    own = model(share(inputs, world).to(world.device))
    everyone = torch.cat(lockstep.differentiable.all_gather_ragged(own, world))
    parallel.backward((own @ everyone.T).logsumexp(1).mean())
    assert_gradients(model, reference)


BERT = {"vocab_size": 9, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
BERT |= {"intermediate_size": 8, "attn_implementation": "eager"}
LLAMA = BERT | {"num_key_value_heads": 2}


def from_transformers(name, **config):
    transformers = pytest.importorskip("transformers")
    kind = getattr(transformers, name)
    return kind(kind.config_class(**config)).double().eval()


def inputs_for(name, batch):
    labels = {
        "BertForPreTraining": {"labels": batch.labels, "next_sentence_label": batch.mask[:, 1] * 1},
        "BertForQuestionAnswering": {
            "start_positions": batch.classes[:, 0] * 2,
            "end_positions": batch.classes[:, 1],
        },
        "BertForSequenceClassification": {"labels": batch.mask[:, 1] * 1},
    }
    return {"input_ids": batch.classes + 1} | labels.get(name, {"labels": batch.labels})


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("LlamaForCausalLM", LLAMA),
        ("BertForPreTraining", BERT),
        ("BertForQuestionAnswering", BERT),
        ("BertForSequenceClassification", BERT),
    ],
)
def test_losses_of_transformers(name, config, world):
    reference = from_transformers(name, **config)
    model = copy.deepcopy(reference).to(world.device)
    parallel = lockstep.DataParallel(model, world)
    reference(**inputs_for(name, Batch(11, "cpu"))).loss.backward()
    own = Batch(11, world.device, share(torch.arange(11), world))
    parallel.backward(model(**inputs_for(name, own)).loss)
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        # Llama computes its norms and its loss in float.
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-6, rtol=0, check_device=False)


def test_mixtrals_router_loss_is_refused(world, several):
    options = {"output_router_logits": True, "experts_implementation": "eager"}
    # On the CPU, since the mock cannot count integers as its router does on a GPU.
    model = from_transformers("MixtralForCausalLM", **LLAMA, **options)
    parallel = lockstep.DataParallel(model, world)
    with pytest.raises(lockstep.Error, match="combines or picks the batch's rows"):
        parallel.backward(model(**inputs_for("", Batch(12, "cpu"))).loss)
