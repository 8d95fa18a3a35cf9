"""LoRA on a Llama whose weights are offloaded:  lockstep run python offloaded.py WORK

`memory FOLDER`   the host memory of all ranks together while they load and train, in MiB
`steps`           a step on the CPU, beside the resident model and FSDP2
`link`            a step on a mock GPU, beside the longer of its compute and its copies
`gpu [SHRINK]`    tokens a second and memory on GPUs, beside the resident model and FSDP2
"""

import copy
import ctypes
import gc
import os
import statistics
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from torch.nn import functional

import lockstep

Step = Callable[[], Tensor]
WORDS = 32_000


class Lora(nn.Linear):
    def __init__(self, width: int) -> None:
        super().__init__(width, width, bias=False)
        self.lora_A, self.lora_B = nn.Linear(width, 8, bias=False), nn.Linear(8, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return torch.add(super().forward(x), self.lora_B(self.lora_A(x)))


class Norm(nn.RMSNorm):
    """In separate operators, as transformers has it."""

    def forward(self, x: Tensor) -> Tensor:
        return self.weight * (x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6))


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList([Norm(width), Norm(width)])
        self.q, self.k, self.v = Lora(width), nn.Linear(width, width, bias=False), Lora(width)
        self.o = nn.Linear(width, width, bias=False)
        self.gate, self.up = (nn.Linear(width, width * 8 // 3, bias=False) for _ in range(2))
        self.down = nn.Linear(width * 8 // 3, width, bias=False)

    def forward(self, x: Tensor) -> Any:
        y = self.norms[0](x)
        q, k, v = (
            each(y).unflatten(2, (-1, 64)).transpose(1, 2) for each in (self.q, self.k, self.v)
        )
        y = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.o(y.transpose(1, 2).flatten(2))
        y = self.norms[1](x)
        return x + self.down(functional.silu(self.gate(y)) * self.up(y))


class Llama(nn.Module):
    """By default of 134M parameters. It needs no other library, for the GPU kit."""

    def __init__(self, width: int = 768, depth: int = 12, words: int = WORDS) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(words, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.head = nn.Linear(width, words, bias=False)
        for name, parameter in self.named_parameters():
            parameter.requires_grad_("lora_" in name)

    def forward(self, tokens: Tensor) -> Any:
        return self.head(self.blocks(self.embedding(tokens)))

    def frozen_bytes(self) -> int:
        return sum(each.nbytes for each in self.parameters() if not each.requires_grad)


def make_step(model: Llama, rows: int, length: int, *, is_sharded: bool = False) -> Step:
    generator = torch.Generator().manual_seed(world.rank)
    tokens = torch.randint(model.head.out_features, (rows, length), generator=generator)
    tokens = tokens.to(world.device)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-5)
    backward = Tensor.backward if is_sharded else lockstep.DataParallel(model, world).backward

    def step() -> Tensor:
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
        backward(loss)
        optimizer.step()
        return loss

    return step


def shard(model: Llama, policy: OffloadPolicy) -> Llama:
    for module in *model.blocks, model:
        fully_shard(module, offload_policy=policy)
    return model


def time_in_turns(steps: dict[str, Step], rounds: int) -> dict[str, tuple[float, float]]:
    """The median seconds of each step, and its last loss."""
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    losses = {}
    for _ in range(2 + rounds):
        for name, step in steps.items():
            world.barrier()
            start = time.perf_counter()
            losses[name] = step().item()
            seconds[name].append(world.all_reduce(time.perf_counter() - start, "max"))
    return {name: (statistics.median(seconds[name][2:]), losses[name]) for name in steps}


def report(figures: dict[str, tuple[float, float]]) -> None:
    for name, (figure, answer) in figures.items() if world.rank == 0 else ():
        print(name, figure, answer, flush=True)


def measure_memory(folder: str) -> None:
    """An empty job has run the same code on a tiny model. Shared pages count once."""
    path = f"{folder}/llama.safetensors"
    if not os.path.exists(path):
        return lockstep.save_weights(path, Llama(), world)
    make_step(lockstep.offload(Llama(64, 1, 64), world), 1, 4)()
    ranks = [psutil.Process(each) for each in lockstep.gather_by_rank(world, os.getpid())]
    totals, done = [], threading.Event()

    def sample() -> None:
        while world.rank == 0 and not done.wait(0.005):
            totals.append(sum(each.memory_full_info().pss for each in ranks))

    (sampler := threading.Thread(target=sample)).start()
    time.sleep(1)
    with torch.device("meta"):
        model = Llama()
    step = make_step(lockstep.offload(model, world, weights=path), 1, 4)
    time_in_turns({"step": step}, 1)
    done.set()
    sampler.join()
    peak = max(totals) - totals[0] if totals else 0
    return report(
        {f"host_{world.size}": (peak / 2**20, 0), "frozen": (model.frozen_bytes() / 2**20, 0)}
    )


def time_on_cpu() -> None:
    dist.init_process_group("gloo")
    steps = {
        "offloaded": make_step(lockstep.offload(Llama(), world), 1, 64),
        "resident": make_step(Llama(), 1, 64),
        "fsdp": make_step(shard(Llama(), OffloadPolicy()), 1, 64, is_sharded=True),
    }
    report(time_in_turns(steps, 7))


def time_on_mock_link() -> None:
    """The link's speed is set so that the copies take a multiple of the compute's time."""
    count = ctypes.CDLL(None).mock_cuda_count
    count.restype = ctypes.c_int64
    model = Llama(words=2000)
    resident = make_step(copy.deepcopy(model).to(world.device), 1, 256)
    lockstep.offload(model, world, max_device_bytes=model.frozen_bytes() * 0.4)
    steps = {"offloaded": make_step(model, 1, 256), "resident": resident}
    compute = time_in_turns(steps, 1)["resident"][0]
    before = count(b"bytes_from_host")
    steps["offloaded"]().item()
    copied = count(b"bytes_from_host") - before
    for name, factor in ("fast", 0.5), ("even", 1), ("slow", 2):
        os.environ["MOCK_CUDA_COPY_GBPS"] = str(copied / (factor * compute) / 1e9)
        times = time_in_turns(steps, 3)
        longer = max(times["resident"][0], factor * compute)
        report({name: (times["offloaded"][0], 0), f"{name}_ideal": (longer, 0)})


def compare_on_gpu(shrink: int) -> None:
    """A model of 1.5B parameters in bfloat16, with a quarter of it on the GPU."""
    dist.init_process_group("lockstep")
    with torch.device(world.device):
        whole = Llama(2048 // shrink**2, 28 // shrink, WORDS // shrink**4).bfloat16().cpu()
    budget = whole.frozen_bytes() // 4
    ways: dict[str, Callable[[Llama], Llama]] = {
        "resident": lambda model: model.to(world.device),
        "offloaded": lambda model: lockstep.offload(model, world, max_device_bytes=budget),
        "FSDP2 with CPU offload": lambda model: shard(model, CPUOffloadPolicy()),
    }
    length, losses = 1024 // shrink**3, {}
    for way, place in ways.items():
        model, figures = place(copy.deepcopy(whole)), []
        for rows in 1, 8:
            step = make_step(model, rows, length, is_sharded=way.startswith("FSDP2"))
            torch.cuda.reset_peak_memory_stats()
            seconds, losses[way] = time_in_turns({way: step}, 3 if shrink == 1 else 1)[way]
            figures.append(
                f"{rows * length} tokens a rank: {rows * length * world.size / seconds:.0f} a "
                f"second, {torch.cuda.max_memory_allocated() / 1e9:.2f} GB"
            )
            del step
        if world.rank == 0:
            print(f"figure LoRA, {way}: {'; '.join(figures)}", flush=True)
        del model
        gc.collect()
    if max(losses.values()) > 1.02 * min(losses.values()):
        sys.exit(f"expected one loss, got {losses}")


if __name__ == "__main__":
    world = lockstep.World()
    match sys.argv[1:]:
        case "memory", path:
            measure_memory(path)
        case ["steps"]:
            time_on_cpu()
        case ["link"]:
            time_on_mock_link()
        case "gpu", *rest:
            compare_on_gpu(int(rest[0]) if rest else 1)
    if dist.is_initialized():
        dist.destroy_process_group()
