"""Trains a tagger of text and page images under Trainer, with batch norm over each machine.

The encoder's pooler is never used. FILE has a word and its tag on each line, as CoNLL's do.

lockstep run -n 2 python tagger.py FILE
"""

import argparse
import re
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn

import lockstep
from lockstep.transformers import Trainer

TEXT, IMAGE, LENGTH = "sentence-transformers/all-MiniLM-L6-v2", "microsoft/resnet-50", 32


class Tagger(nn.Module):
    def __init__(self, num_tags: int) -> None:
        super().__init__()
        self.text = transformers.AutoModel.from_pretrained(TEXT)
        self.image = transformers.AutoModel.from_pretrained(IMAGE, depths=[1, 1, 1, 1])
        self.page = nn.Linear(self.image.config.hidden_sizes[-1], self.text.config.hidden_size)
        self.head = nn.Linear(self.text.config.hidden_size, num_tags)

    def forward(self, ids: Tensor, image: Tensor, labels: Tensor, **loss: Any) -> dict[str, Tensor]:
        page = self.page(self.image(image.to(self.head.weight)).pooler_output.flatten(1))
        logits = self.head(self.text(ids, ids > 0).last_hidden_state + page[:, None])
        total = nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
        return {
            "loss": total / loss.get("num_items_in_batch", labels.ge(0).sum()),
            "logits": logits,
        }


def load(path: Path) -> tuple[list[dict[str, Tensor]], list[str]]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(TEXT)
    blocks = re.split(r"\n\s*\n", path.read_text(encoding="utf-8-sig").strip())
    sentences = [[line.split() for line in block.splitlines()][:LENGTH] for block in blocks]
    tags = sorted({columns[-1] for sentence in sentences for columns in sentence})
    samples = []
    for sentence in sentences:
        ids, labels = torch.zeros(LENGTH, dtype=torch.int64), torch.full((LENGTH,), -100)
        image = torch.ones(3, 2 * LENGTH, 2 * LENGTH)
        for place, (word, *_, tag) in enumerate(sentence):
            ids[place], labels[place] = tokenizer.encode(word)[1], tags.index(tag)
            image[:, 2 * place, : 3 * len(word)] = 0  # Stands in for a scan: a line for each word.
        samples.append({"ids": ids, "image": image, "labels": labels})
    return samples, tags


def make_trainer(flags: argparse.Namespace, **arguments: Any) -> Any:
    if flags.batch_size % (ranks := dist.get_world_size()):
        parser.error(f"expected a multiple of {ranks} as --batch-size, got {flags.batch_size}")
    transformers.set_seed(1)
    samples, tags = load(flags.file)
    return Trainer(
        Tagger(len(tags)),
        transformers.TrainingArguments(
            tempfile.mkdtemp(),
            max_steps=flags.steps,
            per_device_train_batch_size=flags.batch_size // ranks,
            dataloader_drop_last=True,
            save_strategy="no",
            use_cpu=not torch.cuda.is_available(),
            **arguments,
        ),
        train_dataset=samples,
        eval_dataset=samples,
        metrics=[lockstep.Tagging(tags=tags)],
        sync_batch_norm="node",
    )


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", type=Path)
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--batch-size", type=int, default=24, help="over all ranks")

if __name__ == "__main__":
    dist.init_process_group("lockstep")
    trainer = make_trainer(parser.parse_args())
    trainer.train()
    scores = trainer.evaluate()
    if dist.get_rank() == 0:
        print(f"F1 {scores['eval_f1']:.4f}")
