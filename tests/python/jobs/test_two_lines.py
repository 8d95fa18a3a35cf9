"""The scripts that use `prepare`, on ranks, against what is left of them without Lockstep.

They run on GPUs if there are any.
"""

import os
import re
import sys

import pytest
import torch

from processes import ROOT, on_ranks, run

# Each line that Lockstep adds or changes, and what stood there.
CHANGES = {
    "import lockstep\n": "",
    "parallel, loader = lockstep.prepare(model, loader)\n": "",
    "parallel.backward(loss)\n": "loss.backward()\n",
}


def on_devices(ranks):
    return *on_ranks(ranks), "--share-gpus", sys.executable


def test_the_first_example_scores_alike_alone_and_on_ranks():
    path = ROOT / "examples/python/train.py"
    alone, _ = run(sys.executable, path)
    assert run(*on_devices(3), path)[0] == alone
    assert re.search(r"^samples +1001\naccuracy +(0\.9|1\.0)", alone, re.M)


def inputs_of(name, folder):
    """Each epoch ends in a short batch, which for the text has a single line."""
    if name == "resnet":
        data = os.environ.get("FASHION_MNIST") or pytest.skip("FASHION_MNIST names no folder")
        return data, "--samples=37", "--batch-size=23"
    lines = (ROOT / "docs/architecture.md").read_text().splitlines()
    (folder / "text").write_text("\n\n".join([line for line in lines if len(line) > 9][:11]))
    return folder / "text", "--batch-size=5"


@pytest.mark.full
@pytest.mark.parametrize("name", ["resnet", "lora"])
def test_two_lines_give_the_plain_scripts_weights(name, tmp_path):
    from safetensors.torch import load_file

    path = ROOT / f"examples/python/prepared_{name}.py"
    plain = path.read_text()
    for ours, theirs in CHANGES.items():
        assert plain.count(ours) == 1
        plain = plain.replace(ours, theirs)
    assert not re.search(r"lockstep\.|parallel", plain)
    (tmp_path / "plain.py").write_text(plain)

    def weights_from(*command, epochs=2):
        data, *flags = inputs_of(name, tmp_path)
        run(*command, data, tmp_path / "out", *flags, "--exact", f"--epochs={epochs}", seconds=600)
        return {key: tensor.clone() for key, tensor in load_file(tmp_path / "out").items()}

    expected = weights_from(sys.executable, tmp_path / "plain.py")
    untrained = weights_from(sys.executable, tmp_path / "plain.py", epochs=0)
    assert max((expected[key] - untrained[key]).abs().max() for key in expected) > 1e-4
    for ranks in 1, 2, 3:
        found = weights_from(*on_devices(ranks), path)
        print(name, ranks, max((found[key] - expected[key]).abs().max().item() for key in found))
        torch.testing.assert_close(found, expected, atol=1e-9, rtol=0)
