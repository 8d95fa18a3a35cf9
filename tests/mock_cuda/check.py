"""Checks the mock with plain PyTorch, so that a failure under it can be put down to Lockstep."""

import copy
import os
import subprocess
import sys
import tempfile
import unittest
from collections.abc import Callable

import torch

dist = torch.distributed
nn = torch.nn

COMPLAINED = 70  # The exit status of a process that the mock has complained of.


def join() -> torch.device:
    rank = int(os.environ["RANK"])
    gpu = torch.device("cuda", rank)
    torch.cuda.set_device(gpu)
    store = f"file://{os.environ['STORE']}"
    dist.init_process_group("nccl", store, rank=rank, world_size=2, device_id=gpu)
    return gpu


def train_with_ddp() -> None:
    gpu = join()
    torch.manual_seed(1)
    layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(144, 5)
    alone = nn.Sequential(*layers).double()
    synchronised = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(alone))
    shared = nn.parallel.DistributedDataParallel(synchronised.to(gpu))
    optimizer = torch.optim.SGD([*alone.parameters(), *shared.parameters()], lr=0.1)
    own = slice(gpu.index, None, 2)
    for _ in range(3):
        images, labels = torch.randn(8, 1, 8, 8).double(), torch.randint(5, (8,))
        optimizer.zero_grad()
        nn.functional.cross_entropy(alone(images), labels).backward()
        nn.functional.cross_entropy(shared(images[own].to(gpu)), labels[own].to(gpu)).backward()
        optimizer.step()
    torch.testing.assert_close(
        shared.module.state_dict(), alone.state_dict(), rtol=0, atol=1e-12, check_device=False
    )
    dist.destroy_process_group()


def refuse_what_a_gpu_refuses() -> None:
    ones = torch.ones(4, 4, device="cuda")
    assert ones.tril().nonzero().shape == (10, 2)
    refusals: dict[str, Callable[[], object]] = {
        "same device": lambda: ones + ones.cpu(),
        "not implemented for 'Long'": lambda: ones.long() @ ones.long(),
        "out of memory": lambda: ones.new_empty(1 << 31),
    }
    for message, action in refusals.items():
        with unittest.TestCase().assertRaisesRegex(RuntimeError, message):
            action()


def make_mistakes() -> None:
    gpu = join()
    ones = torch.ones(4, device=gpu)
    with torch.cuda.stream(torch.cuda.Stream()):
        ones.sum()
    ones.to("cpu", non_blocking=True).sum()
    torch.cuda.synchronize()
    dist.all_reduce(ones, dist.ReduceOp.SUM if gpu.index == 0 else dist.ReduceOp.MAX)
    torch.cuda.synchronize()
    torch.ones(1, device=f"cuda:{1 - gpu.index}")
    dist.destroy_process_group()


def run_on_ranks(count: int, job: Callable[[], None]) -> list[tuple[int, str]]:
    """Each rank's exit status and standard error."""
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            subprocess.Popen(
                [sys.executable, __file__, job.__name__],
                env={**os.environ, "RANK": str(rank), "STORE": f"{folder}/store"},
                stderr=subprocess.PIPE,
                text=True,
            )
            for rank in range(count)
        ]
        errors = [rank.communicate(timeout=200)[1] for rank in ranks]
        return [(rank.returncode, error) for rank, error in zip(ranks, errors, strict=True)]


class Mock(unittest.TestCase):
    def test_ddp_with_sync_batch_norm_matches_one_process(self) -> None:
        for status, error in run_on_ranks(2, train_with_ddp):
            self.assertEqual(status, 0, error)
            copied = r"bytes_from_host=\d+ bytes_to_host=\d+"
            self.assertRegex(error, rf"mock\[\d\] counts {copied} complaints=0 contexts=1 ")

    def test_refuses_what_a_gpu_refuses(self) -> None:
        [(status, error)] = run_on_ranks(1, refuse_what_a_gpu_refuses)
        self.assertEqual(status, 0, error)

    def test_a_race_a_mismatch_or_a_stray_context_fails_the_process(self) -> None:
        for status, error in run_on_ranks(2, make_mistakes):
            self.assertEqual(status, COMPLAINED, error)
            self.assertIn("race: aten::sum reads what aten::fill_ writes", error)
            self.assertIn("the host touches pinned memory", error)
            self.assertIn("NCCL calls do not match", error)
            self.assertIn("a stray context", error)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        globals()[sys.argv[1]]()
    else:
        unittest.main()
