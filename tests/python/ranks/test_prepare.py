"""A script with `prepare`, against the same script without it in one process."""

import ctypes
import itertools
import random
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils import data as D

import lockstep
from plain_scripts import (
    LOADERS,
    SIZE,
    Stream,
    drawing_collator,
    net,
    numbered_rows,
    samples,
    script,
    seed,
)
from training import assert_same, sgd

pytestmark = pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader will create")


@pytest.mark.parametrize("name", LOADERS)
def test_gives_the_plain_scripts_weights(name, prepare):
    assert_same(script(LOADERS[name], prepare), script(LOADERS[name]))


def test_unequal_shares(prepare, world):
    shares = [3, *[1] * (world.size - 1)]
    for name in "shuffled", "stream":
        model = script(LOADERS[name], lambda *arguments: prepare(*arguments, shares=shares))
        assert_same(model, script(LOADERS[name]))
    _, loader = prepare(net(), D.DataLoader(samples(), sum(shares)), shares=shares)
    loader.balance()
    assert (len(next(iter(loader))[1]), loader.rows_per_rank) == (shares[world.rank], shares)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_collators_draws_leave_a_stream_in_step(workers, prepare, world):
    loader = D.DataLoader(Stream(), 5, collate_fn=drawing_collator, num_workers=workers)
    _, loader = prepare(nn.Linear(1, 1), loader)
    with torch.no_grad():
        seen = lockstep.gather_concatenated(
            world, [v for x, _ in loader for v in x[:, 0, 0].tolist()]
        )
    assert sorted(seen) == sorted(x[0, 0].item() for x, _ in loader.dataset.samples)


def one_ahead(loader):
    return (batch for batch, _ in itertools.pairwise(itertools.chain(loader, [None])))


@pytest.mark.parametrize("feed", [list, one_ahead])
def test_a_script_may_fetch_ahead(feed, prepare):
    assert_same(script(LOADERS["shuffled"], prepare, feed), script(LOADERS["shuffled"]))


def test_a_cycled_filler_stays_one(prepare, world):
    torchmetrics = pytest.importorskip("torchmetrics")
    model, kept = nn.Linear(3, 1), torchmetrics.CatMetric().to(world.device)
    parallel, loader = prepare(model, D.DataLoader(torch.randn(6, 3), 5))
    for x in itertools.islice(itertools.cycle(loader), 6):
        outputs = model(x)
        kept(outputs[:, 0])
        parallel.backward(outputs.mean())
    with torch.no_grad():
        assert len(lockstep.compute_all(world, kept)) == 18


def test_a_loop_over_the_unprepared_loader_is_refused(prepare, world, several):
    model, loader = nn.Linear(3, 1), D.DataLoader(torch.randn(6, 3), 5)
    parallel, _ = prepare(model, loader)
    with pytest.raises(lockstep.Error, match="no loop over one has begun"):
        parallel.backward(model(next(iter(loader)).to(world.device)).mean())


def test_a_filler_that_cannot_be_told_is_refused(prepare, several):
    def changed(loader):
        return ((x + 1, y) for x, y in one_ahead(loader))

    with pytest.raises(lockstep.Error, match=r"could be from either.*drop_last"):
        script(LOADERS["in order"], prepare, changed)


def test_a_filler_adds_nothing_not_even_nan(prepare, world):
    torchmetrics = pytest.importorskip("torchmetrics")
    seed()
    data, reference = samples(), net()
    seed()
    _, model = samples(), net()
    parallel, loader = prepare(model, D.DataLoader(data, 5), report_loss=True)
    ours, errors = lockstep.Classification(num_classes=3), lockstep.Regression()
    theirs = torchmetrics.SumMetric().to(world.device)
    for (x, y), (whole_x, whole_y) in zip(loader, D.DataLoader(data, 5), strict=True):
        logits = model(x * torch.nan if lockstep.is_filler() else x)
        step = parallel.backward(F.cross_entropy(logits, y))
        ours.update(logits, y)
        errors.update(logits[:, 0], y)
        theirs(torch.ones_like(y))
        expected = F.cross_entropy(reference(whole_x), whole_y)
        expected.backward()
        assert step.mean_loss.item() == pytest.approx(expected.item())
    assert_same(model, reference)
    torch.testing.assert_close(model[0].weight.grad.cpu(), reference[0].weight.grad)
    results = lockstep.compute_all(world, [ours, errors, theirs])
    assert (results[0].samples, results[1].samples, results[2].item()) == (SIZE, SIZE, SIZE)
    assert not lockstep.is_filler()


