"""What the tests of `offload` share."""

import pytest
import torch
from torch.testing import assert_close


@pytest.fixture(autouse=True)
def streamed_and_poisoned(in_double_and_seeded, monkeypatch):
    torch.set_default_dtype(torch.float32)
    monkeypatch.setenv("LOCKSTEP_DEBUG_OFFLOAD", "1")


def assert_equal(ours, theirs):
    assert_close(ours, theirs, rtol=0, atol=0, check_device=False)


def gradients(model):
    return {name: each.grad for name, each in model.named_parameters() if each.requires_grad}
