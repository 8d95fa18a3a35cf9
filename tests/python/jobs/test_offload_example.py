"""The example of `offload` on small GPUs, against the resident model in this process."""

import os
import re
import sys

import pytest
import torch

from processes import ROOT, on_ranks, run

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
# In float64 the model takes 1,026 MiB.
GPU_MEBIBYTES = 500


@pytest.mark.full
def test_two_small_gpus_give_the_weights_of_one_resident_process(tmp_path):
    import peft
    import transformers
    from safetensors.torch import load_file

    lines = [line for line in (ROOT / "docs/offload.md").read_text().splitlines() if len(line) > 9]
    lines = ["Two cards.", *lines[:4]]
    (tmp_path / "text").write_text("\n".join(lines))
    example = sys.executable, ROOT / "examples/python/offload_lora.py", tmp_path / "text", tmp_path
    flags = "--dtype=float64", "--batch-size=2", "--tokens=12"
    variables = os.environ | {"MOCK_CUDA_MEMORY_MB": str(GPU_MEBIBYTES)}
    _, err = run(*on_ranks(2), *example, *flags, env=variables, seconds=900)
    print(*re.findall("^mock.*", err, re.M), sep="\n")

    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    base = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float64)
    assert sum(each.nbytes for each in base.parameters()) > 2 * GPU_MEBIBYTES << 20
    torch.manual_seed(1)
    model = peft.get_peft_model(base, peft.LoraConfig(r=8))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=3e-4)
    for first in range(0, len(lines), 2):
        options = {"truncation": True, "max_length": 12, "padding": True, "return_tensors": "pt"}
        batch = tokenizer(lines[first : first + 2], **options)
        targets = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)[:, 1:]
        optimizer.zero_grad()
        logits = model(**batch).logits[:, :-1]
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten()).backward()
        optimizer.step()
    expected = peft.get_peft_model_state_dict(model)
    found = load_file(tmp_path / "adapter_model.safetensors")
    print("largest difference:", max((found[name] - expected[name]).abs().max() for name in found))
    torch.testing.assert_close(found, expected, atol=1e-9, rtol=0)
