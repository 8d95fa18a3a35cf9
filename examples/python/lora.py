"""Fine-tunes distilgpt2 with LoRA on the lines of a text file. Run it again to resume.

lockstep run -n 2 python lora.py TEXT --checkpoints run
"""

import argparse
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

import lockstep

NAME = "distilbert/distilgpt2"


def load_lines(path: Path) -> list[torch.Tensor]:
    lines = path.read_text(encoding="utf-8-sig").splitlines()
    tokens = transformers.AutoTokenizer.from_pretrained(NAME)(lines, truncation=True, max_length=64)
    return [torch.tensor(ids) for ids in tokens["input_ids"] if len(ids) > 1]


def make_model(exact: bool) -> torch.nn.Module:
    base = transformers.AutoModelForCausalLM.from_pretrained(NAME)
    model: torch.nn.Module = peft.get_peft_model(base, peft.LoraConfig(r=8, fan_in_fan_out=True))
    return model.double().eval() if exact else model.train()


def pad(lines: list[torch.Tensor]) -> torch.Tensor:
    return torch.nn.utils.rnn.pad_sequence(lines, batch_first=True, padding_value=-100)


def mean_loss(model: torch.nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    logits = model(tokens[:, :-1].clamp(min=0)).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def main(flags: argparse.Namespace) -> None:
    world = lockstep.World()
    world.seed_per_rank(1)
    lines, model = load_lines(flags.text), make_model(flags.exact).to(world.device)
    parallel = lockstep.DataParallel(model, world, report_loss=True)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=3e-4)
    order: dict[str, Any] = {"shuffle": True, "lengths": [len(line) for line in lines]}
    sampler = lockstep.Sampler(len(lines), world, global_batch_size=flags.batch_size, **order)
    loader = lockstep.DataLoader(lines, sampler, collate_fn=pad)
    parts: dict[str, Any] = {"optimizers": [optimizer], "sampler": sampler, "trainable_only": True}
    checkpoints = lockstep.Checkpoints(flags.checkpoints, model, world, **parts)

    step = (checkpoints.resume() or lockstep.Progress()).step
    while step < flags.steps:
        for tokens in loader.epoch(*divmod(step, sampler.num_batches)):
            optimizer.zero_grad()
            if tokens is None:
                result = parallel.idle()
            else:  # Every token weighs the same, whichever rank has it.
                count = int(tokens[:, 1:].ge(0).sum())
                result = parallel.backward(mean_loss(model, tokens.to(world.device)), count)
            optimizer.step()
            step += 1
            if world.rank == 0:
                print(f"step {step}: loss {result.mean_loss:.4f}")
            if step == flags.steps:
                break
        checkpoints.save(step=step)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--checkpoints", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--exact", action="store_true", help="float64, and no dropout")
    main(parser.parse_args())
