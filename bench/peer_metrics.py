"""The peers' side of the contests between metrics:  peer_metrics.py WORK FOLDER"""

import contextlib
import io
import sys
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from protocol import IMAGES, SEGMENT_CLASSES, WORDS, Tensor, load, race, torch

# The module and class of each library's data set, and of its evaluator.
COCO_LIBRARIES = {
    "hotcoco": (("hotcoco", "COCO"), ("hotcoco", "COCOeval")),
    "faster": (("faster_coco_eval", "COCO"), ("faster_coco_eval", "COCOeval_faster")),
    "pycocotools": (("pycocotools.coco", "COCO"), ("pycocotools.cocoeval", "COCOeval")),
}


def annotations(folder: Path, kind: str) -> list[dict[str, Any]]:
    counts = load(folder, f"{kind}_counts", (IMAGES,), torch.int64).tolist()
    boxes = load(folder, f"{kind}_boxes", (IMAGES, -1, 4)).tolist()
    labels = load(folder, f"{kind}_labels", (IMAGES, -1), torch.int64).tolist()
    scores = load(folder, "found_scores", (IMAGES, -1)).tolist()
    return [
        {"image_id": image, "category_id": labels[image][i], "bbox": boxes[image][i]}
        | ({"score": scores[image][i]} if kind == "found" else {"iscrowd": 0})
        for image in range(IMAGES)
        for i in range(counts[image])
    ]


def coco(library: str, folder: Path) -> None:
    """Times the evaluation alone: each library gets its boxes loaded and indexed for free."""
    data_set, evaluator = (getattr(import_module(m), name) for m, name in COCO_LIBRARIES[library])
    contents = {
        "info": {},
        "images": [{"id": i, "width": 640, "height": 640} for i in range(IMAGES)],
        "categories": [{"id": i, "name": str(i)} for i in range(80)],
        "annotations": [
            box | {"id": number, "area": box["bbox"][2] * box["bbox"][3]}
            for number, box in enumerate(annotations(folder, "true"), 1)
        ],
    }
    with contextlib.redirect_stdout(io.StringIO()):
        truth = data_set() if library == "pycocotools" else data_set(contents)
        if library == "pycocotools":
            truth.dataset = contents
            truth.createIndex()
        found = truth.loadRes(annotations(folder, "found"))

    def mean_ap() -> float:
        with contextlib.redirect_stdout(io.StringIO()):
            evaluation = evaluator(truth, found, "bbox")
            evaluation.evaluate()
            evaluation.accumulate()
            evaluation.summarize()
        return float(evaluation.stats[0])

    rounds = 5 if library == "hotcoco" else 1
    race(f"coco_{library}", mean_ap, rounds, warm_ups=0)


def logits(folder: Path) -> None:
    functional = import_module("torchmetrics.functional")
    scores = functional.classification
    maps = load(folder, "maps", (4, SEGMENT_CLASSES, 128, 128))
    masks = load(folder, "masks", (4, 512, 512), torch.int64)
    outputs = load(folder, "logits", (16, 200, WORDS))
    words = load(folder, "words", (16, 200), torch.int64)

    # On the CPU, max is faster than argmax.
    def mean_iou(arranged: Tensor) -> float:
        classes = torch.nn.functional.interpolate(arranged, 512, mode="bilinear").max(1).indices
        return float(
            scores.multiclass_jaccard_index(classes, masks, SEGMENT_CLASSES, validate_args=False)
        )

    def f1() -> float:
        classes = outputs.max(2).indices
        return float(scores.multiclass_f1_score(classes, words, WORDS, validate_args=False))

    channels_last = maps.contiguous(memory_format=torch.channels_last)
    race("iou_peer", partial(mean_iou, maps), 3, warm_ups=0)
    race("iou_channels_last_peer", partial(mean_iou, channels_last), 3, warm_ups=0)
    race("f1_peer", f1, 1, warm_ups=0)
    race("perplexity_peer", lambda: float(functional.text.perplexity(outputs, words)), 3, 0)


if __name__ == "__main__":
    if sys.argv[1] == "logits":
        logits(Path(sys.argv[2]))
    else:
        coco(sys.argv[1], Path(sys.argv[2]))
