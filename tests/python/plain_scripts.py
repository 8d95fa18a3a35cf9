"""A script for one process, and the loaders that users give it."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils import data as D

from training import sgd

# With batches of 5, the last has one row.
SIZE = 16


def seed(number=0):
    torch.manual_seed(number)
    random.seed(number)
    np.random.seed(number)


def samples():
    return D.TensorDataset(torch.randn(SIZE, 2, 3), torch.randint(3, (SIZE,)))


def net():
    layers = nn.Conv1d(2, 4, 1), nn.BatchNorm1d(4), nn.Tanh(), nn.Flatten()
    return nn.Sequential(*layers, nn.utils.parametrizations.spectral_norm(nn.Linear(12, 3)))


class Stream(D.IterableDataset):
    """Shuffles with the global generator, and divides itself among workers."""

    def __init__(self):
        self.samples = list(samples())

    def __iter__(self):
        worker = D.get_worker_info()
        own = self.samples[worker.id :: worker.num_workers] if worker else self.samples[:]
        while own:
            yield own.pop(random.randrange(len(own)))


class Buckets:
    """A batch sampler that draws when it is asked for an iterator, with batches of any size."""

    def __init__(self):
        self.random = random.Random(3)

    def __iter__(self):
        batches = np.split(np.random.permutation(SIZE), [1, 8, 10])
        return iter(self.random.sample(batches, len(batches)))


def drawing_collator(batch):
    """It draws as often as it has rows, as a collator that masks tokens does."""
    _ = [random.random() for _ in batch]
    return D.default_collate(batch)


def from_hugging_face():
    datasets = pytest.importorskip("datasets")
    x, y = samples().tensors
    table = datasets.Dataset.from_dict({"x": x.tolist(), "y": y.tolist()})
    stream = table.to_iterable_dataset(num_shards=2).shuffle(seed=1, buffer_size=4)

    def collate(batch):
        return [torch.tensor([sample[name] for sample in batch]) for name in "xy"]

    return D.DataLoader(stream, 5, collate_fn=collate)


LOADERS = {
    "in order": lambda: D.DataLoader(samples(), 5),
    "shuffled": lambda: D.DataLoader(samples(), 5, shuffle=True),
    "own generator": lambda: D.DataLoader(samples(), 7, True, generator=torch.Generator()),
    "weighted": lambda: D.DataLoader(samples(), 5, sampler=D.WeightedRandomSampler([1, 2] * 8, 11)),
    "batch sampler": lambda: D.DataLoader(samples(), batch_sampler=Buckets()),
    "lists of indices": lambda: D.DataLoader(
        samples(), None, sampler=D.BatchSampler(D.RandomSampler(range(SIZE)), 5, False)
    ),
    "text keys": lambda: D.DataLoader(
        dict(zip("abcdef", samples(), strict=False)), 5, sampler=D.SubsetRandomSampler("abcdef")
    ),
    "workers": lambda: D.DataLoader(samples(), batch_sampler=Buckets(), num_workers=1),
    "persistent": lambda: D.DataLoader(samples(), 5, True, num_workers=1, persistent_workers=True),
    "stream": lambda: D.DataLoader(Stream(), 5),
    "stream with workers": lambda: D.DataLoader(Stream(), 7, num_workers=2),
    "hugging face": from_hugging_face,
}


def script(make_loader, prepare=None, feed=iter, epochs=2):
    seed()
    loader, model = make_loader(), net()
    optimizer, backward = sgd(model.parameters()), torch.Tensor.backward
    if prepare:
        parallel, loader = prepare(model, loader)
        backward = parallel.backward
    for _ in range(epochs):
        for x, y in feed(loader):
            optimizer.zero_grad()
            backward(F.cross_entropy(model(x), y))
            optimizer.step()
    return model


def numbered_rows(count=12):
    return D.DataLoader(D.TensorDataset(torch.arange(count).double()[:, None]), 4)
