"""Scores DETR under accelerate, with its predictions moved to the CPU, where NCCL refuses them.

lockstep run -n 2 python detr.py instances_val2017.json val2017/
"""

import argparse
from pathlib import Path
from typing import Any

import accelerate
import torch
import torch.distributed as dist
import transformers
from PIL import Image
from pycocotools.coco import COCO
from torchmetrics.detection import MeanAveragePrecision

import lockstep

NAME = "facebook/detr-resnet-50"
Record = dict[str, Any]


def truth_of(coco: COCO, image_id: int) -> Record:
    objects = coco.loadAnns(coco.getAnnIds(image_id))
    boxes = torch.tensor([each["bbox"] for each in objects]).view(-1, 4)
    return {
        "boxes": torch.cat([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], 1),
        "labels": torch.tensor([each["category_id"] for each in objects], dtype=torch.int64),
        "iscrowd": torch.tensor([each["iscrowd"] for each in objects], dtype=torch.int64),
        "area": torch.tensor([float(each["area"]) for each in objects]),
        "image_id": image_id,
    }


def emptied(record: Record) -> Record:
    return {name: values[:0] for name, values in record.items() if torch.is_tensor(values)}


class Detector:
    def __init__(self, device: torch.device, side: int) -> None:
        size = {"shortest_edge": side, "longest_edge": side * 5 // 3}
        self.processor = transformers.AutoImageProcessor.from_pretrained(NAME, size=size)
        self.model = transformers.AutoModelForObjectDetection.from_pretrained(NAME).to(device)

    @torch.no_grad()
    def __call__(self, path: Path) -> Record:
        image = Image.open(path).convert("RGB")
        outputs = self.model(**self.processor(image, return_tensors="pt").to(self.model.device))
        [found] = self.processor.post_process_object_detection(outputs, 0, [image.size[::-1]])
        return {name: values.cpu() for name, values in found.items()}


def score(flags: argparse.Namespace) -> tuple[float, lockstep.DetectionResult]:
    accelerator = accelerate.Accelerator(cpu=not torch.cuda.is_available())
    coco, detect = COCO(flags.annotations), Detector(accelerator.device, flags.side)
    theirs, ours = MeanAveragePrecision(), lockstep.Detection()
    images = torch.utils.data.TensorDataset(torch.tensor(sorted(coco.imgs)))
    for (ids,) in accelerator.prepare(torch.utils.data.DataLoader(images, batch_size=1)):
        image_id = int(ids)
        found = [detect(flags.images / coco.imgs[image_id]["file_name"])]
        truth = [truth_of(coco, image_id)]
        ours.update(found, truth)  # It knows the loader's repeats by their ids.
        loader = accelerator.gradient_state
        if loader.end_of_dataloader and 0 < loader.remainder <= accelerator.process_index:
            # torchmetrics needs as many images on every rank, so a repeat becomes an empty one.
            found, truth = [emptied(found[0])], [emptied(truth[0])]
        theirs.update(found, truth)
    return float(theirs.compute()["map"]), ours.compute(lockstep.World())


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("annotations")
parser.add_argument("images", type=Path)
parser.add_argument("--side", type=int, default=800)

if __name__ == "__main__":
    dist.init_process_group("lockstep")  # The one line that torchmetrics needs.
    by_torchmetrics, result = score(parser.parse_args())
    if dist.get_rank() == 0:
        print(f"torchmetrics' mAP {by_torchmetrics:.4f}\n{result}")
