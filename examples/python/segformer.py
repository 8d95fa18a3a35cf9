"""Fine-tunes SegFormer with LoRA under Trainer, and scores 150 classes at 512 x 512.

lockstep run -n 2 python segformer.py --images 2000
"""

import argparse
import resource
import tempfile
from typing import Any

import peft
import torch
import transformers

import lockstep
from lockstep.transformers import Trainer

CLASSES = 150


class Scenes(torch.utils.data.Dataset[dict[str, torch.Tensor]]):
    """Stands in for ADE20K: squares whose colour gives their class, and some without a label."""

    def __init__(self, count: int, side: int) -> None:
        self.count, self.side = count, side
        self.colours = torch.randn(256, 3, generator=torch.Generator().manual_seed(0))

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        squares = torch.randint(CLASSES, (8, 8), generator=torch.Generator().manual_seed(index))
        squares[index % 8, 0] = 255
        labels = squares.repeat_interleave(self.side // 8, 0).repeat_interleave(self.side // 8, 1)
        return {"pixel_values": self.colours[labels].permute(2, 0, 1), "labels": labels}


def make_trainer(flags: argparse.Namespace) -> Any:
    transformers.set_seed(1)
    architecture = transformers.SegformerForSemanticSegmentation
    if flags.model:
        base = architecture.from_pretrained(flags.model, num_labels=CLASSES)
    else:
        base = architecture(transformers.SegformerConfig(num_labels=CLASSES))
    lora = peft.LoraConfig(
        r=8, target_modules=r".*\.(query|value|q_proj|v_proj)", modules_to_save=["classifier"]
    )
    arguments = transformers.TrainingArguments(
        tempfile.mkdtemp(),
        max_steps=max(flags.steps, 1),
        learning_rate=1e-2,
        per_device_train_batch_size=2,
        per_device_eval_batch_size=2,
        label_names=["labels"],
        save_strategy="no",
        use_cpu=not torch.cuda.is_available(),
    )
    scenes = Scenes(flags.images, flags.side)
    return Trainer(
        peft.get_peft_model(base, lora),
        arguments,
        train_dataset=scenes,
        eval_dataset=scenes,
        metrics=[lockstep.Segmentation(num_classes=CLASSES)],  # In place of compute_metrics.
    )


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", help="pretrained weights, such as nvidia/mit-b0")
parser.add_argument("--images", type=int, default=150)
parser.add_argument("--side", type=int, default=512)
parser.add_argument("--steps", type=int, default=20)

if __name__ == "__main__":
    trainer = make_trainer(flags := parser.parse_args())
    if flags.steps:
        trainer.train()
    scores = trainer.evaluate()
    if trainer.is_world_process_zero():
        print(f"mean IoU {scores['eval_mean_iou']:.4f}")
        print(f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MiB")
