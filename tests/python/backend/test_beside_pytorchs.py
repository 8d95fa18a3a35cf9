"""The same programs on Lockstep's back end and on PyTorch's."""

import ctypes
import gc
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close


def random_calls(seed, group, members):
    """Returns every tensor that the calls of one thread have touched."""
    draw, rank, size = random.Random(seed), dist.get_rank(group), len(members)
    generator = torch.Generator().manual_seed(hash((seed, rank)) % 2**31)
    tensors, works = [], []
    for number in range(25):
        dtype = draw.choice([torch.int32, torch.int64, torch.float32, torch.float64])
        shape = size, draw.choice([1, 7, 3001, 50_001])
        own, other = (torch.randint(9, shape, generator=generator).to(dtype) for _ in range(2))
        root, peer = draw.choice(members), draw.choice(members)
        op = draw.choice([dist.ReduceOp.SUM, dist.ReduceOp.MIN, dist.ReduceOp.MAX])
        options = {"group": group, "async_op": draw.random() < 0.6}
        is_root = dist.get_rank() == root
        match draw.randrange(8):
            case 0:
                work = dist.all_reduce(own, op, **options)
            case 1:
                work = dist.broadcast(own, root, **options)
            case 2:
                work = dist.all_gather(list(other), own[0], **options)
            case 3:
                work = dist.gather(own[0], list(other) if is_root else None, root, **options)
            case 4:
                work = dist.scatter(own[0], list(other) if is_root else None, root, **options)
            case 5:
                work = dist.all_to_all_single(other, own, **options)
            case 6:
                work = dist.barrier(**options)
            case _ if root != peer and dist.get_rank() in (root, peer):
                transfer, end = (dist.isend, peer) if is_root else (dist.irecv, root)
                work = transfer(own, end, group, tag=number)
            case _:
                work = None
        tensors += own, other
        works += [work] if work is not None else []
        if draw.random() < 0.2:
            while works:
                works.pop().wait()
    for work in works:
        work.wait()
    return tensors


@pytest.mark.parametrize("seed", range(3))
def test_random_calls_from_threads_give_what_gloo_gives(seed, rank, size):
    draw = random.Random(seed)
    teams = [sorted(draw.sample(range(size), draw.randint(min(2, size), size))) for _ in range(3)]

    def run(backend):
        groups = [dist.new_group(members, backend=backend) for members in teams]
        own = [(3 * seed + i, groups[i], team) for i, team in enumerate(teams) if rank in team]
        with ThreadPoolExecutor(3) as threads:
            results = list(threads.map(lambda arguments: random_calls(*arguments), own))
        dist.barrier()
        for _, group, _ in own:
            dist.destroy_process_group(group)
        return results

    assert_close(run("lockstep"), run("gloo"), rtol=0, atol=0)


@pytest.fixture(scope="module")
def costs(device):
    """The bytes that a function of a group hands NCCL, and its peak of memory, on each back end."""
    count = getattr(ctypes.CDLL(None), "mock_cuda_count", None)
    if count is None or device.type != "cuda" or torch.cuda.device_count() < dist.get_world_size():
        pytest.skip("needs the mock's counts")
    count.restype = ctypes.c_int64
    token = torch.ones(1, device=device)

    def active_bytes(which):
        return torch.cuda.memory_stats()[f"active_bytes.all.{which}"]

    def measure(work, backend):
        # ProcessGroupNCCL keeps a call's tensors until some later call. In a group that was used
        # before, it would free them during the work, and so seem to need less.
        group = dist.new_group(backend=backend)
        dist.all_reduce(token, group=group)
        torch.cuda.synchronize()
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        sent, held = count(b"nccl_input_bytes"), active_bytes("current")
        work(group)
        torch.cuda.synchronize()
        cost = count(b"nccl_input_bytes") - sent, active_bytes("peak") - held
        dist.destroy_process_group(group)
        return cost

    return lambda work: zip(measure(work, "lockstep"), measure(work, "nccl"), strict=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("wrapper", ["ddp", "compressed ddp", "fsdp2"])
def test_training_costs_no_more_than_on_nccl(wrapper, dtype, costs, device):
    def train(group):
        model = nn.Sequential(*(nn.Linear(128, 128) for _ in range(2))).to(device, dtype)
        if wrapper == "fsdp2":
            for module in *model, model:
                fully_shard(module, mesh=DeviceMesh.from_group(group, "cuda"))
        else:
            model = nn.parallel.DistributedDataParallel(model, process_group=group)
        if wrapper == "compressed ddp":
            model.register_comm_hook(group, fp16_compress_hook)
        for _ in range(3):
            model(torch.ones(2, 128, device=device, dtype=dtype)).sum().backward()
            torch.cuda.synchronize()

    list(costs(train))  # cuBLAS takes its workspaces at the first use.
    for ours, theirs in costs(train):
        assert ours <= theirs


def test_a_host_that_runs_ahead_takes_no_more_memory_than_on_nccl(costs, device):
    def reduce(group):
        for _ in range(12):
            dist.all_reduce(torch.empty(1 << 19, device=device), group=group, async_op=True).wait()

    for ours, theirs in costs(reduce):
        assert ours <= theirs
