"""Tunes distilgpt2 with LoRA on a stream of text. Only three lines are Lockstep's.

lockstep run -n 2 python prepared_lora.py TEXT adapter.safetensors
"""

import argparse
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers
from safetensors.torch import save_file
from torch.utils.data import DataLoader

import lockstep

NAME = "distilbert/distilgpt2"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path)
parser.add_argument("output", type=Path)
parser.add_argument("--epochs", type=int, default=1)
parser.add_argument("--batch-size", type=int, default=16)
parser.add_argument("--exact", action="store_true", help="float64, and no dropout")
flags = parser.parse_args()


def collate(samples: list[dict[str, str]]) -> Any:
    texts = [sample["text"] for sample in samples]
    return tokenizer(texts, truncation=True, max_length=64, padding=True, return_tensors="pt")


torch.manual_seed(1)
device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME, pad_token="<|endoftext|>")
stream = datasets.IterableDataset.from_text(str(flags.text), encoding="utf-8-sig")
stream = stream.filter(lambda sample: sample["text"].strip()).shuffle(seed=1)
loader = DataLoader(stream, flags.batch_size, collate_fn=collate)
base = transformers.AutoModelForCausalLM.from_pretrained(NAME)
model = peft.get_peft_model(base, peft.LoraConfig(r=8, fan_in_fan_out=True))
model.to(device, torch.float64 if flags.exact else torch.float32).train(not flags.exact)
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=3e-4)
parallel, loader = lockstep.prepare(model, loader)

for epoch in range(flags.epochs):
    stream.set_epoch(epoch)
    for batch in loader:
        optimizer.zero_grad()
        logits = model(**batch.to(device)).logits[:, :-1]
        targets = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)[:, 1:]
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
        parallel.backward(loss)
        optimizer.step()
save_file(peft.get_peft_model_state_dict(model), flags.output)