def test_evaluation_counts_each_sample_once(prepare, world):
    model, data = net(), samples()
    parallel, training, loader = prepare(model, D.DataLoader(data, 15), D.DataLoader(data, 5))
    for x, y in training:  # Its last step is a filler's on all ranks but one.
        parallel.backward(F.cross_entropy(model.train()(x), y))
        model.eval()
        inside, unprepared = lockstep.Summary(), lockstep.Summary()
        with torch.no_grad():
            tally = sum(len(labels) for _, labels in loader)
        for values, _ in loader:
            with torch.no_grad():
                inside.update(model(values * 2)[:, 0])
        with torch.no_grad():
            unprepared.update(model(torch.ones(2, 2, 3, device=world.device))[:, 0])
        assert world.all_reduce(tally) == inside.compute(world).weight == SIZE
        assert unprepared.compute(world).weight == 2 * world.size


def test_keep_step_gives_every_rank_every_batch(prepare, world):
    _, loader = prepare(net().eval(), D.DataLoader(samples(), 5), keep_step=True)
    with torch.no_grad():
        rows = [world.all_reduce(0 if lockstep.is_filler() else len(y)) for _, y in loader]
    assert rows == [5, 5, 5, 1]


def test_mixed_precision_from_the_first_step_without_rows(prepare, world):
    model, scaler = nn.Linear(3, 3).float(), torch.amp.GradScaler(world.device.type)
    before = model.weight.detach().clone()
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.5)
    parallel, loader = prepare(model, D.DataLoader(torch.ones(1, 3).float()))
    for x in loader:
        parallel.backward(scaler.scale(model(x).mean()))
        scaler.step(optimizer)
        scaler.update()
    torch.testing.assert_close(model.weight.detach().cpu(), before - 0.5)


def test_batches_come_on_the_device_in_their_own_types(prepare, world):
    transformers = pytest.importorskip("transformers")

    def collate(texts):
        ids = torch.ones(1, 3).expand(len(texts), 3)
        return transformers.BatchEncoding({"ids": ids, "more": ({"texts": texts, "ids": ids},)})

    _, loader = prepare(net(), D.DataLoader(list("abcdef"), 6, collate_fn=collate))
    [batch] = loader
    assert (batch.ids.device, batch.more[0]["ids"].device) == (world.device, world.device)
    assert lockstep.gather_concatenated(world, batch.more[0]["texts"]) == list("abcdef")
    assert (len(loader), loader.batch_size) == (1, 6)


def test_workers_deliver_tensors_of_any_kind(prepare):
    kinds = {
        "large": torch.randn(200, 200),
        "bfloat16": torch.randn(3, 1).bfloat16(),
        "bool": torch.tensor([True, False]),
        "number": torch.tensor(7),
        "empty": torch.ones(0, 2),
        "strided": torch.randn(2, 3).T,
        "one of a column": torch.randn(2, 3)[:1, 1],
    }
    _, loader = prepare(net(), D.DataLoader(range(3), 3, collate_fn=lambda _: kinds, num_workers=1))
    torch.testing.assert_close(list(loader), [kinds], atol=0, rtol=0, check_device=False)


def test_each_rank_has_its_own_random_stream(prepare, world):
    model = net()
    seed()
    expected = torch.rand(()).item(), random.random(), np.random.rand()
    seed()
    assert prepare(model).world is world
    drawn = lockstep.gather_by_rank(
        world, (torch.rand(()).item(), random.random(), np.random.rand())
    )
    assert drawn[0] == expected
    assert len(set(itertools.chain(*drawn))) == 3 * world.size


class Augmented(D.Dataset):
    def __init__(self):
        self.samples = samples()

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        x, y = self.samples[index]
        is_flipped = np.random.default_rng().random() < 0.5
        return {"flipped": x.flip(0) if is_flipped else x, "noisy": x + torch.rand(()), "label": y}


def test_augmentation_is_no_difference(prepare, world):
    data = Augmented()
    world.seed_per_rank(1)
    _, loader = prepare(net(), D.DataLoader(data, SIZE))
    labels = lockstep.gather_concatenated(world, next(iter(loader))["label"], to_host=True)
    assert labels.equal(data.samples.tensors[1])


def test_a_data_set_is_opened_in_its_workers_only(prepare, world):
    class Lazy(list):
        def open(self):
            self.offset = 10

        def __getitem__(self, index):
            return super().__getitem__(index) + self.offset

    def start(_):
        D.get_worker_info().dataset.open()

    _, loader = prepare(net(), D.DataLoader(Lazy(range(4)), 4, num_workers=1, worker_init_fn=start))
    assert lockstep.gather_concatenated(world, next(iter(loader))).tolist() == [10, 11, 12, 13]


