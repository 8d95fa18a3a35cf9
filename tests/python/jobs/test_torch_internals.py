"""Each of these fails when PyTorch moves something that `torch_internals` looks for."""

import sys

import pytest
import torch

from lockstep_backend import torch_internals
from processes import run

START = """
import torch, torch.distributed as dist
from lockstep_backend import torch_internals as internals

seen = []
def spy(see=lambda: True):
    return lambda plain: lambda *a, **k: (seen.append(see()), plain(*a, **k))[1]
"""
ALONE = 'dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)\n'
# In processes of their own, since they change PyTorch.
PROGRAMS = {
    "rendezvous": """
internals.wrap_rendezvous(spy(internals.arguments_of_init_process_group))
dist.init_process_group("gloo", init_method="tcp://127.0.0.1:0", rank=0, world_size=1)
assert [seen[0][name] for name in ("backend", "rank", "world_size")] == ["gloo", 0, 1]
assert internals.arguments_of_init_process_group() == {}
assert isinstance(internals.default_store(), dist.Store)

internals.wrap_worker_signals(spy())
loader = torch.utils.data.DataLoader([0], num_workers=1, collate_fn=lambda _: len(seen))
assert list(loader) == [2]
""",
    "groups": ALONE
    + """
import torch.distributed.checkpoint, torch.distributed.nn.functional as functional
from torch.distributed.fsdp import fully_shard

internals.wrap_async_save(spy())
dist.checkpoint.async_save({"w": torch.ones(1)}, checkpoint_id="saved").result()
assert seen == [True]

internals.wrap_all_gather_backward(lambda plain: lambda _, gradient: (None, 7 * gradient, None))
own = torch.ones(1, requires_grad=True)
functional._all_gather_base(torch.empty(1), own).sum().backward()
assert own.grad == 7

class Names(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        seen.append(internals.fsdp_module(lambda path: False))
        return function(*args, **(kwargs or {}))

model = torch.nn.Sequential()
model.add_module("block", fully_shard(torch.nn.Linear(1, 1)))
fully_shard(model)
with Names():
    model(torch.ones(1))
assert "block" in seen and internals.fsdp_module(lambda path: False) == ""

pairs = []
internals.before_fsdp_reduces(model.block, lambda shard, whole: pairs.append((shard, whole.grad)))
model(torch.ones(1)).backward()
assert pairs[1][0] is model.block.bias and pairs[1][1] == 1
""",
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_hooks_are_reached(name, tmp_path):
    out, _ = run(sys.executable, "-c", START + PROGRAMS[name] + "print('reached')", cwd=tmp_path)
    assert "reached" in out


def test_transient_buffers_are_found():
    module = torch.nn.BatchNorm1d(1)
    module.register_buffer("cache", torch.ones(1), persistent=False)
    assert torch_internals.transient_buffers(module) == ["cache"]


def test_a_call_waits_for_cuda_to_start():
    calls = []
    torch_internals.when_cuda_starts(lambda: calls.append(1))
    assert calls == [1] * torch.cuda.is_initialized()
