"""The examples, on ranks and across a resume, against plain PyTorch in this process."""

import os
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

import lockstep
from processes import ROOT, on_ranks, run

pytestmark = pytest.mark.full
# Each world size trains, and the next resumes.
WORLDS = [(1, 2), (2, 3), (3, 1)]


def example(name):
    path = ROOT / f"examples/python/{name}.py"
    assert len(path.read_text().splitlines()) < 80
    return path, runpy.run_path(str(path))


def assert_saved(folder, expected):
    from safetensors.torch import load_file

    saved = load_file(max(folder.glob("step-*")) / "model.safetensors")
    assert saved.keys() == expected.keys()
    error = max((saved[name] - expected[name]).abs().max().item() for name in saved)
    print(f"largest difference: {error:.1e}")
    assert error < 1e-9


@pytest.fixture(scope="module")
def lora(tmp_path_factory):
    path, functions = example("lora")
    text = tmp_path_factory.mktemp("lora") / "text.txt"
    lines = [
        line for line in (ROOT / "docs/architecture.md").read_text().splitlines() if len(line) > 9
    ]
    text.write_text("\n".join(lines[:11]))
    lines = functions["load_lines"](text)
    torch.manual_seed(1)
    model = functions["make_model"](exact=True)
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    optimizer = torch.optim.AdamW(trained.values(), lr=3e-4)
    order = {"global_batch_size": 5, "shuffle": True, "lengths": [len(line) for line in lines]}
    sampler = lockstep.Sampler(11, lockstep.World(), **order)
    for rows in [*sampler.epoch(0), sampler.epoch(1)[0]]:
        optimizer.zero_grad()
        functions["mean_loss"](model, functions["pad"]([lines[row] for row in rows])).backward()
        optimizer.step()
    return (sys.executable, path, text, "--exact", "--batch-size=5"), trained


@pytest.mark.parametrize("worlds", WORLDS)
def test_lora(lora, worlds, tmp_path):
    command, trained = lora
    for ranks, steps in zip(worlds, (2, 4), strict=True):
        out, _ = run(
            *on_ranks(ranks), *command, f"--steps={steps}", f"--checkpoints={tmp_path}", seconds=600
        )
    assert out.startswith("step 3:")
    assert_saved(tmp_path, trained)


@pytest.fixture(scope="module")
def resnet():
    data = os.environ.get("FASHION_MNIST") or pytest.skip("FASHION_MNIST names no folder")
    path, functions = example("resnet")
    torch.manual_seed(1)
    model = functions["make_model"]().double()
    images, labels = functions["load"](Path(data), "train", 50)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    sampler = lockstep.Sampler(50, lockstep.World(), global_batch_size=31, shuffle=True)
    for rows in [*sampler.epoch(0), *sampler.epoch(1)]:
        optimizer.zero_grad()
        logits = functions["predict"](model, images[rows])
        torch.nn.functional.cross_entropy(logits, labels[rows]).backward()
        optimizer.step()
    images, labels = functions["load"](Path(data), "t10k", 50)
    accuracy = functions["predict"](model.eval(), images).argmax(1).eq(labels).double().mean()
    return (
        (sys.executable, path, data, "--exact", "--batch-size=31", "--samples=50"),
        model,
        accuracy,
    )


@pytest.mark.parametrize("worlds", WORLDS)
def test_resnet(resnet, worlds, tmp_path):
    command, model, accuracy = resnet
    for ranks, epochs in zip(worlds, (1, 2), strict=True):
        out, _ = run(
            *on_ranks(ranks),
            *command,
            f"--epochs={epochs}",
            f"--checkpoints={tmp_path}",
            seconds=600,
        )
    assert ["accuracy", f"{accuracy:.4f}"] in [line.split() for line in out.splitlines()]
    assert_saved(tmp_path, model.state_dict())


@pytest.mark.full
@pytest.mark.parametrize(
    ("script", "flags", "few"),
    [("segformer", ("--steps=0", "--images"), 8), ("masked_lm", ("text", "--lines"), 12)],
)
def test_ten_times_the_samples_take_no_more_memory(script, flags, few, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text").write_text("Every rank scores its own share of these lines, and no other.\n" * 120)

    def peak(count):
        command = sys.executable, ROOT / f"examples/python/{script}.py", *flags, count
        # Otherwise the layout of the heap moves the peak by more than is allowed.
        out, _ = run(*on_ranks(2), "env", "MALLOC_MMAP_THRESHOLD_=1048576", *command)
        return int(re.search(r"peak memory (\d+) MiB", out)[1])

    peaks = peak(few), peak(10 * few)
    print(script, "peaks in MiB:", peaks)
    assert peaks[1] < 1.05 * peaks[0]
