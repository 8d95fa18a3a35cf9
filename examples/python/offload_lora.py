"""Tunes SmolLM2 with LoRA on GPUs that are too small for it. No rank ever loads the whole model.

lockstep run -n 2 python offload_lora.py TEXT adapter
"""

import argparse
from pathlib import Path
from typing import Any

import huggingface_hub
import peft
import torch
import transformers
from torch.utils.data import DataLoader

import lockstep

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path)
parser.add_argument("output", type=Path)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--batch-size", type=int, default=8)
parser.add_argument("--tokens", type=int, default=128)
parser.add_argument("--dtype", default="bfloat16")
flags = parser.parse_args()


def collate(lines: list[str]) -> Any:
    options = {"truncation": True, "max_length": flags.tokens, "padding": True}
    return tokenizer(lines, return_tensors="pt", **options)


world = lockstep.World()
with lockstep.rank_zero_first(world):
    folder = huggingface_hub.snapshot_download(
        flags.model, allow_patterns=["*.json", "*.safetensors"]
    )
tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
lines: Any = [line for line in flags.text.read_text("utf-8-sig").splitlines() if line.strip()]

with torch.device("meta"):
    base = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.from_pretrained(folder)
    )
lockstep.offload(base, world, weights=folder, dtype=getattr(torch, flags.dtype))

torch.manual_seed(1)
model = peft.get_peft_model(base, peft.LoraConfig(r=8))
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=3e-4)
parallel, loader = lockstep.prepare(model, DataLoader(lines, flags.batch_size, collate_fn=collate))
for batch in loader:
    optimizer.zero_grad()
    logits = model(**batch).logits[:, :-1]
    targets = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)[:, 1:]
    parallel.backward(torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten()))
    optimizer.step()
if world.rank == 0:
    model.save_pretrained(flags.output)
