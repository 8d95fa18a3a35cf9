"""Scores a masked language model under Trainer, by weighted F1 over its whole vocabulary.

lockstep run -n 2 python masked_lm.py TEXT
"""

import argparse
import resource
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

import lockstep
from lockstep.transformers import Trainer

NAME = "distilbert/distilbert-base-uncased"


def masked_lines(path: Path, count: int | None) -> list[dict[str, torch.Tensor]]:
    """Every fifth token is masked, so that the score does not depend on a random stream."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    lines = [line for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    tokens = tokenizer(
        lines[:count], truncation=True, padding="max_length", max_length=32, return_tensors="pt"
    )
    ids, attended = tokens["input_ids"], tokens["attention_mask"]
    is_masked = attended.bool() & (torch.arange(32) % 5 == 1)
    inputs, labels = ids.where(~is_masked, tokenizer.mask_token_id), ids.where(is_masked, -100)
    return [
        {"input_ids": inputs[row], "attention_mask": attended[row], "labels": labels[row]}
        for row in range(len(ids))
    ]


def make_trainer(flags: argparse.Namespace) -> Any:
    model = transformers.AutoModelForMaskedLM.from_pretrained(NAME)
    arguments = transformers.TrainingArguments(
        tempfile.mkdtemp(), per_device_eval_batch_size=4, use_cpu=not torch.cuda.is_available()
    )
    return Trainer(
        model,
        arguments,
        eval_dataset=masked_lines(flags.text, flags.lines),
        metrics=[lockstep.Classification(num_classes=model.config.vocab_size)],
    )


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path)
parser.add_argument("--lines", type=int, help="only the first so many")

if __name__ == "__main__":
    trainer = make_trainer(parser.parse_args())
    scores = trainer.evaluate()
    if trainer.is_world_process_zero():
        print(f"weighted F1 {scores['eval_weighted_f1']:.4f}")
        print(f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MiB")
