"""These tests run on every rank of a real job, on its GPUs if it has any. Use --exitfirst."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
import torch

import lockstep


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    if os.environ.get("RANK", "0") != "0":
        config.option.xmlpath = None


@pytest.fixture(scope="session")
def world():
    return lockstep.World(timeout=240)


@pytest.fixture
def prepare(world):
    def on_world(*arguments, **options):
        return lockstep.prepare(*arguments, world=world, **options)

    return on_world


@pytest.fixture
def several(world):
    if world.size == 1:
        pytest.skip("needs several ranks")


@pytest.fixture
def alone(world):
    """Stands for a job of one process."""
    return world.split_every(1)


@pytest.fixture
def folder(world):
    """The same one on every rank."""
    path = lockstep.gather_by_rank(world, tempfile.mkdtemp() if world.rank == 0 else None)[0]
    yield Path(path)
    world.barrier()
    if world.rank == 0:
        shutil.rmtree(path)


@pytest.fixture(autouse=True)
def in_double_and_seeded():
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    yield
    torch.set_default_dtype(torch.float32)
