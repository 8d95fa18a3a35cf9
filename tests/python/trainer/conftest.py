"""These tests run on every rank of a job that only a launcher has set up. Use --exitfirst."""

import gc
import os
import shutil
import tempfile
from pathlib import Path

import pytest
import torch

import lockstep

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
pytest.register_assert_rewrite("heads")


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    if os.environ.get("RANK", "0") != "0":
        config.option.xmlpath = None
    config.addinivalue_line("filterwarnings", "error::lockstep.Warning")


@pytest.fixture(scope="session")
def world():
    gc.freeze()  # Each run of a trainer collects garbage, which would walk all that was imported.
    yield lockstep.World(timeout=240)
    gc.unfreeze()


@pytest.fixture
def several(world):
    if world.size == 1:
        pytest.skip("needs several ranks")


@pytest.fixture
def folder(world):
    """The same one on every rank."""
    path = lockstep.gather_by_rank(world, tempfile.mkdtemp() if world.rank == 0 else None)[0]
    yield Path(path)
    world.barrier()
    if world.rank == 0:
        shutil.rmtree(path)


@pytest.fixture
def arguments(folder, world):
    """Makes arguments for plain SGD, under which a gradient of the wrong size shows."""
    import transformers

    def make(kind=transformers.TrainingArguments, **given):
        defaults = {
            "optim": "sgd",
            "learning_rate": 0.1,
            "lr_scheduler_type": "constant",
            "max_grad_norm": 0,
            "num_train_epochs": 1,
            "per_device_train_batch_size": 2,
            "per_device_eval_batch_size": 2,
            "logging_steps": 1,
            "save_strategy": "no",
            "disable_tqdm": True,
            "use_cpu": world.device.type == "cpu",
        }
        return kind(str(folder), **defaults | given)

    return make


@pytest.fixture(autouse=True)
def in_double_and_seeded():
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    yield
    torch.set_default_dtype(torch.float32)