def test_with_a_sharded_optimizer_and_accumulation(prepare):
    seed()
    loader, reference = LOADERS["shuffled"](), net()
    optimizer = sgd(reference.parameters())
    for number, (x, y) in enumerate(loader):
        (F.cross_entropy(reference(x), y) / 2).backward()
        if number % 2:
            optimizer.step()
            optimizer.zero_grad()
    seed()
    loader, model = LOADERS["shuffled"](), net()
    parallel, loader = prepare(model, loader)
    options = {"lr": 0.1, "momentum": 0.9}
    optimizer = lockstep.ShardedOptimizer(parallel, model.parameters(), torch.optim.SGD, **options)
    for number, (x, y) in enumerate(loader):
        run = parallel.backward if number % 2 else parallel.accumulate
        run(F.cross_entropy(model(x), y) / 2)
        if number % 2:
            optimizer.step()
            optimizer.zero_grad()
    assert_same(model, reference)


def test_ranks_with_other_data_are_stopped(prepare, world, several):
    data = samples()
    world.seed_per_rank(1)
    split, _ = D.random_split(data, [12, 4])
    with pytest.raises(lockstep.Error, match=r"another sample\[0\] at index .*torch.manual_seed"):
        prepare(net(), D.DataLoader(split, 4))
    with pytest.raises(lockstep.Error, match="expected the same data set on every rank"):
        lockstep.DataLoader(split, lockstep.Sampler(12, world, global_batch_size=4))
    with pytest.raises(lockstep.Error, match=r"a loader of 3 samples.*got a loader of 4 samples"):
        prepare(net(), D.DataLoader(range(3 + world.rank)))
    _, stream = prepare(net(), D.DataLoader(Stream(), 4))
    with pytest.raises(lockstep.Error, match="expected every rank to read the same stream"):
        next(iter(stream))


def test_what_cannot_be_split_is_refused(prepare):
    sampler = D.DistributedSampler(range(4), 2, 0)
    model = net()
    for argument, words in [
        (D.DataLoader(range(4), sampler=sampler), "DistributedSampler. Remove"),
        (D.DataLoader(range(4), None), "batch_size=None"),
        (sgd(model.parameters()), "needs no preparing"),
    ]:
        with pytest.raises(lockstep.Error, match=words):
            prepare(model, argument)


def test_a_plain_backward_names_the_line_to_write(prepare, world):
    model = nn.Linear(2, 1)
    parallel = prepare(model)
    inputs = torch.ones(2, device=world.device)
    with pytest.raises(lockstep.Error, match=r"Write parallel.backward\(loss\) in place of"):
        model(inputs).mean().backward()
    assert parallel.world is world


def test_rank_zero_goes_first_without_a_timeout(world, folder):
    with lockstep.World(timeout=2) as hasty, lockstep.rank_zero_first():
        found = (folder / "cache").exists()
        if hasty.rank == 0:
            time.sleep(2.5)
            (folder / "cache").touch()
    assert found == (world.rank > 0)
    kind = OSError if world.rank == 0 else lockstep.Error
    with pytest.raises(kind, match="no network"), lockstep.rank_zero_first(world):
        raise OSError("no network")


def test_a_step_does_not_wait_for_the_gpu(prepare, world):
    count = getattr(ctypes.CDLL(None), "mock_cuda_count", None)
    if count is None or world.device.type != "cuda":
        pytest.skip("needs the mock's counts")
    model = net()
    parallel, loader = prepare(model, D.DataLoader(samples(), 5, shuffle=True))
    waits = []
    for _ in range(2):
        for x, y in loader:
            parallel.backward(F.cross_entropy(model(x), y))
        waits.append(count(b"host_syncs") + count(b"pageable_copies"))
    assert waits[0] == waits[1]


def test_a_chain_of_streams(world):
    class Numbers(D.IterableDataset):
        def __iter__(self):
            return iter(torch.arange(6.0))

    _, loader = lockstep.prepare(nn.Linear(1, 1), D.DataLoader(Numbers() + Numbers(), 4))
    assert world.all_reduce(sum(batch.sum().item() for batch in loader)) == 30


def test_torchmetrics_computes_in_every_step_of_a_loop_with_fillers(world):
    torchmetrics = pytest.importorskip("torchmetrics")
    _, loader = lockstep.prepare(nn.Linear(1, 1), numbered_rows(9))
    total, seen = torchmetrics.SumMetric().to(world.device), []
    for (batch,) in loader:
        total.update(batch)
        seen.append(total.compute().item())
    assert seen == [6, 28, 36]
