"""Tunes SmolLM2 with LoRA under TRL's SFTTrainer, on the lines of a text file.

lockstep run -n 2 python sft.py TEXT
"""

import argparse
import os
from pathlib import Path

import datasets
import peft
import torch
import transformers
import trl

from lockstep.transformers import wrap

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--output", default="sft")
parser.add_argument("--batch-size", type=int, default=24, help="over all ranks")
parser.add_argument("--float32", action="store_true", help="in place of bfloat16 on a GPU")
flags = parser.parse_args()
rows_in_a_pass = 2 * int(os.environ.get("WORLD_SIZE", "1"))
if flags.batch_size % rows_in_a_pass:
    parser.error(f"expected a multiple of {rows_in_a_pass} as --batch-size, got {flags.batch_size}")

lines = [line for line in flags.text.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
data = datasets.Dataset.from_dict({"text": lines}).train_test_split(0.2, seed=1)
arguments = trl.SFTConfig(
    flags.output,
    num_train_epochs=1,
    learning_rate=1e-3,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=flags.batch_size // rows_in_a_pass,
    max_length=256,
    bf16=torch.cuda.is_available() and not flags.float32,
)
trainer = wrap(trl.SFTTrainer)(  # In place of trl.SFTTrainer.
    transformers.AutoModelForCausalLM.from_pretrained(flags.model, dtype=torch.float32),
    arguments,
    train_dataset=data["train"],
    eval_dataset=data["test"],
    peft_config=peft.LoraConfig(r=8, task_type="CAUSAL_LM"),
)
trainer.train()
trainer.save_model()
trainer.save_metrics("eval", trainer.evaluate())
