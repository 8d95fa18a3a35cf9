"""Finds the lines of a text that a classifier is least sure of, by BALD over 30 dropout draws.

lockstep run -n 2 python mc_dropout.py TEXT --top 10
"""

import argparse
from pathlib import Path

import torch
import transformers

import lockstep

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def load_model() -> torch.nn.Module:
    model: torch.nn.Module = transformers.AutoModelForSequenceClassification.from_pretrained(NAME)
    return model


def least_sure(
    model: torch.nn.Module, lines: list[str], world: lockstep.World, top: int, max_rows: int
) -> lockstep.RankedSamples:
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)

    def forward(rows: torch.Tensor) -> torch.Tensor:
        texts = [lines[row] for row in rows.tolist()]
        tokens = tokenizer(texts, truncation=True, padding=True, return_tensors="pt")
        logits: torch.Tensor = model(**tokens.to(world.device)).logits
        return logits

    ranking = lockstep.TopSamples(k=top)
    lockstep.mc_dropout(
        model.to(world.device),
        len(lines),
        world,
        forward,
        lambda rows, uncertainty: ranking.update(rows, uncertainty.bald),
        draws=30,
        max_rows=max_rows,  # It holds for every pass, however many draws there are.
    )
    return ranking.compute(world)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--top", type=int, default=10)
    parser.add_argument("--max-rows", type=int, default=64)
    flags, world = parser.parse_args(), lockstep.World()
    lines = [line for line in flags.text.read_text(encoding="utf-8-sig").splitlines() if line]
    found = least_sure(load_model(), lines, world, flags.top, flags.max_rows)
    for row, score in zip(found.ids, found.scores, strict=True):
        if world.rank == 0:
            print(f"{score:.4f}  {lines[row]}")
