"""Our Trainer beside the stock one:  lockstep run python trainers.py steps ours|stock

With `memory SAMPLES` in place of those, the peak memory of an evaluation, in MiB.
"""

import itertools
import os
import resource
import statistics
import sys
import tempfile
import time
from typing import Any

import peft
import torch
import transformers

SMALL = {"dim": 256, "hidden_dim": 1024, "n_layers": 4, "n_heads": 4}


class Texts(torch.utils.data.Dataset[dict[str, Any]]):
    def __init__(self, count: int, *, is_masked: bool = False) -> None:
        self.count, self.is_masked = count, is_masked

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> dict[str, Any]:
        ids = torch.randint(30000, (32,), generator=torch.Generator().manual_seed(index))
        return {"input_ids": ids, "labels": ids if self.is_masked else index % 2}


class Clock(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *arguments: object, **options: object) -> None:
        self.times.append(time.perf_counter())


def arguments(**options: Any) -> Any:
    return transformers.TrainingArguments(
        tempfile.gettempdir(), use_cpu=True, save_strategy="no", disable_tqdm=True, **options
    )


def report(name: str, figure: float) -> None:
    if os.environ["RANK"] == "0":
        print(name, figure, 0, flush=True)


def time_steps(side: str, kind: Any) -> None:
    """DistilBERT's classifier and a smaller one, with the default arguments: 8 rows, AdamW."""
    for size, config, steps in ("small", SMALL, 25), ("large", {}, 8):
        for tuning in ("full", "lora"):
            model = transformers.DistilBertForSequenceClassification(
                transformers.DistilBertConfig(**config)
            )
            if tuning == "lora":
                lora = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["q_lin", "v_lin"])
                model = peft.get_peft_model(model, lora)
            clock = Clock()
            kind(model, arguments(max_steps=steps), None, Texts(1000), callbacks=[clock]).train()
            seconds = [end - start for start, end in itertools.pairwise(clock.times[1:])]
            report(f"{size}_{tuning}_{side}", statistics.median(seconds))


def measure_memory(samples: int) -> None:
    import lockstep.transformers

    model = transformers.DistilBertForMaskedLM(transformers.DistilBertConfig(**SMALL))
    metrics = [lockstep.Classification(num_classes=model.config.vocab_size)]
    trainer = lockstep.transformers.Trainer(model, arguments(), metrics=metrics)
    trainer.evaluate(Texts(samples, is_masked=True))
    report(f"memory_{samples}", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)


if __name__ == "__main__":
    match sys.argv[1:]:
        case "memory", count:
            measure_memory(int(count))
        case "steps", "stock":
            time_steps("stock", transformers.Trainer)
            # Gloo may otherwise abort the process at its exit.
            torch.distributed.destroy_process_group()
        case _:
            from lockstep.transformers import Trainer

            time_steps("ours", Trainer)
