"""Whole Trainer scripts, on several numbers of ranks and under each launcher."""

import json
import os
import sys

import pytest
import torch

from processes import ROOT, on_ranks, run, torchrun

pytestmark = pytest.mark.full
SCRIPT = ROOT / "tests/python/jobs/trainer_script.py"


def results_in(folder, name="model"):
    from safetensors.torch import load_file

    loss = json.loads((folder / "eval_results.json").read_text())["eval_loss"]
    return load_file(folder / f"{name}.safetensors") | {"loss": torch.tensor(loss).double()}


def test_launchers_and_resumes_on_other_ranks_give_one_result(tmp_path, port):
    accelerate = "accelerate", "launch", "--multi_gpu", "--num_processes=2"
    run(sys.executable, SCRIPT, tmp_path / "alone")
    jobs = {
        "ours": (*on_ranks(3), sys.executable, SCRIPT, tmp_path / "ours"),
        "torchrun": (
            *torchrun(port),
            SCRIPT,
            tmp_path / "torchrun",
            tmp_path / "ours/checkpoint-4",
        ),
        "accelerate": (
            *(*accelerate, f"--main_process_port={port}", SCRIPT),
            *(tmp_path / "accelerate", tmp_path / "alone/checkpoint-2"),
        ),
        "again": (sys.executable, SCRIPT, tmp_path / "again", tmp_path / "accelerate/checkpoint-4"),
    }
    expected = results_in(tmp_path / "alone")
    for name, command in jobs.items():
        run(*command)
        torch.testing.assert_close(results_in(tmp_path / name), expected, rtol=0, atol=1e-6)


def test_the_sft_example_tunes_alike_on_any_ranks(tmp_path):
    lines = (ROOT / "docs/architecture.md").read_text().splitlines()
    (tmp_path / "text").write_text("\n".join([line for line in lines if len(line) > 40][:34]))
    example = sys.executable, ROOT / "examples/python/sft.py", tmp_path / "text", "--batch-size=12"
    quiet = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"}
    results = []
    for ranks in 1, 2, 3:
        folder = tmp_path / str(ranks)
        run(*on_ranks(ranks), *example, "--output", folder, env=quiet, seconds=600)
        results.append(results_in(folder, "adapter_model"))
    # LoRA's second matrices start at zero, so their size is that of the whole change.
    change = torch.cat([each.flatten() for name, each in results[0].items() if "lora_B" in name])
    for other in results[1:]:
        differences = torch.cat([(other[name] - results[0][name]).flatten() for name in other])
        print(other["loss"].item(), (differences.norm() / change.norm()).item())
        assert differences.norm() < 1e-3 * change.norm()
        torch.testing.assert_close(other["loss"], results[0]["loss"], rtol=1e-5, atol=0)
