"""What `--profile` says of a slow link to the weights, on mock GPUs."""

import json
import os
import re
import sys

import pytest
import torch

from processes import run

PROGRAM = """
import torch, lockstep
model = torch.nn.Sequential(*(torch.nn.Linear(256, 256, bias=False) for _ in range(9)))
model[1:].requires_grad_(False)
parallel = lockstep.prepare(model, offload={"max_device_bytes": 2 << 18})
for _ in range(5):
    parallel.backward(model(torch.ones(3, 7, 256, device="cuda")).mean())
    torch.cuda.synchronize()
"""


def test_the_wait_and_the_tokens_that_would_hide_it(tmp_path):
    if "libcuda.so" not in os.environ.get("LD_PRELOAD", "") or not torch.cuda.is_available():
        pytest.skip("needs the mock's link")
    command = "lockstep", "run", "-n", 1, "--profile", tmp_path, sys.executable, "-c", PROGRAM
    _, err = run(*command, env=os.environ | {"MOCK_CUDA_COPY_GBPS": "0.01"})
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["bottleneck"] == "weights" and "communication   fetching" in err
    assert summary["ranks"][0]["fetching"] > 0.5 * (12 << 18) / 0.01e9
    assert int(re.search(r"about (\d+) tokens on each rank, in place of 21,", err)[1]) > 21
