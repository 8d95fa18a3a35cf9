"""These tests run on every rank of a job whose process group is Lockstep's. Use --exitfirst."""

import datetime
import os
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    if os.environ.get("RANK", "0") != "0":
        config.option.xmlpath = None


@pytest.fixture(scope="session", autouse=True)
def process_group():
    dist.init_process_group("lockstep", timeout=datetime.timedelta(seconds=240))
    yield
    dist.destroy_process_group()


@pytest.fixture
def rank():
    return dist.get_rank()


@pytest.fixture
def size():
    return dist.get_world_size()


@pytest.fixture
def several(size):
    if size == 1:
        pytest.skip("needs several ranks")


@pytest.fixture
def unshared(size):
    if 0 < torch.cuda.device_count() < size:
        pytest.skip("accelerate and Lightning need a GPU for each rank")


@pytest.fixture(scope="session")
def device(process_group):
    if not torch.cuda.is_available():
        return torch.device("cpu")
    torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


@pytest.fixture
def folder(rank):
    """The same one on every rank."""
    paths = [tempfile.mkdtemp() if rank == 0 else None]
    dist.broadcast_object_list(paths)
    yield Path(paths[0])
    dist.barrier()
    if rank == 0:
        shutil.rmtree(paths[0])


@pytest.fixture(autouse=True)
def in_double_and_seeded():
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    yield
    torch.set_default_dtype(torch.float32)
