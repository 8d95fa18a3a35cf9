"""What an offloaded model costs a GPU, by the mock's counts."""

import copy
import ctypes
import gc
import logging

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import lockstep
from offloading import assert_equal

WIDTH, DEPTH = 64, 12
COUNTS = "bytes_from_host", "bytes_to_host", "nccl_input_bytes", "host_syncs", "pageable_copies"


@pytest.fixture
def count(world):
    read = getattr(ctypes.CDLL(None), "mock_cuda_count", None)
    if read is None or world.device.type != "cuda":
        pytest.skip("needs the mock's counts")
    read.restype = ctypes.c_int64
    torch.set_default_dtype(torch.float32)
    return lambda: {name: read(name.encode()) for name in COUNTS}


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = (WIDTH, WIDTH), (WIDTH, 3 * WIDTH), (3 * WIDTH, WIDTH)
        self.blocks = nn.ModuleList(
            nn.Sequential(*(nn.Linear(*size, bias=False) for size in sizes)) for _ in range(DEPTH)
        )
        self.requires_grad_(False)
        self.scale = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x, recomputes=False):
        x = x * self.scale
        for block in self.blocks:
            x = x + (checkpoint(block, x, use_reentrant=True) if recomputes else block(x))
        return x


BLOCK_BYTES = 7 * WIDTH * WIDTH * 4


def costs_of(step, count):
    """Of a step in a steady loop."""
    for _ in range(2):
        step()
    before = count()
    step()
    return {name: value - before[name] for name, value in count().items()}


def training(model, world, **options):
    parallel, x = lockstep.DataParallel(model, world), torch.ones(2, WIDTH, device=world.device)
    return lambda: parallel.backward(model(x, **options).mean())


@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize("blocks", [2, 5.5, DEPTH])
def test_a_step_copies_each_absent_weight_twice(blocks, recomputes, world, count):
    model, budget = Blocks(), int(blocks * BLOCK_BYTES)
    resident = copy.deepcopy(model).to(world.device)
    expected = costs_of(training(resident, world, recomputes=recomputes), count)
    lockstep.offload(model, world, max_device_bytes=budget)
    costs = costs_of(training(model, world, recomputes=recomputes), count)
    # The check of the replicas copies its few kilobytes in some steps only.
    copied = costs["bytes_from_host"] - expected["bytes_from_host"]
    assert copied <= 2.1 * (DEPTH * BLOCK_BYTES - budget)
    assert all(costs[name] <= expected[name] for name in COUNTS[1:])


def test_generation_copies_a_streamed_weight_once_for_each_token(world, count):
    model = lockstep.offload(Blocks(), world, max_device_bytes=8 * BLOCK_BYTES)
    x = torch.ones(1, WIDTH, device=world.device)
    with torch.inference_mode():
        assert costs_of(lambda: model(x), count)["bytes_from_host"] <= 6 * BLOCK_BYTES


@pytest.mark.parametrize("autocasts", [False, True])
def test_weights_stay_within_the_budget(autocasts, world, count):
    x = torch.ones(1, WIDTH, device=world.device)

    def peak_of(place, autocasts=False):
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        model = place(Blocks())
        with torch.autocast("cuda", torch.bfloat16, autocasts):
            loss = model(x).mean()
        loss.backward()
        return torch.cuda.max_memory_allocated()

    def offloaded(model):
        return lockstep.offload(model, world, max_device_bytes=3 * BLOCK_BYTES)

    without_weights = peak_of(torch.nn.Module.cuda) - DEPTH * BLOCK_BYTES
    before = torch.cuda.memory_allocated()
    # Autocast's copy of the one weight that is in use takes a quarter of a block.
    assert peak_of(offloaded, autocasts) - without_weights <= (3 + autocasts / 4) * BLOCK_BYTES
    assert torch.cuda.memory_allocated() == before


def test_a_model_that_fits_streams_nothing(world, count):
    model, x = lockstep.offload(Blocks(), world), torch.ones(1, WIDTH, device=world.device)
    assert not any(costs_of(lambda: model(x), count).values())


def test_it_goes_on_if_pinning_fails(world, count, monkeypatch, caplog):
    monkeypatch.setenv("MOCK_CUDA_NO_REGISTER", "1")
    model, x = Blocks(), torch.ones(1, WIDTH, device=world.device)
    resident = copy.deepcopy(model).to(world.device)
    with caplog.at_level(logging.WARNING):
        lockstep.offload(model, world, max_device_bytes=BLOCK_BYTES)
    assert "the driver would pin only 0.00 GB" in caplog.text
    assert_equal(model(x), resident(x))


def test_a_cuda_graph_is_refused(world, count):
    model = lockstep.offload(Blocks(), world, max_device_bytes=BLOCK_BYTES)
    x, stream = torch.ones(1, WIDTH, device=world.device), torch.cuda.Stream()
    cuda, handle = ctypes.CDLL(None), ctypes.c_void_p(stream.cuda_stream)
    cuda.cudaStreamBeginCapture(handle, 0)
    with torch.cuda.stream(stream), pytest.raises(RuntimeError, match="expected no CUDA graph"):
        model.blocks[0][0](x)
    cuda.cudaStreamEndCapture(handle, ctypes.byref(ctypes.c_void_p()))
